"""Maps one model's prompt cache to blocks and snapshots, and back."""

import weakref
from collections.abc import Iterator, Sequence
from copy import copy, deepcopy
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any

import mlx.core as mx
import numpy as np
from mlx_lm.models import cache as caches
from rekindle_store import Block, Chain, DeclinedError, Store, StoreError, fingerprint

from . import snapshots
from .arrays import Bytes, as_bytes, blank, flat
from .blocks import BLOCK_TOKENS, Codec, Column, Lossless, Quantized

PromptCache = list[Any]


@dataclass(frozen=True)
class Frozen:
    """A prompt cache as byte views, which the saver's thread can read."""

    tokens: list[int]
    columns: list[Bytes]
    snapshot: list[memoryview]

    @property
    def nbytes(self) -> int:
        """The size of what it views."""
        return sum(column.nbytes for column in self.columns) + sum(part.nbytes for part in self.snapshot)


class Layout:
    """Plain attention layers go into blocks, which conversations share.

    Recurrent and sliding-window layers go into a snapshot, which holds at one position only.
    A CacheList with plain attention among its members counts as one layer for each member.
    """

    def __init__(self, sample: PromptCache, model_digest: str, disk_bits: int, *, open_lists: bool = True) -> None:
        """Learns the layout from a cache that holds a few tokens."""
        self._outline = [_outline(layer) if open_lists else type(layer) for layer in sample]
        sample = self._sample = self._opened(sample)
        self._kinds = [type(layer) for layer in sample]
        for kind in self._kinds:
            if kind.__module__ != caches.__name__:
                raise DeclinedError(f"its cache, {kind.__name__}, is not one of mlx-lm's own")
        self._paged = [i for i, layer in enumerate(sample) if _is_paged(layer)]
        self._whole = [i for i in range(len(sample)) if i not in self._paged]
        columns = [
            Column(array.shape[1], array.shape[3], array.dtype, array is sample[i].keys)
            for i in self._paged
            for array in _columns(sample[i])
        ]
        can_quantize = columns and all(self._kinds[i] is caches.KVCache for i in self._paged)
        self.codec: Codec = Quantized(columns, disk_bits) if disk_bits and can_quantize else Lossless(columns)
        self.description = self._outline, columns, self.codec.bits
        self.fingerprint = fingerprint(model_digest, *self.description)

    @property
    def has_snapshots(self) -> bool:
        """Whether only the positions of saved snapshots can be restored."""
        return bool(self._whole)

    @property
    def has_rows(self) -> bool:
        """Whether any layer goes into blocks."""
        return bool(self._paged)

    def state_bytes(self, tokens: int) -> int:
        """About how large a snapshot is at this length."""
        return sum(snapshots.size(self._sample[i], tokens) for i in self._whole)

    def fits(self, cache: PromptCache) -> bool:
        """Whether the cache has this layout's layers."""
        return len(cache) == len(self._outline) and [type(layer) for layer in self._opened(cache)] == self._kinds

    def chain(self, ticket_id: str, tokens: Sequence[int]) -> Chain:
        """Names these tokens to the store."""
        return Chain(ticket_id, self.fingerprint, BLOCK_TOKENS, tokens)

    def match(
        self, store: Store, ticket_id: str, tokens: Sequence[int], have: int, *, begin: bool = False, rows: bool = True
    ) -> int:
        """Returns how many of the tokens the store can restore, or without `rows` has a snapshot of."""
        chain = self.chain(ticket_id, tokens)
        return store.match(chain, have=have, begin=begin, blocks=rows and self.has_rows, snapshot=self.has_snapshots)

    def load(
        self, store: Store, ticket_id: str, tokens: Sequence[int], memory: PromptCache | None, have: int
    ) -> tuple[PromptCache, int] | None:
        """Returns a cache and its length: the tokens', or less after damage.

        `memory` has the rows of `have` tokens. Their whole blocks are not read again, and none is if it has all.
        """
        chain = self.chain(ticket_id, tokens)
        layers: dict[int, Any] = {}
        length = len(tokens)
        if self._paged:
            known = self._columns(memory) if memory and self.fits(memory) else []
            if known and have >= length:
                columns = [array[:, :, :length] for array in known]
            else:
                kept = have - have % BLOCK_TOKENS if known else 0
                columns, length = self._load_columns(store, chain, kept)
                if length <= have or (self._whole and length < len(tokens)):
                    return None
                if kept:
                    pairs = zip(known, columns, strict=True)
                    columns = [mx.concatenate([before[:, :, :kept], after], axis=2) for before, after in pairs]
            arrays = iter(columns)
            layers |= {i: _paged_like(self._sample[i], arrays, length) for i in self._paged}
        if self._whole:
            with store.load_snapshot(chain) as download:
                states = snapshots.decode(download, [self._kinds[i] for i in self._whole])
            layers |= zip(self._whole, states, strict=True)
        cache = self._closed(layers[i] for i in sorted(layers))
        if not holds(cache, length):  # mlx-lm 0.31 cannot rebuild a ChunkedKVCache past its first chunk
            raise ValueError("the restored cache and its tokens differ in length")
        return cache, length

    def freeze(self, tokens: list[int], cache: PromptCache, *, rows: bool = True) -> Frozen:
        """Views a cache that nobody will change, or only its snapshot. Call it on the generation thread."""
        columns, layers = as_bytes(self._columns(cache)) if rows else [], self._opened(cache)
        snapshot = snapshots.encode([layers[i] for i in self._whole]) if self._whole else []
        return Frozen(tokens, [column[0, :, : len(tokens)] for column in columns], snapshot)

    def owner(self, cache: PromptCache) -> "weakref.ref[Any]":
        """A reference that is dead once nobody holds the cache, or an entry that with_rows has made of it."""
        return weakref.ref(self._opened(cache)[self._whole[0] if self._whole else 0])

    def without_rows(self, cache: PromptCache) -> PromptCache:
        """Copies only what a snapshot needs of a cache that the engine goes on with."""
        layers = [snapshots.window_only(layer) for layer in deepcopy(self._opened(cache))]
        for i in self._paged:
            layers[i].keys = layers[i].values = None
        mx.eval([layers[i].state for i in self._whole])  # or they would hold the whole of the last step's rows
        return self._closed(iter(layers))

    def with_rows(self, state: PromptCache, longer: PromptCache, length: int, *, share: bool) -> PromptCache:
        """Undoes without_rows, with the rows of the same cache further on. Shared rows keep all of those alive."""
        columns = [array[:, :, :length] for array in self._columns(longer)]
        if not share:
            columns = [mx.contiguous(column) for column in columns]
        mx.eval(columns)
        layers, arrays = self._opened(state), iter(columns)
        for i in self._paged:
            layers[i] = _paged_like(self._sample[i], arrays, length)
        return self._closed(iter(layers))

    def payloads(self, frozen: Frozen, wanted: range) -> Iterator[list[memoryview]]:
        """Encodes the wanted blocks, one at a time."""
        for index in wanted:
            start = index * BLOCK_TOKENS
            yield self.codec.encode([column[:, start : start + BLOCK_TOKENS] for column in frozen.columns])

    def _opened(self, cache: PromptCache) -> list[Any]:
        """Puts the members of each list that is cut into blocks in the place of that list."""
        pairs = zip(cache, self._outline, strict=True)
        return [each for layer, kind in pairs for each in (members([layer]) if isinstance(kind, list) else [layer])]

    def _closed(self, layers: Iterator[Any]) -> PromptCache:
        """Undoes _opened."""
        return [
            caches.CacheList(*islice(layers, len(kind))) if isinstance(kind, list) else next(layers)
            for kind in self._outline
        ]

    def _columns(self, cache: PromptCache) -> list[mx.array]:
        layers = self._opened(cache)
        return [array for i in self._paged for array in _columns(layers[i])]

    def _load_columns(self, store: Store, chain: Chain, kept: int) -> tuple[list[mx.array], int]:
        # With no rows to spare, the model's next step would copy the whole cache into a larger one.
        room = len(chain.tokens) - kept + caches.KVCache.step
        targets = [blank((1, column.heads, room, column.width), column.dtype) for column in self.codec.columns]
        payload = np.empty(self.codec.size(BLOCK_TOKENS), np.uint8)

        def place(block: Block) -> list[memoryview]:
            return [payload[: self.codec.size(block.tokens)].data]

        filled = 0 if self.codec.bits else _load_in_place(store, chain, kept, [raw[0] for _, raw in targets])
        for block in store.load(chain, (kept + filled) // BLOCK_TOKENS, place):
            slices = self.codec.decode(payload[: self.codec.size(block.tokens)], block.tokens)
            for (_, raw), piece in zip(targets, slices, strict=True):
                raw[0, :, filled : filled + block.used] = piece[:, : block.used]
            filled += block.used
        return [array for array, _ in targets], kept + filled


def _load_in_place(store: Store, chain: Chain, kept: int, columns: Sequence[Bytes]) -> int:
    """Reads the whole blocks after `kept` tokens straight into the columns, and returns how many tokens they held.

    After a failure that is none. The store has by then dropped a damaged block, so the sound ones can be read again.
    """
    count = (len(chain.tokens) - kept) // BLOCK_TOKENS
    if not count:
        return 0
    heads = [(flat(head), BLOCK_TOKENS * head.shape[1]) for column in columns for head in column]
    whole = replace(chain, tokens=chain.tokens[: kept + count * BLOCK_TOKENS])
    try:
        with store.load_in_bulk(whole, kept // BLOCK_TOKENS) as download:
            for i in range(count):
                download.read_into(*[head[i * size : (i + 1) * size] for head, size in heads])
    except StoreError:
        return 0
    return count * BLOCK_TOKENS


def members(cache: PromptCache) -> list[Any]:
    """The layers, with each CacheList's members in its place."""
    return [each for layer in cache for each in (layer.caches if type(layer) is caches.CacheList else [layer])]


def holds(cache: PromptCache, tokens: int) -> bool:
    """Whether every layer that counts its tokens has this many."""
    return all(getattr(layer, "offset", tokens) == tokens for layer in members(cache))


def _outline(layer: Any) -> type | list[type]:
    """A layer's class, or those of its members if it is a list that has rows."""
    if type(layer) is caches.CacheList and any(map(_is_paged, layer.caches)):
        return [type(member) for member in layer.caches]
    return type(layer)


def _is_paged(layer: Any) -> bool:
    return (
        type(layer) in (caches.KVCache, caches.QuantizedKVCache)
        and layer.keys is not None
        and all(array.ndim == 4 and array.size for array in _columns(layer))
    )


def _columns(layer: Any) -> list[mx.array]:
    if type(layer) is not caches.KVCache:
        return [*layer.keys, *layer.values]
    # In mlx-lm 0.31, DeepSeek's indexer keeps keys beside values of no width.
    return [layer.keys, layer.values] if layer.values.size else [layer.keys]


def _paged_like(sample: Any, arrays: Iterator[mx.array], length: int) -> Any:
    layer = copy(sample)
    if type(sample) is caches.KVCache:
        layer.keys = next(arrays)
        layer.values = next(arrays) if sample.values.size else mx.zeros((*layer.keys.shape[:3], 0), sample.values.dtype)
    else:
        layer.keys, layer.values = (tuple(next(arrays) for _ in sample.keys) for _ in range(2))
    layer.offset = length
    return layer
