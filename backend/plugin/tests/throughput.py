"""Prints the rates at which the client saves and loads, and a plain file is read. BenchmarkSocket runs it."""

import os
import random
import statistics
import tempfile
import time

from rekindle_store import Chain, Store

BLOCKS, BLOCK_BYTES = 128, 2 << 20
store, block = Store("benchmark"), memoryview(bytearray(os.urandom(BLOCK_BYTES)))
chain = Chain(os.environ["TICKET"], "benchmark", 16, random.choices(range(1000), k=16 * BLOCKS))


def report(name, move, times):
    rates = []
    for _ in range(times):
        started = time.perf_counter()
        assert move() == BLOCKS
        rates.append(BLOCKS * BLOCK_BYTES / (time.perf_counter() - started) / 1e9)
    print(f"{name}-GB/s {statistics.median(rates)}")


def save():
    sent = []
    store.save(chain, lambda wanted: ([block] for i in wanted if not sent.append(i)))
    return len(sent)


report("save", save, 1)
report("load", lambda: sum(1 for _ in store.load(chain, 0, lambda _: [block])), 5)
with tempfile.TemporaryFile(buffering=0) as file:
    for _ in range(BLOCKS):
        file.write(block)
    report("file", lambda: sum(os.preadv(file.fileno(), [block], i * BLOCK_BYTES) > 0 for i in range(BLOCKS)), 5)
