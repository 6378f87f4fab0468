"""Prints the milliseconds that mlx-lm's own prompt-cache file takes to load, for MODEL and TOKENS.

Its values are random, which spares a prefill and does not change the time.
"""

import statistics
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

times = []
with tempfile.NamedTemporaryFile(suffix=".safetensors") as file:
    save_prompt_cache(file.name, cache)
    for _ in range(3):
        mx.clear_cache()
        started = time.perf_counter()
        mx.eval([layer.state for layer in load_prompt_cache(file.name)])
        times.append(time.perf_counter() - started)
print(1000 * statistics.median(times))
