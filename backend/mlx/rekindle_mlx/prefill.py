"""Pauses a prefill at a request's stops, which mlx-lm does by itself only within a batch."""

from collections.abc import Callable
from itertools import pairwise

import mlx.core as mx

from .layout import PromptCache
from .prompt_cache import StoredPromptCache
from .request_state import RequestState

STEP_TOKENS = 2048  # mlx-lm's default


def segments(tokens: list[int], start: int, stops: list[int]) -> list[list[int]]:
    """Cuts the tokens from `start` on at each stop, for BatchGenerator.insert_segments."""
    return [tokens[begin:end] for begin, end in pairwise([start, *stops, len(tokens)])]


def prefill_stops(
    memory: StoredPromptCache,
    request: RequestState,
    tokens: list[int],
    cache: PromptCache,
    step: int = STEP_TOKENS,
    after_step: Callable[[int], None] = lambda _: None,
) -> int:
    """Computes a lone prompt as far as its last stop, and keeps a copy at each. It returns the cache's new length."""
    at = request.cached_tokens
    for stop, kind in request.stops.items():
        while at < stop:
            chunk = tokens[at : min(at + step, stop)]
            memory.model.network(mx.array([chunk]), cache=cache)
            at += len(chunk)
            after_step(at)
            mx.eval([layer.state for layer in cache])
            mx.clear_cache()
        memory.keep_copy(request, tokens[:at], cache, kind)
    return at
