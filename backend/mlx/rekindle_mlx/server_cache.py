"""The prompt cache as mlx_lm.server calls it."""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import accumulate
from typing import Any

import mlx.core as mx
import mlx_lm
from mlx_lm.generate import maybe_quantize_kv_cache
from mlx_lm.models.cache import can_trim_prompt_cache

from .batch import StoredBatch
from .layout import PromptCache, members
from .prefill import prefill_stops, segments
from .prompt_cache import REPLY, StoredPromptCache
from .request_state import FirstToken


class ServerCache(StoredPromptCache):
    """The server tokenizes a prompt, fetches its cache and starts on it, with no other prompt in between."""

    tokenized: tuple[list[list[int]], list[str]]  # the latest prompt's segments, and the kind of each one's end
    fetched: list[int]
    submit: Callable[[Callable[[], None]], object]  # queues a task for the generation thread

    def soon(self, task: Callable[..., None], *args: Any) -> None:
        """Runs a task on the generation thread, between two steps."""
        self.submit(partial(task, *args))

    def fetch_nearest_cache(self, model: Any, tokens: list[int]) -> tuple[PromptCache | None, list[int]]:
        """Returns the longest cache that leaves a token to process, and the tokens left."""
        self.fetched = tokens
        state = FirstToken.state_of(tokens)
        if not state:
            return None, tokens
        cache = self.fetch(state, tokens)
        if state.is_ahead:  # fetch has cut the prompt short
            parts, kinds = self.tokenized
            parts[:], kinds[:] = [tokens[:]], kinds[-1:]
        if not self.model.layouts:
            state.stops = {}  # its cache may hold a draft model's layers, or be spread over ranks
        self._cut_segments(tokens, state.stops)
        return cache, tokens[state.cached_tokens :]

    def insert_cache(self, model: Any, tokens: list[int], cache: PromptCache, *, cache_type: str = REPLY) -> None:
        """Keeps the cache at a segment's or a reply's end. Without a request its salt is unknown, so nobody may."""
        if state := FirstToken.state_of(tokens):
            length = _even_out(cache, len(tokens)) if self.model.layouts else len(tokens)
            self.keep(state, tokens[:length], cache, cache_type)

    def _cut_segments(self, tokens: list[int], stops: dict[int, str]) -> None:
        """Edits the server's own lists, so that a batch pauses at the stops, as it does before the last token."""
        parts, kinds = self.tokenized
        if added := {at: kind for at, kind in stops.items() if at < len(tokens) - 1}:
            ends = added | dict(zip(accumulate(map(len, parts)), kinds, strict=True))
            parts[:] = segments(tokens, 0, sorted(ends)[:-1])
            kinds[:] = (ends[at] for at in sorted(ends))


class ServerBatch(StoredBatch):
    """The server itself keeps the caches at the ends of segments and replies."""

    memory: ServerCache

    def insert_segments(self, *args: Any, **options: Any) -> list[int]:
        """Queues the prompt that was fetched last."""
        (uid,) = super().insert_segments(*args, **options)
        if (state := FirstToken.state_of(self.memory.fetched)) and state.lifecycle.is_open:
            self.states[uid] = state
        return [uid]


def stream_generate(memory: ServerCache, *, prompt: list[int], **options: Any) -> Iterator[Any]:
    """Stands in for the server's stream_generate, which serves a request outside a batch."""
    tokens, cache = memory.fetched, options["prompt_cache"]
    state = FirstToken.state_of(tokens)
    # The draft's generator shows penalties none of the prompt, and an image's tokens are not these.
    if not state or options["draft_model"] is not None or min(tokens) < 0:
        return mlx_lm.stream_generate(prompt=prompt, **options)

    def after_step(at: int) -> None:
        maybe_quantize_kv_cache(cache, options["quantized_kv_start"], options["kv_group_size"], options["kv_bits"])
        options["prompt_progress_callback"](at - state.cached_tokens, len(prompt))

    at = prefill_stops(memory, state, tokens, cache, options["prefill_step_size"], after_step)
    # Penalties look back into the prompt, of which mlx-lm now gets only the end.
    if at and options["logits_processors"]:
        before = mx.array(tokens[:at])
        options["logits_processors"] = [_after(before, each) for each in options["logits_processors"]]
    return mlx_lm.stream_generate(prompt=tokens[at:], **options)


def _after(before: mx.array, processor: Callable[[mx.array, mx.array], mx.array]) -> Callable[..., mx.array]:
    return lambda tokens, logits: processor(mx.concatenate([before, tokens]), logits)


def _even_out(cache: PromptCache, tokens: int) -> int:
    """Trims every layer to the shortest, and returns that length.

    After speculative decoding the model's layers may lack the last token, and the draft's the last two.
    """
    if not can_trim_prompt_cache(cache):
        return tokens
    length = min(tokens, *(getattr(layer, "offset", tokens) for layer in members(cache)))
    for layer in members(cache):
        layer.trim(getattr(layer, "offset", length) - length)
    return length
