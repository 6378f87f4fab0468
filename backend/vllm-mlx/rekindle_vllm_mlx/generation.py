"""mlx-lm's two ways to generate, starting from a cached prefix and keeping what they compute."""

from collections.abc import Iterator
from typing import Any, ClassVar

import mlx.core as mx
from mlx_lm.generate import generate_step
from mlx_lm.models.cache import ArraysCache, make_prompt_cache
from rekindle_mlx.batch import StoredBatch
from rekindle_mlx.prefill import STEP_TOKENS, prefill_stops, segments
from rekindle_mlx.prompt_cache import REPLY
from rekindle_mlx.request_state import FirstToken

from .plugin import Plugin
from .request import current_request


def stored_generate_step(plugin: Plugin, prompt: mx.array, model: Any, **options: Any) -> Iterator[tuple[int, Any]]:
    """Stands in for generate_step. A caller that brings its own cache, as SpecPrefill does, is left alone."""
    memory = plugin.caches.get(id(model))
    if memory is None or options.get("prompt_cache") is not None or not prompt.size:
        yield from generate_step(prompt, model, **options)
        return
    state, tokens = current_request().new_state(), prompt.tolist()
    try:
        cache = options["prompt_cache"] = memory.fetch(state, tokens) or make_prompt_cache(model)
        at = prefill_stops(memory, state, tokens, cache, options.get("prefill_step_size", STEP_TOKENS))
        for token, logprobs in generate_step(prompt[at : len(tokens)], model, **options):
            state.lifecycle.note_token()
            tokens.append(token)
            yield token, logprobs
    except GeneratorExit:  # how every reply ends: the caller stops asking
        # The garbage collector may close a generator, on any thread.
        memory.soon(memory.keep, state, tokens, cache, REPLY)
        raise
    finally:
        memory.soon(memory.finish, state)


class StoredBatchGenerator(StoredBatch):
    """Takes prompts that FirstToken has marked, one at a time, as the scheduler gives them."""

    plugin: ClassVar[Plugin]

    def __init__(self, model: Any, **options: Any) -> None:
        super().__init__(self.plugin.caches[id(model)], model, **options)

    def insert(self, prompts: list[list[int]], caches: list[Any] | None = None, **options: Any) -> list[int]:
        """Queues what is left of the prompt after its cached prefix."""
        (tokens,) = prompts
        state = FirstToken.state_of(tokens)
        if not state:
            return super().insert(prompts, caches=caches, **options)
        if state.prompt_tokens:  # the scheduler is trying again after an error, for which the cache may be to blame
            state.cached_tokens, state.stops = 0, {}
            state.lifecycle.start_prefill(len(tokens))
        elif cache := self.memory.fetch(state, tokens):
            caches = [cache]
        (uid,) = self.insert_segments(
            [segments(tokens, state.cached_tokens, list(state.stops))],
            caches=caches,
            all_tokens=[tokens[: state.cached_tokens]],
            **options,
        )
        self.states[uid] = state
        return [uid]

    def after_step(self, prefilled: list[Any], generated: list[Any]) -> None:
        """Keeps the caches that have reached a stop or their reply's end."""
        for response in prefilled:
            state = self.states.get(response.uid)
            if state and (kind := state.stops.get(state.cached_tokens + response.progress[0])):
                self.keep(response.uid, kind)
        for response in generated:
            if response.finish_reason and (state := self.states.get(response.uid)):
                self.memory.keep(state, response.all_tokens, response.prompt_cache, REPLY)

    def _make_batch(self, n: int) -> Any:
        """Works round a fault of mlx-lm 0.31, whose wrong state would otherwise be stored for good.

        It gives new recurrent layers a left padding of zeros, and while they have one they do not mask the
        right padding. So the padding of a prompt that is computed beside a longer one enters its state.
        """
        batch = super()._make_batch(n)
        for layer in batch.prompt_cache:
            for part in getattr(layer, "caches", [layer]):
                if isinstance(part, ArraysCache):
                    part.left_padding = None
        return batch
