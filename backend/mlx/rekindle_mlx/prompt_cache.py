"""The server's prompt cache, with the store behind it. It runs on the generation thread."""

import logging
import time
import weakref
from collections.abc import Sequence
from contextlib import closing
from copy import deepcopy
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from mlx_lm.generate import BatchGenerator
from mlx_lm.models.cache import LRUPromptCache, can_trim_prompt_cache, trim_prompt_cache
from rekindle_store import Store, StoreError, Ticket

from .layout import Layout, PromptCache
from .models import Provider
from .saver import Job, Saver

log = logging.getLogger("rekindle")


@dataclass
class Stay:
    """One request's progress."""

    ticket: Ticket | None
    begun: bool = False
    prefilled: int = 0
    prefill_began: float = 0
    first_token_at: float = 0
    boundaries: list[tuple[Layout, list[int], PromptCache]] = field(default_factory=list)

    @property
    def is_rehearsal(self) -> bool:
        """Whether this is the proxy's own chat, which must leave the model and the memory as they are."""
        return self.ticket is not None and self.ticket.errand == "rehearse"


class FirstToken(int):
    """A prompt's first token, which knows its request.

    The server tells its cache nothing of the request, and batches interleave their
    inserts. But it builds each key from the prompt's own int objects.
    """

    stay: Stay

    @staticmethod
    def mark(tokens: list[int], stay: Stay) -> None:
        """Ties a prompt to its request."""
        if tokens:
            tokens[0] = first = FirstToken(tokens[0])
            first.stay = stay

    def __deepcopy__(self, memo: object) -> "FirstToken":
        return self


class StoredPromptCache(LRUPromptCache):
    """Keys memory by salt and weights, and restores from the store what memory lacks."""

    def __init__(self, provider: Provider, store: Store, saver: Saver) -> None:
        super().__init__(provider.cli_args.prompt_cache_size)
        self._provider = provider
        self._store = store
        self._saver = saver

    def fetch_nearest_cache(self, model: Any, tokens: list[int]) -> tuple[PromptCache | None, list[int]]:
        """Returns the longest cache that leaves a token to process, and the tokens left."""
        if not tokens or not isinstance(tokens[0], FirstToken):
            return None, tokens
        stay = tokens[0].stay
        cache, have = self._from_memory(self._key(stay.ticket), tokens)
        # The server stands negative numbers in for an image.
        if stay.ticket and self._provider.layouts and min(tokens) >= 0:
            stay.begun = True
            cache, have = self._from_store(stay.ticket, tokens[:-1], cache, have, begin=True)
        stay.prefilled, stay.prefill_began = len(tokens) - have, time.monotonic()
        return cache, tokens[have:]

    def insert_cache(
        self, model: Any, tokens: list[int], prompt_cache: PromptCache, *, cache_type: str = "assistant"
    ) -> None:
        """Keeps a boundary in memory, and notes it for the save that follows the reply."""
        if not tokens or not isinstance(tokens[0], FirstToken):
            return  # its salt is unknown, so nobody may reuse it
        stay, tokens = tokens[0].stay, [int(tokens[0]), *tokens[1:]]
        if stay.is_rehearsal:
            return
        super().insert_cache(self._key(stay.ticket), tokens, prompt_cache, cache_type=cache_type)
        layout = next((layout for layout in self._provider.layouts if layout.fits(prompt_cache)), None)
        if layout and stay.begun and stay.ticket and not stay.ticket.no_store:
            earlier = [each for each in stay.boundaries if each[0] is layout and layout.has_snapshots]
            stay.boundaries = [*earlier, (layout, tokens, prompt_cache)]

    def finish(self, stay: Stay) -> None:
        """Saves what an ended or cancelled request has computed."""
        if not (stay.ticket and stay.begun):
            return
        boundaries, stay.boundaries, stay.begun = stay.boundaries, [], False
        seconds = max(0, stay.first_token_at - stay.prefill_began)
        done = partial(self._store.done, stay.ticket.id, prefilled=stay.prefilled, seconds=seconds)
        if not boundaries:
            done()
            return
        try:
            *earlier, last = (layout.freeze(tokens, cache) for layout, tokens, cache in boundaries)
        except Exception as error:  # whatever it was, it is a later miss
            done(failed=f"a save failed: {error}")
            return
        layout, _, cache = boundaries[-1]
        frozen = [*(replace(each, columns=[]) for each in earlier), last]
        self._saver.add(Job(stay.ticket.id, layout, frozen, weakref.ref(cache[0]), done))

    def run_errand(self, ticket: Ticket, tokens: list[int]) -> None:
        """Empties memory, or loads a prefix into it, as the proxy asks."""
        if ticket.errand == "forget":
            self.trim_to(n_sequences=0)
        elif ticket.errand == "prewarm" and self._provider.layouts and len(self) < self.max_size:
            key = self._key(ticket)
            before = self._from_memory(key, [*tokens, -1])
            cache, length = self._from_store(ticket, tokens, *before, begin=False)
            if length > before[1]:
                super().insert_cache(key, tokens[:length], cache, cache_type="assistant")
                try:
                    self._step_once(cache)
                except Exception as error:  # whatever it was, the prefix is in memory
                    self._store.report(ticket.id, failed=f"a step after prewarming failed: {error}")
        self._store.report(ticket.id)

    def _step_once(self, cache: PromptCache | None) -> None:
        """Generates a token from a copy, so that the first request finds MLX's buffers of this size allocated."""
        if cache and self._provider.is_batchable:
            with closing(BatchGenerator(self._provider.model, max_tokens=1)) as batch:
                batch.insert([[0]], caches=[deepcopy(cache)])
                batch.next_generated()

    def _key(self, ticket: Ticket | None) -> tuple[object, ...]:
        return self._provider.model_key, self._provider.digest, ticket.salt if ticket else ""

    def _from_memory(self, key: tuple[object, ...], tokens: list[int]) -> tuple[PromptCache | None, int]:
        cache, rest = super().fetch_nearest_cache(key, tokens)
        if rest:
            return cache, len(tokens) - len(rest)
        if can_trim_prompt_cache(cache) and trim_prompt_cache(cache, 1):
            return cache, len(tokens) - 1
        cache, rest = super().fetch_nearest_cache(key, tokens[:-1])
        return cache, len(tokens) - 1 - len(rest)

    def _from_store(
        self, ticket: Ticket, tokens: Sequence[int], memory: PromptCache | None, have: int, *, begin: bool
    ) -> tuple[PromptCache | None, int]:
        started = time.monotonic()
        layout = self._provider.layout_for(len(tokens))
        try:
            stored = layout.match(self._store, ticket.id, tokens, have, begin=begin)
            if stored > have and (loaded := layout.load(self._store, ticket.id, tokens[:stored], memory, have)):
                self._store.report(ticket.id, restored=loaded[1] - have, seconds=time.monotonic() - started)
                return loaded
        except Exception as error:  # whatever it was, it is a miss
            self._store.report(ticket.id, failed=f"a load failed: {error}")
            if not isinstance(error, StoreError):
                log.warning("rekindle: a load failed: %s", error)
        return memory, have
