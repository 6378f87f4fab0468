"""Reads from a request what its KV depends on, and where its system prompt ends."""

import hashlib
import re
import struct
from collections.abc import Sequence
from typing import Any

from rekindle_store import fingerprint
from vllm.config import VllmConfig
from vllm.multimodal.hasher import MultiModalHasher
from vllm.v1.request import Request

_DIGEST = re.compile(r"[0-9a-f]{64,}")
_LONGEST_TAIL = 64  # tokens from the last message's text to the prompt's end
_STAND_IN_TOKENS = 8  # its text, and what a template puts around a tool's result


class Keys:
    """Turns a prompt into the tokens that the store knows it by."""

    def __init__(self, config: VllmConfig) -> None:
        media = config.model_config.multimodal_config
        names = ("mm_processor_kwargs", "media_io_kwargs", "video_pruning_rate", "video_pruning_method")
        self._media_settings = [getattr(media, name, None) for name in names]
        # With both of its caches off, vLLM numbers the items instead of hashing them, from 1 at each start.
        # Hashed with a request's processor settings, such a number looks like any other digest.
        self._numbers_media = (
            media is not None and media.mm_processor_cache_gb == 0 and not config.cache_config.enable_prefix_caching
        )
        # vLLM then keeps what the encoder made under the adapter's name, which outlives its weights.
        self._adapts_encoder = config.lora_config is not None and config.lora_config.enable_tower_connector_lora

    def prompt(self, request: Request, *, named_media: bool) -> list[int] | None:
        """Returns the prompt with each image's positions filled from its digest, or None if it has no key.

        With `named_media`, the client may have chosen the ids that vLLM otherwise derives from the bytes.
        """
        if request.prompt_embeds is not None or request.pooling_params is not None or request.resumable:
            return None
        if request.mm_features and request.lora_request and self._adapts_encoder:
            return None
        tokens: list[int] = request.all_token_ids[: request.num_prompt_tokens]
        for feature in request.mm_features:
            # A name stays in the key, since vLLM may serve what it has kept under it in place of these tensors.
            name = "" if self._numbers_media and not named_media else feature.identifier
            content = name if not named_media and _DIGEST.fullmatch(name) else _processed_digest(feature.data)
            if not content:
                return None
            run = slice(feature.mm_position.offset, feature.mm_position.offset + feature.mm_position.length)
            seed = fingerprint(name, content, tokens[run], self._media_settings)
            tokens[run] = _negative_tokens(seed, len(tokens[run]))
        return tokens


def _processed_digest(data: Any) -> str:
    if data is None or "address" in data:  # vLLM has left the tensors out, or put them in shared memory
        return ""
    digest = hashlib.sha256()
    tensors = dict(sorted(data.get_data().items()))  # vLLM's order is a set's, which differs between starts
    try:
        for chunk in MultiModalHasher.iter_item_to_bytes("", tensors):
            digest.update(chunk)
    except Exception:  # a client's own tensors can be of any kind, and an error here would end the engine
        return ""
    return digest.hexdigest()


def _negative_tokens(seed: str, count: int) -> list[int]:
    words = struct.unpack(f"<{count}I", hashlib.shake_256(seed.encode()).digest(4 * count))
    return [-1 - (word >> 1) for word in words]


def system_end(request: Request, prompt: Sequence[int]) -> int:
    """Returns where the first of several messages ends, or 0. Most templates end each with a stop token."""
    stops = _stop_tokens(request)
    ends = (i + 1 for i, token in enumerate(prompt) if token in stops)
    first = next(ends, 0)
    return first if next(ends, 0) else 0


def stand_in_start(request: Request, prompt: Sequence[int]) -> int:
    """Returns a place shortly before the text of the last message, which is one token long."""
    stops = _stop_tokens(request)
    tail = range(max(0, len(prompt) - _LONGEST_TAIL), len(prompt))
    closing = next((i for i in reversed(tail) if prompt[i] in stops), tail.start)
    return max(0, closing - _STAND_IN_TOKENS)


def _stop_tokens(request: Request) -> set[int]:
    return request.sampling_params.all_stop_token_ids if request.sampling_params else set()


def needs_prompt_logits(request: Request) -> bool:
    """Whether vLLM must compute the whole prompt."""
    params = request.sampling_params
    return params is None or bool(
        params.skip_reading_prefix_cache
        or params.prompt_logprobs is not None
        or getattr(params, "prompt_logprob_token_ids", None) is not None
    )
