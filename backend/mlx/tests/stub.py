"""Stand-ins for models, with mlx-lm's real caches. Their KV is made from the tokens and their positions."""

import mlx.core as mx
from mlx_lm.models.cache import ArraysCache, CacheList, ChunkedKVCache, KVCache, RotatingKVCache

CACHES = {
    "dense": lambda: [KVCache(), KVCache()],
    "sliding": lambda: [RotatingKVCache(32), KVCache()],
    "hybrid": lambda: [ArraysCache(2), KVCache()],
    "recurrent": lambda: [ArraysCache(2)],
    "chunked": lambda: [ChunkedKVCache(256), KVCache()],
    "two tables": lambda: [CacheList(KVCache(), KVCache()) for _ in range(2)],  # as in DeepSeek V3.2
    "hybrid in a list": lambda: [CacheList(ArraysCache(2), KVCache()) for _ in range(2)],  # as in Falcon H1
}


class Network:
    """Writes small whole numbers, which every type holds exactly and every machine quantizes alike."""

    def __init__(self, kind, dtype=mx.bfloat16):
        self.make_cache, self._dtype = CACHES[kind], dtype

    def __call__(self, tokens, cache):
        parts = [part for layer in cache for part in getattr(layer, "caches", [layer])]
        for i, part in enumerate(parts):
            if isinstance(part, ArraysCache):
                total = tokens.sum() + (0 if part[1] is None else part[1])
                part[0], part[1] = self._values(tokens[:, -1:], i, 8), total.reshape(1, 1)
            else:
                mixed = tokens + mx.arange(part.offset, part.offset + tokens.shape[1]) // 7
                part.update_and_fetch(self._values(mixed, i, 128), self._values(mixed, i + 1, 64))
        return mx.zeros((1, tokens.shape[1], 4))

    def _values(self, tokens, layer, width):
        heads = mx.arange(2).reshape(1, 2, 1, 1)
        return ((tokens[:, None, :, None] * 3 + mx.arange(width) + heads * 5 + layer) % 16).astype(self._dtype)

    def computed(self, tokens):
        cache = self.make_cache()
        self(mx.array([tokens]), cache)
        return cache
