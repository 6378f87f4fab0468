"""Prints the milliseconds that mlx-lm's own prompt-cache file takes to load, for MODEL and TOKENS.

It prints JSON: five times from a cold page cache, and five from a warm one.
Its values are random, which spares a prefill and does not change the time.
"""

import json
import os
import sys
import tempfile
import time

import mlx.core as mx
from mlx_lm import load
from mlx_lm.models.cache import load_prompt_cache, make_prompt_cache, save_prompt_cache

model, _ = load(sys.argv[1])
cache, tokens = make_prompt_cache(model), int(sys.argv[2])
model(mx.array([[0]]), cache=cache)
for layer in cache:
    keys, values = (mx.random.normal((*a.shape[:2], tokens, a.shape[3]), a.dtype) for a in layer.keys_and_values())
    layer.state = keys, values, tokens

times = {"cold": [], "warm": []}
with tempfile.NamedTemporaryFile(suffix=".safetensors") as file:
    save_prompt_cache(file.name, cache)
    os.fsync(file.fileno())
    for _ in range(5):
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        for millis in times.values():
            mx.clear_cache()
            started = time.perf_counter()
            mx.eval([layer.state for layer in load_prompt_cache(file.name)])
            millis.append(1000 * (time.perf_counter() - started))
print(json.dumps(times))
