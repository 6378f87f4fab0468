"""One rank's share of the KV cache, and what tells it apart from any other."""

import json
import math
from pathlib import Path
from typing import Any

import psutil
import torch
from huggingface_hub import try_to_load_from_cache
from rekindle_store import DeclinedError, fingerprint, weights_digest
from vllm.config import ModelConfig, VllmConfig
from vllm.v1.kv_cache_interface import KVCacheConfig

from .obstacles import DRAFTS_WITH_KV
from .pages import by_block

_STATE_FORMAT = 1


class Share:
    """The layers that one worker holds."""

    def __init__(self, config: VllmConfig, kv_config: KVCacheConfig, tensors: dict[str, torch.Tensor]) -> None:
        self._config = config
        self._specs: list[str] = []
        self._tensors: dict[str, torch.Tensor] = {}
        self.groups: list[list[torch.Tensor]] = []
        for index, group in enumerate(kv_config.kv_cache_groups):
            self.groups.append([])
            if index not in kv_config.prefix_cacheable_group_ids:
                continue
            specs, description = _specs(group)
            self._specs.append(description)
            if any(getattr(spec, "non_causal", False) for spec in specs.values()):
                raise DeclinedError("its attention is not causal")
            # Layers that share another's cache name the same tensor. So do the groups, which take turns at a block.
            names = sorted(specs if len(kv_config.kv_cache_groups) > 1 else tensors)
            page_bytes = {tensors[name].data_ptr(): spec.real_page_size_bytes for name, spec in specs.items()}
            for address, name in {tensors[name].data_ptr(): name for name in names}.items():
                self._tensors[name] = tensors[name]
                self.groups[-1].append(by_block(tensors[name], kv_config.num_blocks, page_bytes[address]))
        if not self._tensors:
            raise DeclinedError("it has no cache that a prefix can restore")
        self.device = next(iter(self._tensors.values())).device
        parallel = config.parallel_config
        self.rank: int = parallel.rank % (parallel.tensor_parallel_size * parallel.pipeline_parallel_size)
        # With MLA, or fewer KV heads than ranks, neighbouring ranks hold the same KV. The first of them saves it.
        self.writer: int = self.rank - self.rank % kv_config.kv_tp_replicas

    def fingerprint(self, version: str) -> str:
        """Covers the weights, the settings that shape KV, and this rank's share and layout of it."""
        config = self._config
        parallel, speculation = config.parallel_config, config.speculative_config
        layers = config.compilation_config.static_forward_context
        layout = [
            (name, layers[name].get_attn_backend().get_name(), tensor.dtype, tensor.shape[1:], _memory_order(tensor))
            for name, tensor in self._tensors.items()
        ]
        parts = [
            *_model_parts(config, config.model_config),
            ["; ".join(self._specs), layout, _device_kind(self.device)],
            [parallel.tensor_parallel_size, parallel.pipeline_parallel_size, self.writer],
        ]
        if speculation is not None and speculation.method in DRAFTS_WITH_KV:
            draft = _model_parts(config, speculation.draft_model_config)
            parts.append([speculation.method, config.num_prefill_lookahead_tokens, draft])
        return fingerprint(_STATE_FORMAT, version, *parts)


def _specs(group: Any) -> tuple[dict[str, Any], str]:
    """Returns each layer's spec, and a text that says how the group stores its KV."""
    if hasattr(group, "kv_cache_spec"):
        spec = group.kv_cache_spec
        return {name: getattr(spec, "kv_cache_specs", {}).get(name, spec) for name in group.layer_names}, repr(spec)
    # Newer releases split a spec into a layout and a policy, which has the window.
    policy = [] if group.manager_cls.__name__ == "FullAttentionManager" else [group.manager_config]
    return group.kv_cache_specs, ", ".join(map(repr, [*group.distinct_specs, *policy]))


def _model_parts(config: VllmConfig, model: ModelConfig) -> list[object]:
    settings = json.dumps(_without_paths(model.hf_config.to_dict()), sort_keys=True, default=str)
    # These RoPE types choose their frequencies by the longest context allowed.
    length = model.max_model_len if any(f'"{rope}"' in settings for rope in ("longrope", "su", "dynamic")) else 0
    started = psutil.Process().create_time() + 2  # it is known only to a second, and loading begins later
    return [
        weights_digest(_weights_path(config, model), started if Path(model.model).exists() else math.inf),
        [
            settings,
            length,
            model.dtype,
            model.quantization,
            getattr(model, "quantization_config", None),
            model.disable_sliding_window,
            config.cache_config.cache_dtype,
        ],
    ]


def _without_paths(settings: object) -> object:
    if not isinstance(settings, dict):
        return settings
    return {str(key): _without_paths(value) for key, value in settings.items() if key != "_name_or_path"}


def _memory_order(tensor: torch.Tensor) -> list[int]:
    # Strides themselves can depend on the pool's size, which may change between runs.
    return sorted(range(1, tensor.dim()), key=tensor.stride)


def _device_kind(device: torch.device) -> object:
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device)
    # The CPU kernels pack a block to suit the instruction set.
    return torch.backends.cpu.get_cpu_capability(), torch.cpu._is_amx_tile_supported()


def _weights_path(config: VllmConfig, model: ModelConfig) -> Path:
    name = model.model_weights or model.model
    if Path(name).exists():
        return Path(name)
    for file in ("model.safetensors.index.json", "model.safetensors", "config.json"):
        found = try_to_load_from_cache(name, file, config.load_config.download_dir, model.revision)
        if isinstance(found, str):
            return Path(found).parent
    raise DeclinedError("its weights are neither in a local folder nor in the Hugging Face cache")
