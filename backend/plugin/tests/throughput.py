"""Prints, as JSON, the GB/s of saves and loads and of a plain file, for ROUNDS. BenchmarkTableSocket runs it."""

import json
import os
import random
import sys
import tempfile
import time
from collections import defaultdict

from rekindle_store import Chain, Store

BLOCKS, BLOCK_BYTES = 128, 2 << 20
store, block = Store("benchmark"), memoryview(bytearray(os.urandom(BLOCK_BYTES)))
rates = defaultdict(list)


def measure(move, target):
    bytearray(b"x") * (3 * BLOCKS * BLOCK_BYTES)  # touches free memory; table.TouchMemory says why
    started = time.perf_counter()
    assert move(target) == BLOCKS
    rates[move.__name__].append(BLOCKS * BLOCK_BYTES / (time.perf_counter() - started) / 1e9)


def save(chain):
    sent = []
    store.save(chain, lambda wanted: ([block] for i in wanted if not sent.append(i)))
    return len(sent)


def load(chain):
    with store.load_in_bulk(chain, 0) as download:
        download.read_into(*[block] * BLOCKS)
    return BLOCKS  # it fails unless they have all come


def write(file):
    written = sum(file.write(block) for _ in range(BLOCKS))
    os.fsync(file.fileno())
    return written // BLOCK_BYTES


def read(file):
    return sum(os.preadv(file.fileno(), [block], i * BLOCK_BYTES) for i in range(BLOCKS)) // BLOCK_BYTES


for turn in range(int(sys.argv[1])):
    prompt = Chain(os.environ["TICKET"], "benchmark", 16, random.choices(range(1000), k=16 * BLOCKS))
    with tempfile.TemporaryFile(buffering=0) as plain:
        for pair in [(write, plain), (save, prompt)], [(read, plain), (load, prompt)]:
            for move, target in reversed(pair) if turn % 2 else pair:
                measure(move, target)
print(json.dumps(rates))
