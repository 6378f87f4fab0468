"""Which models the connector serves, and what tells their KV apart."""

import json
import math
from pathlib import Path
from typing import Any

import psutil
import torch
from huggingface_hub import try_to_load_from_cache
from rekindle_store import DeclinedError, fingerprint, weights_digest
from vllm.config import VllmConfig
from vllm.v1.kv_cache_interface import AttentionSpec, KVCacheConfig

_STATE_FORMAT = 1
# Other loaders take their weights from somewhere else than the folder that is fingerprinted.
_FOLDER_LOADERS = {
    *("auto", "hf", "safetensors", "fastsafetensors", "instanttensor", "mistral", "pt", "npcache"),
    *("bitsandbytes", "gguf", "sharded_state", "runai_streamer", "runai_streamer_sharded"),
}


def attention_spec(config: VllmConfig, kv_config: KVCacheConfig) -> AttentionSpec:
    """Returns the spec of a model whose block depends on nothing but the tokens up to its end."""
    groups: list[Any] = kv_config.kv_cache_groups
    if hasattr(groups[0], "kv_cache_spec"):
        kinds, specs = [type(group.kv_cache_spec).__name__ for group in groups], [groups[0].kv_cache_spec]
    else:  # newer releases split a spec into a policy and a layout
        kinds, specs = [group.manager_cls.__name__ for group in groups], groups[0].distinct_specs
        kinds += [type(spec).__name__ for spec in specs]
    if kinds not in (["FullAttentionSpec"], ["FullAttentionManager", "AttentionSpec"]):
        raise DeclinedError(f"only full attention is stored, and this model's cache is {', '.join(sorted(set(kinds)))}")
    spec: AttentionSpec = specs[0]
    parallel, speculation = config.parallel_config, config.speculative_config
    causal = getattr(config.model_config.hf_config, "is_causal", True) and not getattr(spec, "non_causal", False)
    context_ranks = parallel.decode_context_parallel_size * parallel.prefill_context_parallel_size
    obstacles = {
        "its attention is not causal": not causal,
        "it does not generate": config.model_config.runner_type != "generate",
        "its --load-format does not read the model's folder": config.load_config.load_format not in _FOLDER_LOADERS,
        "its weights can be replaced while it runs": config.weight_transfer_config is not None,
        "it uses context parallelism": context_ranks > 1,
        "a draft model shares its cache": speculation is not None and speculation.method not in ("ngram", "suffix"),
    }
    for reason, applies in obstacles.items():
        if applies:
            raise DeclinedError(reason)
    return spec


def rank_fingerprint(config: VllmConfig, spec: AttentionSpec, layers: dict[str, torch.Tensor], version: str) -> str:
    """Covers the weights, the settings that shape KV, and this rank's share and layout of it."""
    model, parallel = config.model_config, config.parallel_config
    settings = json.dumps(_without_paths(model.hf_config.to_dict()), sort_keys=True, default=str)
    # These RoPE types choose their frequencies by the longest context allowed.
    length = model.max_model_len if any(f'"{rope}"' in settings for rope in ("longrope", "su", "dynamic")) else 0
    attention = config.compilation_config.static_forward_context
    layout = [
        (name, attention[name].get_attn_backend().get_name(), tensor.dtype, tensor.shape[1:], _memory_order(tensor))
        for name, tensor in layers.items()
    ]
    world = parallel.tensor_parallel_size * parallel.pipeline_parallel_size
    started = psutil.Process().create_time() + 2  # it is known only to a second, and loading begins later
    return fingerprint(
        _STATE_FORMAT,
        version,
        weights_digest(_weights_path(config), started if Path(model.model).exists() else math.inf),
        [
            settings,
            length,
            model.dtype,
            model.quantization,
            getattr(model, "quantization_config", None),
            model.disable_sliding_window,
            config.cache_config.cache_dtype,
        ],
        [repr(spec), layout, _device_kind(next(iter(layers.values())).device)],
        [parallel.tensor_parallel_size, parallel.pipeline_parallel_size, parallel.rank % world],
    )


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
    if device.type == "cpu":  # the CPU kernels pack a block to suit the instruction set
        return torch.backends.cpu.get_cpu_capability(), torch.cpu._is_amx_tile_supported()
    raise DeclinedError(f"{device.type} devices are not supported")


def _weights_path(config: VllmConfig) -> Path:
    model = config.model_config
    name = model.model_weights or model.model
    if Path(name).exists():
        return Path(name)
    for file in ("model.safetensors.index.json", "model.safetensors", "config.json"):
        found = try_to_load_from_cache(name, file, config.load_config.download_dir, model.revision)
        if isinstance(found, str):
            return Path(found).parent
    raise DeclinedError("its weights are neither in a local folder nor in the Hugging Face cache")
