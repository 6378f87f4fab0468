"""An engine's prompt cache, with the store behind it. It runs on the generation thread."""

import logging
import weakref
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from copy import deepcopy
from dataclasses import replace
from functools import partial
from typing import Any

import mlx.core as mx
from mlx_lm.generate import BatchGenerator
from mlx_lm.models.cache import ChunkedKVCache, LRUPromptCache, can_trim_prompt_cache, trim_prompt_cache
from rekindle_store import Lifecycle, Store, Ticket

from .blocks import BLOCK_TOKENS
from .chat import shared_tokens
from .layout import Layout, PromptCache, holds
from .model import Model
from .request_state import RequestState
from .restore import Prefix, restore
from .saver import Job, Saver
from .trie import Trie

# The kinds of entry. LRUPromptCache evicts a reply's end first, and a system prompt last.
SYSTEM, PROMPT, REPLY = "system", "user", "assistant"
DISK_ONLY = "disk"

_LEAST_AHEAD = 32  # fewer tokens are not worth an entry in memory
_MOST_LOST = 8  # tokens at the end of a prewarmed entry that memory may lose to the request that takes it over
_LONG_PREFILL = 8192  # tokens, from which a prefill's peak memory matters more than one read of a snapshot

log = logging.getLogger("rekindle")


class StoredPromptCache(LRUPromptCache):
    """Keys memory by salt and weights, and restores from the store what memory lacks.

    For each prompt, call fetch, then keep at each of the request's stops and at the reply's end, then finish.
    """

    def __init__(self, store: Store, saver: Saver, max_size: int, max_bytes: int = 1 << 63) -> None:
        super().__init__(max_size, max_bytes)
        self._trie = Trie()
        self.model = Model()
        self._store = store
        self._saver = saver
        self._computing: weakref.WeakSet[RequestState] = weakref.WeakSet()  # those with stops that have not finished
        self._prewarmed: weakref.WeakSet[Any] = weakref.WeakSet()  # the first layer of each such entry

    def soon(self, task: Callable[..., None], *args: Any) -> None:
        """Runs a task on the generation thread, after the running one. Each engine has its own way."""
        raise NotImplementedError

    def fetch(self, request: RequestState, tokens: list[int]) -> PromptCache | None:
        """Returns the longest cache that leaves a token to process. The request gets its length, and the stops.

        A prompt that is to be computed ahead is done here, and cut down to a start that costs the engine nothing.
        """
        if request.is_ahead:
            self._compute_ahead(replace(request), tokens)
            del tokens[2:]
            return None
        return self._fetch(request, tokens)

    def _fetch(self, request: RequestState, tokens: list[int]) -> PromptCache | None:
        cache, have = self._from_memory(self._key(request.ticket), tokens)
        if not (request.is_ahead or request.is_rehearsal):
            self._give_up_prewarmed(self._key(request.ticket), tokens)
        # mlx_lm.server stands negative numbers in for an image.
        is_text = min(tokens) >= 0
        if request.ticket and self.model.layouts and is_text:
            begin = request.lifecycle.begin(partial(self._store.done, request.ticket.id))
            cache, have = self._from_store(request.ticket, tokens[:-1], (cache, have), begin=begin)
        request.prompt_tokens, request.cached_tokens = len(tokens), have
        # A stop costs a step of the model, which a short prefill would not earn back.
        if self.model.has_snapshots and is_text and len(tokens) - have > BLOCK_TOKENS and not request.is_ahead:
            self._plan_stops(request, tokens)
        tell = partial(self._store.first_token, request.ticket.id) if request.ticket else None
        request.lifecycle.start_prefill(len(tokens) - have, tell)
        return cache

    def keep(self, request: RequestState, tokens: list[int], cache: PromptCache, kind: str) -> None:
        """Takes a cache that nobody will change, for memory and for the store."""
        if request.is_rehearsal or not tokens or (request.is_ahead and not request.lifecycle.is_open):
            return
        tokens = [int(tokens[0]), *tokens[1:]]
        with self._saving(request):
            self._check(tokens, cache)
            layout = self._layout_of(cache)
            if kind == REPLY and layout:
                self._insert_rowless(request, layout, len(tokens), cache)
            # The saver gets no other cache's rows: to hold them would make the engine copy them as it goes on.
            if kind != DISK_ONLY:
                super().insert_cache(self._key(request.ticket), tokens, cache, cache_type=kind)
                request.latest = (layout, tokens, cache) if layout and request.is_saved else None
            self._save_snapshot(request, tokens, cache, in_memory=kind != DISK_ONLY)

    def keep_copy(self, request: RequestState, tokens: list[int], cache: PromptCache, kind: str) -> None:
        """Is keep for the cache of a lone prompt, which the engine goes on with.

        A whole copy would double the prompt's memory. So only the state is copied, and gets its rows after the reply.
        Even that would add to the peak of a long prefill, so a state before one is left to the store, if it goes there.
        """
        layout = self._layout_of(cache)
        if request.is_rehearsal or not layout or not self._is_final(layout, request):
            self.keep(request, tokens, deepcopy(cache), kind)
            return
        is_stored = request.is_saved and len(tokens) in request.places
        if kind == DISK_ONLY or (is_stored and request.prompt_tokens - len(tokens) >= _LONG_PREFILL):
            self.keep(request, tokens, deepcopy(cache), DISK_ONLY)
            return
        with self._saving(request):
            self._check(tokens, cache)
            tokens, state = [int(tokens[0]), *tokens[1:]], layout.without_rows(cache)
            request.rowless.append((tokens, state, kind))
            self._save_snapshot(request, tokens, state, in_memory=True)

    def finish(self, request: RequestState) -> None:
        """Saves what an ended or cancelled request has computed."""
        self._computing.discard(request)
        request.rowless = []
        latest, request.latest = request.latest, None
        if request.ticket and latest:
            layout, tokens, cache = latest
            with self._saving(request):
                frozen, lasting = layout.freeze(tokens, cache), request.places.get(len(tokens), False)
                job = Job(request.ticket.id, layout, frozen, layout.owner(cache), request.lifecycle.end_save, lasting)
                request.lifecycle.start_save()
                self._saver.add(job)
        request.lifecycle.finish()

    def run_errand(self, ticket: Ticket, tokens: list[int]) -> None:
        """Empties memory, loads a prefix into it, or computes one for the store, as the proxy asks."""
        if ticket.errand == "forget":
            self.trim_to(n_sequences=0)
        elif ticket.errand == "recompute":
            self._recompute(RequestState(ticket), ticket, tokens)
        elif ticket.errand == "prewarm" and self.model.layouts and len(self) < self.max_size:
            key = self._key(ticket)
            before = self._from_memory(key, [*tokens, -1])
            cache, length = self._from_store(ticket, tokens, before, begin=False)
            if cache and length > before[1]:
                super().insert_cache(key, tokens[:length], cache, cache_type=REPLY)
                self._prewarmed.add(cache[0])
                try:
                    self._step_once(cache)
                except Exception as error:  # whatever it was, the prefix is in memory
                    self._store.report(ticket.id, failed=f"a step after prewarming failed: {error}")
        self._store.report(ticket.id)

    def _compute_ahead(self, request: RequestState, prompt: list[int]) -> None:
        """Computes a chat up to the text of its last message, for as long as the proxy wants that."""
        if not (request.ticket and request.chat and self.model.layouts) or self.model.has_draft or min(prompt) < 0:
            return
        ticket = request.ticket
        try:
            end = request.chat.last_text_start(prompt)
            cache = self._fetch(request, prompt[: end + 1])
            start = request.cached_tokens
            if not cache or end - start < _LEAST_AHEAD:  # the engine alone knows how to begin a cache
                self._store.progress(ticket.id, start, start)
                return
            if (at := self._compute_while_wanted(request, ticket, prompt[:end], cache)) > start:
                self.keep(request, prompt[:at], cache, REPLY)
        except Exception as error:  # whatever it was, the next turn is computed when it comes
            self._store.report(ticket.id, failed=f"a prefill of the next turn failed: {error}")
        finally:
            self.finish(request)

    def _recompute(self, request: RequestState, ticket: Ticket, tokens: list[int]) -> None:
        """Computes tokens whose stored KV no longer fits. Only the store gets them: memory is for live chats."""
        if not (tokens and ticket.ahead and self.model.layouts) or self.model.has_draft:
            return
        try:
            cache = self._fetch(request, [*tokens, 0]) or self.model.new_cache()
            if self.model.has_snapshots:
                self._ask_places(request, ticket, tokens)
            at = self._compute_while_wanted(request, ticket, tokens, cache)
            if at and (layout := self._layout_of(cache)):
                request.latest = layout, tokens[:at], cache
        except Exception as error:  # whatever it was, the prompt is computed when it comes
            self._store.report(ticket.id, failed=f"a recomputation failed: {error}")
        finally:
            self.finish(request)

    def _compute_while_wanted(
        self, request: RequestState, ticket: Ticket, tokens: list[int], cache: PromptCache
    ) -> int:
        """Goes on from the cached tokens in small batches, with a snapshot at each place. It returns how far it got."""
        at = start = request.cached_tokens
        while self._store.progress(ticket.id, start, at) and at < len(tokens):
            stop = min(at + ticket.ahead, len(tokens), *(place for place in request.places if place > at))
            self.model.network(mx.array([tokens[at:stop]]), cache=cache)
            self.model.after_step(cache)
            mx.eval([layer.state for layer in cache])
            if (at := stop) in request.places and at < len(tokens):
                self.keep(request, tokens[:at], deepcopy(cache), DISK_ONLY)
        request.lifecycle.prefilled = at - start
        request.prompt_tokens = at
        request.lifecycle.note_token()
        return at

    def _ask_places(self, request: RequestState, ticket: Ticket, tokens: list[int], **known: Any) -> None:
        layout = self.model.layout_for(len(tokens))
        places = self._store.places(
            layout.chain(ticket.id, tokens),
            have=request.cached_tokens,
            blocks=layout.has_rows,
            state_bytes=layout.state_bytes(len(tokens)),
            token_bytes=layout.codec.size(BLOCK_TOKENS) // BLOCK_TOKENS,
            **known,
        )
        request.places = {place.at: place.lasting for place in places}

    def _plan_stops(self, request: RequestState, tokens: list[int]) -> None:
        system_end, last_message_end = 0, len(tokens) - 1
        if request.chat:
            with suppress(Exception):  # a template may refuse the made-up chats that find these
                system_end = request.chat.system_end(tokens)
                last_message_end = min(last_message_end, request.chat.last_message_end(tokens))
        if request.ticket and request.lifecycle.is_open:
            known = {"system_end": system_end, "last_message_end": last_message_end}
            self._ask_places(request, request.ticket, tokens, fork=self._fork(request.ticket, tokens), **known)
            request.prompt = tokens
            self._computing.add(request)
        # An entry in memory is a whole cache, so only the two likeliest places get one.
        stops = dict.fromkeys(request.places, DISK_ONLY) | {system_end: SYSTEM, last_message_end: PROMPT}
        request.stops = {at: kind for at, kind in sorted(stops.items()) if request.cached_tokens < at < len(tokens)}

    def _fork(self, ticket: Ticket, tokens: list[int]) -> int:
        """How much a prompt shares with those that the store may lack as yet: rows are saved after a reply."""
        others = (other.prompt for other in self._computing if self._key(other.ticket) == self._key(ticket))
        return max([self._closest(ticket, tokens)[1], *(shared_tokens(other, tokens) for other in others)])

    @contextmanager
    def _saving(self, request: RequestState) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # whatever it was, it is a later miss
            log.warning("rekindle: a save failed: %s", error)
            if request.ticket:
                self._store.report(request.ticket.id, failed=f"a save failed: {error}")

    def _check(self, tokens: list[int], cache: PromptCache) -> None:
        if self.model.layouts and not holds(cache, len(tokens)):
            raise ValueError("the cache and its tokens differ in length")

    def _layout_of(self, cache: PromptCache) -> Layout | None:
        return next((layout for layout in self.model.layouts if layout.fits(cache)), None)

    def _is_final(self, layout: Layout, request: RequestState) -> bool:
        """Whether the prompt's rows will end in this layout. They will not if they are yet to be quantized."""
        return layout is self.model.layout_for(request.prompt_tokens)

    def _insert_rowless(self, request: RequestState, layout: Layout, length: int, cache: PromptCache) -> None:
        waiting, request.rowless = request.rowless, []
        for tokens, state, kind in waiting:
            if layout.fits(state):
                entry = layout.with_rows(state, cache, len(tokens), share=2 * len(tokens) >= length)
                super().insert_cache(self._key(request.ticket), tokens, entry, cache_type=kind)

    def _save_snapshot(self, request: RequestState, tokens: list[int], cache: PromptCache, *, in_memory: bool) -> None:
        """Hands the snapshot to the saver now, if this is a place. The rows wait for finish."""
        layout, is_place = self._layout_of(cache), len(tokens) in request.places
        if request.ticket and request.is_saved and is_place and layout and self._is_final(layout, request):
            frozen, owner = layout.freeze(tokens, cache, rows=False), layout.owner(cache) if in_memory else None
            done, lasting = partial(self._snapshot_done, request.lifecycle, request.ticket), request.places[len(tokens)]
            request.lifecycle.start_save()
            self._saver.add(Job(request.ticket.id, layout, frozen, owner, done, lasting, is_last=False))

    def _snapshot_done(self, lifecycle: Lifecycle, ticket: Ticket, *, dropped: bool = False, failed: str = "") -> None:
        if failed:
            self._store.report(ticket.id, failed=failed)
        lifecycle.end_save(dropped=dropped)

    def _step_once(self, cache: PromptCache | None) -> None:
        """Generates a token from a copy, so that the first request finds MLX's buffers of this size allocated."""
        if cache and self.model.can_batch:
            with closing(BatchGenerator(self.model.network, max_tokens=1)) as batch:
                batch.insert([[0]], caches=[deepcopy(cache)])
                batch.next_generated()

    def _give_up_prewarmed(self, key: tuple[object, ...], tokens: list[int]) -> None:
        """Drops the prewarmed entry that a prompt goes on from, so that its first step need not copy all the rows.

        The reply's entry will serve in its place, and an engine that does not batch serves nobody until then.
        """
        if not self._prewarmed or self.model.can_batch or self.model.has_snapshots:
            return
        found = self._trie.search(key, tokens)
        path = found.exact or found.longer or found.shorter
        if not path or len(path) - shared_tokens(path, tokens) > _MOST_LOST:
            return
        if self._trie.get(key, path).prompt_cache[0] in self._prewarmed:
            entry = self._trie.pop(key, path)
            self._lru.remove(key, path)
            self._n_bytes -= entry.nbytes
            self._n_bytes_by_type[entry.cache_type] -= entry.nbytes

    def _key(self, ticket: Ticket | None) -> tuple[object, ...]:
        return self.model.key, ticket.salt if ticket else ""

    def _from_memory(self, key: tuple[object, ...], tokens: list[int]) -> Prefix:
        cache, rest = super().fetch_nearest_cache(key, tokens)
        if rest:
            have = len(tokens) - len(rest)
        elif can_trim_prompt_cache(cache) and trim_prompt_cache(cache, 1):
            have = len(tokens) - 1
        else:
            cache, rest = super().fetch_nearest_cache(key, tokens[:-1])
            have = len(tokens) - 1 - len(rest)
        return (None, 0) if cache and _lacks_its_chunk(cache, have) else (cache, have)

    def _closest(self, ticket: Ticket, tokens: list[int]) -> Prefix:
        """The entry in memory that shares most with the tokens, and how much. It is the entry itself, not a copy."""
        found = self._trie.search(self._key(ticket), tokens)
        if not (path := found.exact or found.longer):
            return None, 0
        return self._trie.get(found.model, path).prompt_cache, len(tokens) if found.exact else found.common_prefix

    def _from_store(self, ticket: Ticket, tokens: list[int], usable: Prefix, *, begin: bool) -> Prefix:
        closest = self._closest(ticket, tokens) if self.model.has_snapshots else (None, 0)
        return restore(self._store, self.model, ticket, tokens, usable, closest, begin=begin)


def _lacks_its_chunk(cache: PromptCache, length: int) -> bool:
    """Chunked attention, as in Llama 4, lets go of its oldest rows, yet mlx-lm trims it back as if it had them."""
    return any(
        isinstance(layer, ChunkedKVCache) and layer.start_position > length - length % layer.chunk_size
        for layer in cache
    )
