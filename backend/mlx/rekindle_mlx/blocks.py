"""The bytes of a block: every column's slice of 64 tokens, as it is or quantized.

A column is one array of shape (1, heads, tokens, width): a layer's keys or values,
or a part of them if the live cache is quantized.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import mlx.core as mx
import numpy as np

from .arrays import Bytes, as_bytes, flat

BLOCK_TOKENS = 64
_GROUP = 64  # values that share a scale and a bias
# The saver's thread must stay off the GPU, so each of its operations names this stream.
# `with mx.stream(...)` would change the default device of the whole process, under the generation thread.
_SAVING = mx.new_thread_local_stream(mx.cpu)


@dataclass(frozen=True)
class Column:
    """A column's shape, but for its length."""

    heads: int
    width: int
    dtype: mx.Dtype
    is_key: bool


class Lossless:
    """Stores the engine's own bytes."""

    bits = 0

    def __init__(self, columns: Sequence[Column]) -> None:
        self.columns = columns

    def size(self, tokens: int) -> int:
        """The bytes that a block of this length takes."""
        return tokens * sum(column.heads * column.width * column.dtype.size for column in self.columns)

    def encode(self, slices: Sequence[Bytes]) -> list[memoryview]:
        """Turns each column's (heads, tokens, bytes) into a payload."""
        return [flat(np.concatenate(slices, axis=None))]

    def decode(self, payload: Bytes, tokens: int) -> list[Bytes]:
        """Undoes encode."""
        slices, start = [], 0
        for column in self.columns:
            end = start + column.heads * tokens * column.width * column.dtype.size
            slices.append(payload[start:end].reshape(column.heads, tokens, -1))
            start = end
        return slices


class Quantized:
    """Stores 4 or 8 bits a value by MLX's affine quantizer, with a float16 scale and bias a group.

    A few channels of the keys hold outliers in every token. So in a whole block, a
    group is one channel of the keys over 64 tokens, and not one token's channels.
    """

    def __init__(self, columns: Sequence[Column], bits: int) -> None:
        self.columns = columns
        self.bits = bits

    def size(self, tokens: int) -> int:
        """The bytes that a block of this length takes."""
        return self._groups(tokens) * (_GROUP * self.bits // 8 + 4)

    def encode(self, slices: Sequence[Bytes]) -> list[memoryview]:
        """Turns each column's (heads, tokens, bytes) into a payload."""
        tokens = slices[0].shape[1]
        parts = []
        for column, raw in zip(self.columns, slices, strict=True):
            values = mx.array(raw).view(column.dtype, stream=_SAVING).astype(mx.float16, stream=_SAVING)
            if _by_channel(column, tokens):
                values = values.swapaxes(1, 2, stream=_SAVING)
            parts.append(values.flatten(stream=_SAVING))
        joined = mx.concatenate(parts, stream=_SAVING)
        groups = mx.pad(joined, (0, -joined.size % _GROUP), stream=_SAVING).reshape(-1, _GROUP, stream=_SAVING)
        packed, scales, biases = as_bytes(mx.quantize(groups, _GROUP, self.bits, stream=_SAVING), _SAVING)
        if not all(np.isfinite(part.view(np.float16)).all() for part in (scales, biases)):
            raise OverflowError("this KV does not fit float16 scales; store it lossless")
        return [flat(part) for part in (packed, scales, biases)]

    def decode(self, payload: Bytes, tokens: int) -> list[Bytes]:
        """Undoes encode, as nearly as it can."""
        groups = self._groups(tokens)
        packed, scales, biases = (
            mx.array(part.reshape(groups, -1)) for part in np.split(payload, [payload.size - 4 * groups, -2 * groups])
        )
        scales, biases = (part.view(mx.float16).astype(mx.float32) for part in (scales, biases))
        joined = mx.dequantize(packed.view(mx.uint32), scales, biases, _GROUP, self.bits).flatten()
        slices, start = [], 0
        for column in self.columns:
            end = start + column.heads * tokens * column.width
            values = joined[start:end].astype(column.dtype)
            if _by_channel(column, tokens):
                slices.append(values.reshape(column.heads, -1, tokens).swapaxes(1, 2))
            else:
                slices.append(values.reshape(column.heads, tokens, -1))
            start = end
        return as_bytes(slices)

    def _groups(self, tokens: int) -> int:
        return -(-tokens * sum(column.heads * column.width for column in self.columns) // _GROUP)


Codec = Lossless | Quantized


def _by_channel(column: Column, tokens: int) -> bool:
    return column.is_key and tokens == BLOCK_TOKENS
