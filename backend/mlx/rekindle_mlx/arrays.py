"""MLX arrays as bytes, without a copy."""

from collections.abc import Sequence
from typing import Any

import mlx.core as mx
import numpy as np
from numpy.typing import NDArray

Bytes = NDArray[np.uint8]


def as_bytes(arrays: Sequence[mx.array], stream: Any = None) -> list[Bytes]:
    """Computes the arrays and views them, the last axis as bytes. Any thread may read the views."""
    views = [
        mx.contiguous(mx.atleast_1d(array, stream=stream), stream=stream).view(mx.uint8, stream=stream)
        for array in arrays
    ]
    mx.eval(views)
    return [np.asarray(view) for view in views]


def blank(shape: Sequence[int], dtype: mx.Dtype) -> tuple[mx.array, Bytes]:
    """Returns a new array, and the bytes to fill before it is first used."""
    *leading, last = shape or [1]
    raw = mx.zeros((*leading, last * dtype.size), mx.uint8)
    mx.eval(raw)
    return raw.view(dtype).reshape(tuple(shape)), np.asarray(raw)


def flat(array: Bytes) -> memoryview:
    """Views contiguous bytes as the socket wants them."""
    return array.reshape(-1).data
