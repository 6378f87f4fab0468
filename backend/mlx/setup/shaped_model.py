"""A model with a real one's caches and nothing else: no weights and no attention. It is for measuring memory.

tiny_mlx_models.py copies this file into a model's folder, from which mlx-lm loads it.
"""

from dataclasses import dataclass
from typing import Any

import mlx.core as mx
import mlx.nn as nn
from mlx_lm.models.base import BaseModelArgs
from mlx_lm.models.cache import ArraysCache, KVCache, RotatingKVCache


@dataclass
class ModelArgs(BaseModelArgs):
    model_type: str
    vocab_size: int
    caches: list[str]
    num_key_value_heads: int
    head_dim: int
    sliding_window: int = 0
    recurrent_shape: tuple[int, ...] = ()


class Model(nn.Module):
    def __init__(self, args: ModelArgs) -> None:
        super().__init__()
        self.args, self.layers = args, args.caches
        self.logits = mx.zeros(args.vocab_size)

    def make_cache(self) -> list[Any]:
        kinds = {"full": KVCache, "recurrent": lambda: ArraysCache(1)}
        kinds["sliding"] = lambda: RotatingKVCache(self.args.sliding_window)
        return [kinds[kind]() for kind in self.layers]

    def __call__(self, tokens: mx.array, cache: list[Any] | None = None) -> mx.array:
        batch, length = tokens.shape
        shape = batch, self.args.num_key_value_heads, length, self.args.head_dim
        rows = mx.contiguous(mx.broadcast_to(tokens[:, None, :, None].astype(mx.bfloat16), shape))
        # The logits read every layer, so that lazy evaluation updates each in its turn, as in a real model.
        read = mx.zeros(batch)
        for layer in cache or self.make_cache():
            if isinstance(layer, ArraysCache):
                layer[0] = mx.ones((batch, *self.args.recurrent_shape)) * read.reshape(-1, 1, 1, 1)
                updated = [layer[0]]
            else:
                updated = layer.update_and_fetch(*mx.depends([rows, rows], read))
            read = mx.depends(read, list(updated))
        return mx.broadcast_to(self.logits + read[:, None, None], (batch, length, self.logits.size))
