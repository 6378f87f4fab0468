"""The bytes of a snapshot: the state of the layers that cannot be cut by token.

It is a length, the JSON of the state with each array replaced by its type and
shape, and then the arrays' bytes in order.
"""

import json
import struct
from collections.abc import Sequence
from copy import copy
from typing import Any

import mlx.core as mx
from mlx.utils import tree_flatten
from mlx_lm.models.cache import KVCache, RotatingKVCache
from rekindle_store import Download

from .arrays import as_bytes, blank, flat

_LENGTH = struct.Struct("<I")
_HAS_META_STATE = hasattr(KVCache, "meta_state")  # before 0.32, mlx-lm kept a layer's numbers apart from its arrays


def encode(layers: Sequence[Any]) -> list[memoryview]:
    """Views the layers' state, without copying its arrays."""
    arrays: list[mx.array] = []

    def describe(array: object) -> dict[str, object]:
        if not isinstance(array, mx.array):
            raise TypeError(f"a cache's state holds a {type(array).__name__}")
        if array.size:
            arrays.append(array)
        return {"dtype": str(array.dtype).removeprefix("mlx.core."), "shape": array.shape}

    outline = json.dumps([_state(window_only(layer)) for layer in layers], default=describe).encode()
    return [memoryview(_LENGTH.pack(len(outline)) + outline), *map(flat, as_bytes(arrays))]


def decode(download: Download, kinds: Sequence[Any]) -> list[Any]:
    """Rebuilds one layer of each of these classes."""

    def read(size: int) -> bytearray:
        buffer = bytearray(size)
        download.read_into(memoryview(buffer))
        return buffer

    def read_array(fields: dict[str, Any]) -> mx.array:
        dtype = getattr(mx, "bool_" if fields["dtype"] == "bool" else fields["dtype"])
        if 0 in fields["shape"]:
            return mx.zeros(fields["shape"], dtype)
        array, raw = blank(fields["shape"], dtype)
        download.read_into(flat(raw))
        return array

    states = json.loads(read(*_LENGTH.unpack(read(_LENGTH.size))), object_hook=read_array)
    return [
        kind.from_state(*state) if _HAS_META_STATE else kind.from_state(state)
        for kind, state in zip(kinds, states, strict=True)
    ]


def size(sample: Any, tokens: int) -> int:
    """About how many bytes a layer like this one, which holds a few tokens, takes after so many."""
    if hasattr(sample, "caches"):
        return sum(size(member, tokens) for member in sample.caches)
    if getattr(sample, "keys", None) is None:
        return int(sample.nbytes)
    rows = min(tokens, getattr(sample, "max_size", getattr(sample, "chunk_size", tokens)))
    return rows * sum(array.nbytes // array.shape[-2] for _, array in tree_flatten([sample.keys, sample.values]))


def _state(layer: Any) -> Any:
    return (layer.state, layer.meta_state) if _HAS_META_STATE else layer.state


def window_only(layer: Any) -> Any:
    """Drops the rows that have left a sliding window. After a prefill step the layer still has all of that step's."""
    if type(layer) is not RotatingKVCache or layer.keys is None:
        return layer
    extra = layer.keys.shape[2] - layer.max_size
    if extra <= 0 or layer._idx != layer.keys.shape[2]:
        return layer
    layer = copy(layer)
    layer.keys, layer.values = layer._trim(extra, layer.keys), layer._trim(extra, layer.values)
    layer._idx = layer.max_size
    return layer
