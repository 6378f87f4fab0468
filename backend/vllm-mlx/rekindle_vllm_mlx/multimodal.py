"""Keeps tenants and salts apart in the caches of what mlx-vlm serves, which stay vllm-mlx's own."""

import hashlib
import struct
import uuid
from contextvars import ContextVar
from typing import Any

from vllm_mlx import mllm_batch_generator, mllm_cache, mllm_scheduler
from vllm_mlx.memory_cache import MemoryAwarePrefixCache, is_text_only_prefix_cache_request
from vllm_mlx.mllm_cache import compute_images_hash
from vllm_mlx.mllm_scheduler import MLLMScheduler

from .request import current_request

# The salt of the request that a batch is about to use its prefix cache for.
_batch_salt: ContextVar[str] = ContextVar("rekindle_batch_salt", default="")


def keep_salts_apart() -> None:
    """Puts the parts below in the place of the server's."""
    mllm_scheduler.MLLMScheduler = _Scheduler
    mllm_batch_generator.MemoryAwarePrefixCache = _PrefixCache
    mllm_batch_generator.is_text_only_prefix_cache_request = _may_use_prefix_cache
    mllm_cache.compute_images_hash = lambda images: compute_images_hash(images) + _request_salt()


def _request_salt() -> str:
    ticket = current_request().ticket
    return ticket.salt if ticket else ""


class _RequestID(str):
    """The one thing of a request that the scheduler hands on to its batch as it is."""

    salt = ""


class _Scheduler(MLLMScheduler):
    def add_request(self, *args: Any, request_id: str | None = None, **options: Any) -> str:
        salted = _RequestID(request_id or uuid.uuid4())
        salted.salt = _request_salt()
        return super().add_request(*args, request_id=salted, **options)


def _may_use_prefix_cache(request: Any) -> bool:
    """A batch asks this before each use of its prefix cache, to which it gives only tokens."""
    _batch_salt.set(getattr(request.request_id, "salt", ""))
    return is_text_only_prefix_cache_request(request)


class _PrefixCache(MemoryAwarePrefixCache):
    def fetch(self, tokens: list[int]) -> tuple[list[Any] | None, list[int]]:
        cache, rest = super().fetch(_salted(tokens))
        return cache, tokens[len(tokens) - len(rest) :]

    def fetch_exact_auxiliary(self, tokens: list[int]) -> Any:
        return super().fetch_exact_auxiliary(_salted(tokens))

    def prepare_store(self, tokens: list[int], *args: Any, **options: Any) -> Any:
        return super().prepare_store(_salted(tokens), *args, **options)


def _salted(tokens: list[int]) -> list[int]:
    """Mixes the salt into the first tokens. The key keeps its length, and fits the 32 bits of the server's files."""
    if not (salt := _batch_salt.get()):
        return tokens
    words = struct.unpack("<8i", hashlib.sha256(salt.encode()).digest())
    # A negative number is no unsalted prompt's token.
    return [token ^ (word | -(1 << 31)) for token, word in zip(tokens, words, strict=False)] + tokens[len(words) :]
