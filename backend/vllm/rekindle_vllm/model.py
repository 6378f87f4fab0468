"""One rank's share of the KV cache, and what tells it apart from any other."""

import json
import math
import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import psutil
import torch
from huggingface_hub import try_to_load_from_cache
from rekindle_store import DeclinedError, Identity, digest_trait, fingerprint, release_of, weights_digest, with_lineage
from vllm.config import ModelConfig, VllmConfig
from vllm.v1.kv_cache_interface import KVCacheConfig

from .obstacles import DRAFTS_WITH_KV
from .pages import by_block

if TYPE_CHECKING:
    from vllm.v1.kv_cache_interface import KVCacheGroup

_STATE_FORMAT = 1
# These RoPE types choose their frequencies by the longest context allowed.
_LENGTH_DEPENDENT = re.compile(r'"(rope_)?type": "(longrope|su|dynamic)"')
# Before vLLM 0.36 any mention of one counted, such as an FP8 checkpoint's "activation_scheme": "dynamic".
# KV that was stored on those versions is found only by that rule.
_LENGTH_DEPENDENT_BEFORE_0_36 = re.compile(r'"(longrope|su|dynamic)"')


class Share:
    """The layers that one worker holds."""

    def __init__(self, config: VllmConfig, kv_config: KVCacheConfig, tensors: dict[str, torch.Tensor]) -> None:
        _check_layers(config)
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
            # Layers that share another's cache name the same tensor. So do the groups, which take turns at a block.
            names = sorted(specs if len(kv_config.kv_cache_groups) > 1 else tensors)
            page_bytes = {tensors[name].data_ptr(): spec.real_page_size_bytes for name, spec in specs.items()}
            for address, name in {tensors[name].data_ptr(): name for name in names}.items():
                self._tensors[name] = tensors[name]
                tensor = _committed(config, tensors[name], kv_config.num_blocks * page_bytes[address])
                self.groups[-1].append(by_block(tensor, kv_config.num_blocks, page_bytes[address]))
        if not self._tensors:
            raise DeclinedError("it has no cache that a prefix can restore")
        self.device = next(iter(self._tensors.values())).device
        parallel = config.parallel_config
        self.rank: int = parallel.rank % (parallel.tensor_parallel_size * parallel.pipeline_parallel_size)
        # With MLA, or fewer KV heads than ranks, neighbouring ranks hold the same KV. The first of them saves it.
        self.writer: int = self.rank - self.rank % kv_config.kv_tp_replicas
        self._started = psutil.Process().create_time() + 2  # it is known only to a second, and loading begins later
        self.checkpoint = checkpoint_digest(config, config.model_config, self._started)

    def fingerprint(self, version: str) -> str:
        """Covers the weights, the settings that shape KV, and this rank's share and layout of it."""
        config = self._config
        parts = [
            self.checkpoint,
            _settings(config, config.model_config, version),
            ["; ".join(self._specs), self._layout(), _device_kind(self.device)],
            self._split(),
        ]
        return fingerprint(_STATE_FORMAT, version, *parts, *self._draft(version))

    def identity(self, version: str) -> Identity:
        """Covers all that the fingerprint does, but the device only where that shapes the bytes."""
        config, model, layout = self._config, self._config.model_config, self._layout()
        cache_type = str(config.cache_config.cache_dtype)
        traits = {
            "weights": digest_trait(self.checkpoint),
            "vLLM": version,
            "state format": str(_STATE_FORMAT),
            "dtype": str(model.dtype).removeprefix("torch."),
            "KV type": cache_type,
            "settings": digest_trait(_settings(config, model, version)),
            "KV layout": digest_trait(self._specs, layout, self._split()),
        }
        if draft := self._draft(version):
            traits["draft model"] = digest_trait(draft)
        if cache_type != "auto" or not all(_is_plain(self.device, backend, dtype) for _, backend, dtype, *_ in layout):
            traits["device"] = digest_trait(_device_kind(self.device))
        return with_lineage(Identity(traits, known=True), _checkpoint_folder(config, model), self.checkpoint)

    def _layout(self) -> list[tuple[Any, ...]]:
        layers = self._config.compilation_config.static_forward_context
        return [
            (name, layers[name].get_attn_backend().get_name(), tensor.dtype, tensor.shape[1:], _memory_order(tensor))
            for name, tensor in self._tensors.items()
        ]

    def _split(self) -> list[int]:
        parallel = self._config.parallel_config
        return [parallel.tensor_parallel_size, parallel.pipeline_parallel_size, self.writer]

    def _draft(self, version: str) -> list[object]:
        """Has one entry if a draft model keeps KV too."""
        config, speculation = self._config, self._config.speculative_config
        if speculation is None or speculation.method not in DRAFTS_WITH_KV:
            return []
        model = speculation.draft_model_config
        draft = [checkpoint_digest(config, model, self._started), _settings(config, model, version)]
        return [[speculation.method, config.num_prefill_lookahead_tokens, draft]]


def of_all_ranks(ranks: Sequence[Identity], reloaded: str = "") -> Identity:
    """The engine's identity. `reloaded` names the weights that have replaced those of its start."""
    traits = {}
    for name in {name for rank in ranks for name in rank.traits}:
        values = [rank.traits.get(name, "") for rank in ranks]
        traits[name] = values[0] if len(set(values)) == 1 else digest_trait(values)
    if reloaded:
        return Identity(traits | {"weights": digest_trait(traits.get("weights"), reloaded)}, ranks[0].known)
    return replace(ranks[0], traits=traits)


def checkpoint_digest(config: VllmConfig, model: ModelConfig, loading_began: float, path: str | None = None) -> str:
    """Hashes the files that a model was loaded from: its own, or those at another `path` or Hugging Face name."""
    is_local = Path(path or model.model_weights or model.model).exists() and Path(path or model.model).exists()
    return weights_digest(_checkpoint_folder(config, model, path), loading_began if is_local else math.inf)


def _checkpoint_folder(config: VllmConfig, model: ModelConfig, path: str | None = None) -> Path:
    name, revision = (path, None) if path else (model.model_weights or model.model, model.revision)
    if Path(name).exists():
        return Path(name)
    for file in ("model.safetensors.index.json", "model.safetensors", "config.json"):
        found = try_to_load_from_cache(name, file, config.load_config.download_dir, revision)
        if isinstance(found, str):
            return Path(found).parent
    raise DeclinedError("its weights are neither in a local folder nor in the Hugging Face cache")


def _check_layers(config: VllmConfig) -> None:
    """Declines what only the loaded model shows. vLLM itself checks just the backends that it has chosen."""
    from vllm.model_executor.layers.attention import PrefillPrefixLMAttention  # only a worker needs the layers

    for layer in config.compilation_config.static_forward_context.values():
        if isinstance(layer, PrefillPrefixLMAttention):
            raise DeclinedError("its attention is not causal")
        backend = layer.get_attn_backend() if hasattr(layer, "get_attn_backend") else None
        if backend is not None and not backend.supports_kv_connector():
            raise DeclinedError(f"vLLM allows no connector with the attention backend {backend.get_name()}")


def _committed(config: VllmConfig, layer: torch.Tensor, size: int) -> torch.Tensor:
    """Cuts a layer down to the pool's `size` bytes, where vLLM has left that undone.

    On a GPU it reserves addresses for more blocks than it later finds memory for. It then makes its
    views anew, but not in the layouts that have the heads outside the blocks or the layers.
    """
    cache = config.cache_config
    is_reserved = getattr(cache, "enable_extensible_kv_cache", False) and layer.dim() > 1
    if is_reserved and not cache.get_resolved_kv_cache_layout().is_block_compact:
        return layer[: size // layer[0].nbytes]
    return layer


def _specs(group: Any) -> tuple[dict[str, Any], str]:
    """Returns each layer's spec, and a text that says how the group stores its KV."""
    if hasattr(group, "kv_cache_spec"):
        spec = group.kv_cache_spec
        return {name: getattr(spec, "kv_cache_specs", {}).get(name, spec) for name in group.layer_names}, repr(spec)
    return _split_specs(group)


def _split_specs(group: "KVCacheGroup") -> tuple[dict[str, Any], str]:
    """Is `_specs` from vLLM 0.35 on, which splits a spec into a layout and a policy. The policy has the window."""
    policy = [] if group.manager_cls.__name__ == "FullAttentionManager" else [group.manager_config]
    return group.kv_cache_specs, ", ".join(map(repr, [*dict.fromkeys(group.kv_cache_specs.values()), *policy]))


def _settings(config: VllmConfig, model: ModelConfig, version: str) -> list[object]:
    settings = json.dumps(_without_paths(model.hf_config.to_dict()), sort_keys=True, default=str)
    length_dependent = _LENGTH_DEPENDENT if release_of(version) >= (0, 36) else _LENGTH_DEPENDENT_BEFORE_0_36
    return [
        settings,
        model.max_model_len if length_dependent.search(settings) else 0,
        model.dtype,
        model.quantization,
        getattr(model, "quantization_config", None),
        model.disable_sliding_window,
        config.cache_config.cache_dtype,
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


def _is_plain(device: torch.device, backend: str, dtype: torch.dtype) -> bool:
    """Whether a backend lays a block out in the same way on every device that runs it."""
    if dtype not in (torch.float32, torch.float16, torch.bfloat16):
        return False
    if device.type == "cuda":
        return torch.version.hip is None and backend in ("FLASH_ATTN", "FLASHINFER", "TRITON_ATTN")
    # AVX2 and AVX-512 share one layout. AMX has its own, for 16-bit values.
    is_packed = torch.cpu._is_amx_tile_supported() and dtype != torch.float32
    return backend == "CPU_ATTN" and torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512") and not is_packed
