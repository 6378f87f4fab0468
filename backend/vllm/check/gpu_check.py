"""Moves an 8B model's KV between a device and a real store, with the code of vLLM's connector but without vLLM.

Meanwhile a stand-in for the model computes on its own stream, and overwrites every block that it may. A transfer that
starts too early, or is reported too early, therefore yields wrong bytes.
"""

import argparse
import itertools
import logging
import shutil
import sys
import time
from collections.abc import Callable, Mapping
from contextlib import ExitStack, closing
from functools import partial

try:
    import numpy  # noqa: F401 - PyTorch gives a tensor's bytes only through it
    import torch
except ImportError as error:
    sys.exit(f"gpu-check: {error}; name a Python that has PyTorch and NumPy: make gpu-check PYTHON=EXE")

from rekindle_store import Announcement, Store
from rekindle_vllm.pages import Column, StagedPages, by_block
from rekindle_vllm.transfer import Snapshot, Transfer
from rekindle_vllm.worker import Mover

from proxy import MODEL, Json, Proxy

# vLLM's KVCacheLayout: the order in memory of layers, blocks, heads, tokens and channels.
LAYOUTS = ("LBHNC", "LBNHC", "LHBNC", "BLHNC", "BLNHC", "BHLNC")
# Llama 3.1 8B in bfloat16, with keys and values side by side: 128 KiB a token.
LAYERS, HEADS, BLOCK_TOKENS, CHANNELS = 32, 8, 16, 2 * 128
BLOCK_BYTES = LAYERS * HEADS * BLOCK_TOKENS * CHANNELS * 2
REQUESTS = 2  # so that one's blocks are reused while the other's are still on their way
_SNAPSHOT_BLOCKS = 2
_UNTOUCHED = 0x5A
_PATIENCE = 120  # seconds


class CheckError(Exception):
    """The transfer path does not work on this device."""


class Model:
    """Owns the pool, and keeps the device's current stream busy."""

    def __init__(self, layout: str, blocks: int, device: torch.device) -> None:
        sizes = {"L": LAYERS, "B": blocks, "H": HEADS, "N": BLOCK_TOKENS, "C": 2 * CHANNELS}
        memory = torch.full([sizes[axis] for axis in layout], _UNTOUCHED, dtype=torch.uint8, device=device)
        self.blocks = memory.permute([layout.index(axis) for axis in "BLHNC"])
        tensors = self.blocks.view(torch.bfloat16).unbind(1)
        self.layers = [by_block(tensor, blocks, BLOCK_BYTES // LAYERS) for tensor in tensors]
        self.device = device
        self._matrix = torch.ones((4096 if device.type == "cuda" else 64,) * 2, device=device)

    def compute(self, products: int = 1) -> None:
        """Queues some work. On a GPU it returns long before that is done."""
        for _ in range(products):
            torch.mm(self._matrix, self._matrix)

    def overwrite(self, block_ids: list[int]) -> None:
        """Queues the writes of a request that has been given these blocks."""
        for block_id in block_ids:
            self.blocks[block_id].fill_(block_id % 64)

    def wait(self) -> None:
        """Waits for the model's stream alone, as sampling does."""
        if self.device.type == "cuda":
            torch.cuda.current_stream(self.device).synchronize()


class Trial:
    """One layout's saves and loads."""

    def __init__(self, layout: str, kv: torch.Tensor, store: Store, ticket_id: str) -> None:
        count = len(kv)
        self._kv = kv.chunk(REQUESTS)
        self._store, self._ticket_id, self._layout = store, ticket_id, layout
        self._model = Model(layout, 2 * count + 4 * _SNAPSHOT_BLOCKS, kv.device)
        ids = torch.randperm(len(self._model.blocks)).tolist()
        self._sources, self._targets = _split(ids[:count]), _split(ids[count : 2 * count])
        self._windows = _split(ids[2 * count : 2 * count + 2 * _SNAPSHOT_BLOCKS])
        self._untouched = ids[2 * count + 2 * _SNAPSHOT_BLOCKS :]
        self._mover = self._new_mover()

    def close(self) -> None:
        """Stops the transfers' threads."""
        self._mover.close()

    def save(self) -> float:
        """Saves KV that the model has yet to compute. Returns the seconds until it has all its blocks back."""
        model, began = self._model, time.perf_counter()
        model.compute(20)
        for kv, block_ids in zip(self._kv, self._sources, strict=True):
            for block, block_id in zip(kv, block_ids, strict=True):
                model.blocks[block_id].copy_(block)
        saves = {i: self._transfer(i, ids, ids[-_SNAPSHOT_BLOCKS:]) for i, ids in enumerate(self._sources)}
        self._mover.start({}, saves, model.device)

        def ended() -> int:
            self._mover.ended_loads(idle=True)
            numbers = self._mover.ended_saves()
            for number in numbers:
                model.overwrite(self._sources[number][::-1])  # the last were copied last
            return len(numbers)

        self._step_until_ended(ended, self._targets[0])
        return time.perf_counter() - began

    def await_commits(self) -> None:
        """Waits for the store, which has yet to commit a save when its blocks are given back."""
        self._mover.close()
        self._mover = self._new_mover()

    def load_beside_the_model(self) -> None:
        """Loads into blocks that an earlier step has yet to write, and reads each load as soon as it is reported."""
        model = self._model
        model.compute(20)
        model.overwrite(sum(self._targets + self._windows, []))
        loads = {str(i): self._transfer(i, self._targets[i], self._windows[i]) for i in range(REQUESTS)}
        self._mover.start(loads, {}, model.device)

        def ended() -> int:
            names = self._ended_loads()
            for i in map(int, names):
                self._compare("rows", self._targets[i], self._kv[i])
                self._compare("snapshot", self._windows[i], self._kv[i][-_SNAPSHOT_BLOCKS:])
            return len(names)

        self._step_until_ended(ended, self._sources[0])
        if any(bool((model.blocks[block_id] != _UNTOUCHED).any()) for block_id in self._untouched):
            raise CheckError(f"{self._layout}: a load wrote to a block that was not its own")

    def time_restore(self) -> float:
        """Returns the seconds that loading all rows takes on an idle device."""
        self._model.wait()
        began = time.perf_counter()
        loads = {str(i): self._transfer(i, self._sources[i], []) for i in range(REQUESTS)}
        self._mover.start(loads, {}, self._model.device)
        self._step_until_ended(lambda: len(self._ended_loads()), [])
        seconds = time.perf_counter() - began
        for kv, block_ids in zip(self._kv, self._sources, strict=True):
            self._compare("rows", block_ids, kv)
        return seconds

    def time_store(self) -> float:
        """Returns the seconds that the store takes to give the same bytes to the host."""
        buffer, began = memoryview(bytearray(BLOCK_BYTES)), time.perf_counter()
        for i, block_ids in enumerate(self._sources):
            with self._store.load_in_bulk(self._transfer(i, block_ids, []).chain(self._layout), 0) as download:
                for _ in block_ids:
                    download.read_into(buffer)
        return time.perf_counter() - began

    def _new_mover(self) -> Mover:
        # On a GPU the connector stages every layout. On a CPU it would read some in place, which is another path.
        return Mover(self._store, self._layout, partial(StagedPages, [self._model.layers]))

    def _transfer(self, request: int, rows: list[int], window: list[int]) -> Transfer:
        tokens = [request] * (len(rows) * BLOCK_TOKENS)
        snapshots = [Snapshot(len(tokens), [Column(0, window)], lasting=True)] if window else []
        return Transfer(self._ticket_id, BLOCK_TOKENS, tokens, [Column(0, rows)], snapshots)

    def _ended_loads(self) -> Mapping[str, bool]:
        loads = self._mover.ended_loads(idle=True)
        if not all(loads.values()):
            raise CheckError(f"{self._layout}: a load failed; check that TMPDIR has room for the KV")
        return loads

    def _step_until_ended(self, ended: Callable[[], int], free: list[int]) -> None:
        left, deadline, turns = REQUESTS, time.monotonic() + _PATIENCE, itertools.cycle(free)
        while left := left - ended():
            if time.monotonic() > deadline:
                raise CheckError(f"{self._layout}: a transfer has not ended after {_PATIENCE} s")
            if free:
                self._model.compute()
                self._model.overwrite([next(turns)])
                self._model.wait()

    def _compare(self, what: str, block_ids: list[int], kv: torch.Tensor) -> None:
        for i in reversed(range(len(block_ids))):  # the last were copied last
            if not torch.equal(self._model.blocks[block_ids[i]], kv[i]):
                raise CheckError(f"{self._layout}: block {i} of a request's {what} came back with other bytes")


def _split(ids: list[int]) -> list[list[int]]:
    size = len(ids) // REQUESTS
    return [ids[start : start + size] for start in range(0, len(ids), size)]


def time_plain_copy(kv: torch.Tensor) -> float:
    """Returns the seconds that one copy of the KV from pinned memory takes."""
    host, target = torch.zeros(kv.shape, dtype=kv.dtype, pin_memory=kv.is_cuda), torch.empty_like(kv)
    times = []
    for _ in range(3):
        began = time.perf_counter()
        target.copy_(host)  # it blocks
        times.append(time.perf_counter() - began)
    return min(times)


def check_layout(binary: str, layout: str, kv: torch.Tensor) -> tuple[float, float, float]:
    """Returns the seconds of a save, of a restore, and of the store alone."""
    with ExitStack() as stack:
        outcome: list[tuple[float, float, float] | Exception] = []

        def complete(body: Json) -> Json:
            """The store serves only a request that is under way, so the whole trial is the answer to one."""
            try:
                ticket_id = body["kv_transfer_params"]["rekindle"]["id"]
                with torch.inference_mode(), closing(Trial(layout, kv, store, ticket_id)) as trial:
                    save = trial.save()
                    trial.await_commits()
                    trial.load_beside_the_model()
                    outcome.append((save, trial.time_restore(), trial.time_store()))
            except Exception as error:
                outcome.append(error)
            return {}

        proxy = stack.enter_context(closing(Proxy(binary, complete)))
        store = stack.enter_context(closing(Store("gpu-check", str(proxy.store))))
        store.announce(Announcement("vllm", "gpu-check", MODEL, [layout], backend=proxy.backend))
        proxy.start()
        proxy.ask("/v1/completions", {"model": MODEL, "prompt": layout})
    if isinstance(outcome[0], Exception):
        raise outcome[0]
    return outcome[0]


def read_arguments() -> tuple[str, torch.device, int]:
    """Returns the executable, the device and the number of blocks."""
    parser, step = argparse.ArgumentParser(prog="gpu-check", description=__doc__), REQUESTS * BLOCK_TOKENS
    parser.add_argument("rekindle", help="the executable")
    parser.add_argument("--device", default="cuda", help="cuda, cuda:N or cpu")
    parser.add_argument("--tokens", type=int, default=8192, help="how much KV to move, at 128 KiB a token")
    options = parser.parse_args()
    devices = ["cpu", *(f"cuda:{i}" for i in range(torch.cuda.device_count()))]
    device = "cuda:0" if options.device == "cuda" else options.device
    if device not in devices:
        parser.error(f"PyTorch {torch.__version__} has no device {options.device}; give DEVICE={' or '.join(devices)}")
    if options.tokens < step * _SNAPSHOT_BLOCKS or options.tokens % step:
        parser.error(f"TOKENS must be a multiple of {step}, and at least {step * _SNAPSHOT_BLOCKS}")
    if not shutil.which(options.rekindle):
        parser.error(f"{options.rekindle} is not an executable; run `make build`, or give REKINDLE=EXE")
    return options.rekindle, torch.device(device), options.tokens // BLOCK_TOKENS


def main() -> None:
    """Checks each layout, and prints its speeds."""
    binary, device, blocks = read_arguments()
    # Each store is announced to before it is there.
    logging.getLogger("rekindle").addFilter(lambda record: "without the store" not in record.getMessage())
    kv = torch.randint(256, (blocks, LAYERS, HEADS, BLOCK_TOKENS, 2 * CHANNELS), dtype=torch.uint8, device=device)
    name = torch.cuda.get_device_name(device) if kv.is_cuda else "CPU tensors, with no CUDA call"
    print(f"{name}; PyTorch {torch.__version__}; {kv.nbytes >> 20} MiB of KV; speeds in GB/s\n")
    print("| Layout | Save | Restore | Plain pinned copy | Restore ÷ copy | The store alone | Restore ÷ store |")
    print("|---|--:|--:|--:|--:|--:|--:|")
    copy = kv.nbytes / time_plain_copy(kv) / 1e9
    for layout in LAYOUTS:
        save, restore, store = (kv.nbytes / seconds / 1e9 for seconds in check_layout(binary, layout, kv))
        figures = (save, restore, copy, restore / copy, store, restore / store)
        print(f"| {layout} | {' | '.join(f'{figure:.2f}' for figure in figures)} |", flush=True)
    print(f"\nEvery byte came back in all {len(LAYOUTS)} layouts.")


if __name__ == "__main__":
    try:
        main()
    except torch.cuda.OutOfMemoryError:
        sys.exit("gpu-check: the GPU needs room for 3.1 times the KV; free it, or give fewer TOKENS")
    except CheckError as failure:
        sys.exit(f"gpu-check: {failure}")
