"""What the tests must say in other words to the CPU build of vLLM and to the newest release."""

import dataclasses
from unittest import mock

import torch
from vllm.v1 import kv_cache_interface as kv
from vllm.v1.core import single_type_kv_cache_manager as managers
from vllm.v1.outputs import ModelRunnerOutput

_NAMES = {"full": "FullAttention", "window": "SlidingWindow", "chunked": "ChunkedLocalAttention", "recurrent": "Mamba"}


def has_triton():
    """vLLM asks for triton-cpu while it reads its settings, and these tests run no kernel."""
    return mock.patch("vllm.triton_utils.HAS_TRITON", True)


def cache_group(kind, block_size, **policy):
    """Returns a group of one layer, which is named for its kind."""
    recurrent = kind == "recurrent"
    shape = {"num_kv_heads": 1, "head_size": 8, "dtype": torch.float32}
    if recurrent:
        shape = {"shapes": ((256,),), "dtypes": (torch.float32,)}
    if hasattr(kv, "KVCacheGroupSpec"):
        policy = {"mamba_cache_mode": "align"} if recurrent else policy
        return kv.KVCacheGroupSpec([kind], getattr(kv, f"{_NAMES[kind]}Spec")(block_size=block_size, **shape, **policy))
    manager = getattr(managers, f"{_NAMES[kind]}Manager")
    spec = (kv.MambaSpec if recurrent else kv.AttentionSpec)(block_size=block_size, **shape)
    params = manager.Params(enable_prefix_caching=True) if recurrent else manager.Params(**policy)
    return kv.KVCacheGroup({kind: spec}, kv.ManagerConfig(manager, params), block_size)


def step_output(names, sampled):
    fields = {"req_ids": names, "sampled_token_ids": sampled}
    if any(field.name == "req_id_to_index" for field in dataclasses.fields(ModelRunnerOutput)):
        fields["req_id_to_index"] = {name: i for i, name in enumerate(names)}
    return ModelRunnerOutput(**fields)
