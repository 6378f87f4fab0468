"""What keeps the connector from serving a set-up, as far as that is known before the model loads."""

import os

from vllm.config import VllmConfig

# Other loaders take their weights from somewhere else than the folder that is fingerprinted.
_FOLDER_LOADERS = {
    *("auto", "hf", "safetensors", "fastsafetensors", "instanttensor", "mistral", "pt", "npcache"),
    *("bitsandbytes", "gguf", "sharded_state", "runai_streamer", "runai_streamer_sharded"),
}
# Named in the arguments, these would keep vLLM from starting. They go by name, since importing one needs its device.
LONE_BACKENDS = {"ROCM_ATTN", "ROCM_RDNA_ATTN"}
DRAFTS_WITH_KV = {"draft_model", "eagle", "eagle3", "mtp"}
_DRAFTS_WITHOUT_KV = {"ngram", "ngram_gpu", "suffix", "medusa", "mlp_speculator", "custom_class"}


def own_obstacle(config: VllmConfig) -> str:
    """Names why the connector would keep nothing, if it would not."""
    model, parallel = config.model_config, config.parallel_config
    method = config.speculative_config.method if config.speculative_config else "ngram"
    device = config.device_config.device_type
    context_ranks = parallel.decode_context_parallel_size * parallel.prefill_context_parallel_size
    obstacles = {
        "it does not generate": model.runner_type != "generate",
        "its attention is not causal": not getattr(model.hf_config, "is_causal", True) or model.is_diffusion,
        "its KV depends on where the prompt ends": model.rswa_window is not None,
        "vLLM keeps recurrent state only with prefix caching; add --enable-prefix-caching": (
            (model.is_hybrid or model.is_attention_free) and not config.cache_config.enable_prefix_caching
        ),
        # vLLM turns it off for its plain CPU kernels, which can give another answer after a hit.
        "vLLM cannot resume an MLA model from a prefix on this CPU, or prefix caching is off": (
            model.use_mla and device == "cpu" and not config.cache_config.enable_prefix_caching
        ),
        "its --load-format does not read the model's folder": config.load_config.load_format not in _FOLDER_LOADERS,
        "its weights are in an object store, where they cannot be fingerprinted": "://" in (model.model_weights or ""),
        "its weights can be replaced while it runs": config.weight_transfer_config is not None,
        "it uses context parallelism": context_ranks > 1,
        f"the connector does not know the speculative method {method}": (
            method not in DRAFTS_WITH_KV | _DRAFTS_WITHOUT_KV
        ),
        f"{device} devices are not supported": device not in ("cuda", "cpu"),
    }
    return _first(obstacles)


def vllm_obstacle(config: VllmConfig) -> str:
    """Names what would make vLLM refuse a connector, if anything. `config` was made without one."""
    model = config.model_config
    expandable = "expandable_segments:True" in os.environ.get("PYTORCH_CUDA_ALLOC_CONF", "")
    attention = getattr(config.attention_config.backend, "name", "")
    obstacles = {
        f"vLLM allows no connector with the attention backend {attention}": attention in LONE_BACKENDS,
        "the arguments already name a KV connector or KV offloading": config.kv_transfer_config is not None,
        "vLLM allows no connector with an encoder-decoder model": model.is_encoder_decoder,
        "vLLM allows no connector with --use-replayssm": getattr(config.cache_config, "use_replayssm", False),
        "vLLM allows no connector with expandable_segments; unset it, or add --enable-cumem-allocator": (
            expandable and not model.enable_cumem_allocator
        ),
    }
    return _first(obstacles)


def _first(obstacles: dict[str, bool]) -> str:
    return next((reason for reason, applies in obstacles.items() if applies), "")
