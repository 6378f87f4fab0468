"""Random traffic through vLLM's own scheduler and the connector, in a pool that is too small for it.

A fake worker writes for each token a label of the prefix that it ends, in place of KV. Every step checks the
labels that it would attend to, and every save those that it copies. Transfers and calls end late, and some loads
fail.
"""

import copy
import os
import random
import unittest
from collections import Counter, deque
from concurrent.futures import Future
from functools import cache
from itertools import accumulate
from unittest import mock

from rekindle_store import Place
from rekindle_vllm.__main__ import CONNECTOR
from rekindle_vllm.pages import NOWHERE
from rekindle_vllm.plan import Progress, Rank
from releases import cache_group, has_triton, step_output
from vllm import SamplingParams
from vllm.config import KVTransferConfig
from vllm.engine.arg_utils import EngineArgs
from vllm.utils.hashing import sha256
from vllm.v1 import kv_cache_interface as kv
from vllm.v1.core.kv_cache_utils import get_request_block_hasher, init_none_hash
from vllm.v1.core.sched.async_scheduler import AsyncScheduler
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.outputs import KVConnectorOutput
from vllm.v1.request import Request, RequestStatus

BLOCK, WINDOW, CHUNK, REQUESTS = 16, 40, 64, 60
SEEDS = int(os.environ.get("SEEDS", "2"))
POLICIES = {"window": {"sliding_window": WINDOW}, "chunked": {"attention_chunk_size": CHUNK}}
init_none_hash(sha256)


@cache
def engine_config():
    model, connector = os.path.join(os.environ["MODELS"], "dense-a"), KVTransferConfig(**CONNECTOR)
    limits = {"max_model_len": 512, "max_num_batched_tokens": 96, "max_num_seqs": 8}
    with has_triton():
        return EngineArgs(model, kv_transfer_config=connector, **limits).create_engine_config()


def labels(tokens):
    return list(accumulate(tokens, lambda label, token: hash((label, token)), initial=0))[1:]


def first_attended(kind, position):
    return {"full": 0, "window": max(0, position - WINDOW + 1), "chunked": position - position % CHUNK}[kind]


class FakeStore:
    """Keeps records by the label of their last token."""

    def __init__(self, rng):
        self.rng, self.blocks, self.snapshots, self.open = rng, {}, {}, Counter()

    def match(self, chain, *, begin, blocks, snapshot, **_):
        self.open[chain.id] += begin
        best = 0
        for i, label in enumerate(labels(chain.tokens)[BLOCK - 1 :: BLOCK]):
            if blocks and label not in self.blocks:
                break
            if not snapshot or label in self.snapshots:
                best = (i + 1) * BLOCK
        return best

    def places(self, prompt, *, have, **_):
        return [Place(at) for at in range(have + BLOCK, len(prompt.tokens), BLOCK) if self.rng.random() < 0.3]

    def done(self, ticket_id, **_):
        self.open[ticket_id] -= 1

    def report(self, *_, **__):
        pass

    first_token = report

    def announce(self, announcement):
        assert not announcement.declined, announcement.declined


class LateCalls:
    """Makes the calls to the store in order, some of them steps later. A thread would not repeat itself for a seed."""

    def __init__(self, rng):
        self.rng, self.queued = rng, deque()

    def submit(self, *call):
        self.queued.append((future := Future(), *call))
        self.go_on()
        return future

    def go_on(self):
        while self.queued and self.rng.random() < 0.6:
            future, function, argument = self.queued.popleft()
            future.set_result(function(argument))


class Engine:
    """vLLM's scheduler, around a worker that has labels for KV."""

    def __init__(self, kinds, seed, overlapped):
        self.kinds, self.rng, self.seen = kinds, random.Random(seed), Counter()
        self.store = FakeStore(self.rng)
        self.pool = 60 if "full" in kinds else 24
        self.memory = [[None] * BLOCK for _ in range(self.pool)]
        self.labels, self.tokens, self.transfers = {}, {}, []
        config = copy.deepcopy(engine_config())
        config.scheduler_config.async_scheduling = overlapped  # the CPU build turns it off
        settings = config.cache_config
        settings.block_size, settings.num_gpu_blocks = BLOCK, self.pool
        if hasattr(settings, "mamba_cache_mode"):
            settings.mamba_cache_mode = "align"
        groups = [cache_group(kind, BLOCK, **POLICIES.get(kind, {})) for kind in kinds]
        kv_config = kv.KVCacheConfig(self.pool, [], groups)
        kv_config.prefix_cache_retention_interval = settings.prefix_cache_retention_interval
        grammars = mock.Mock(should_advance=lambda *_, **__: False)
        with mock.patch("rekindle_vllm.connector.Store", return_value=self.store):
            self.scheduler = (AsyncScheduler if overlapped else Scheduler)(config, kv_config, grammars, BLOCK)
        self.calls = self.scheduler.connector._calls._thread = LateCalls(self.rng)
        self.model_executor = self.collective_rpc = mock.Mock()  # so that it passes for the engine core
        self.scheduler.connector.set_xfer_handshake_metadata_pp_aware({(0, 0): Rank("weights")})
        self.in_flight, self.depth = deque(), 1 + overlapped

    def add(self, name):
        """Sends a prompt that leaves an earlier conversation somewhere, or goes on with it."""
        rng = self.rng
        earlier = rng.choice([[], *self.tokens.values()])
        prompt = earlier[: rng.choice([200, 200, rng.randrange(200)])]
        prompt = prompt + [rng.randrange(100) for _ in range(rng.randrange(1, 100))]
        self.tokens[name] = prompt + [rng.randrange(100) for _ in range(80)]
        self.labels[name] = labels(self.tokens[name])
        ticket = {"kv_transfer_params": {"rekindle": {"id": name}}}
        params = SamplingParams(max_tokens=rng.randrange(1, 70), extra_args=ticket)
        hasher = get_request_block_hasher(BLOCK, sha256)
        self.scheduler.add_request(Request(name, prompt, params, None, block_hasher=hasher))

    def step(self):
        self.calls.go_on()
        step = self.scheduler.schedule()
        self.seen["preempted"] += len(step.preempted_req_ids)
        names = list(step.num_scheduled_tokens)
        output = step_output(names, self.compute(step))
        output.kv_connector_output = self.transfer(step.kv_connector_metadata)
        self.in_flight.append((step, output))
        if self.scheduler.requests and self.rng.random() < 0.02:
            request = self.rng.choice(list(self.scheduler.requests.values()))
            self.seen["aborted"] += 1
            self.scheduler.finish_requests(request.request_id, RequestStatus.FINISHED_ABORTED)
        while len(self.in_flight) >= self.depth or self.in_flight and not self.scheduler.has_requests():
            self.scheduler.update_from_output(*self.in_flight.popleft())

    def compute(self, step):
        sampled, reads = [], []
        for name, count in step.num_scheduled_tokens.items():
            request, want = self.scheduler.requests[name], self.labels[name]
            start, end = request.num_computed_tokens - count, request.num_computed_tokens
            for kind, table in zip(self.kinds, self.scheduler.kv_cache_manager.get_block_ids(name), strict=True):
                if kind == "recurrent":
                    assert not start or self.memory[table[(start - 1) // BLOCK]] == [want[start - 1]] * BLOCK
                    self.memory[table[(end - 1) // BLOCK]] = [want[end - 1]] * BLOCK
                    continue
                for i in range(start, end):
                    self.memory[table[i // BLOCK]][i % BLOCK] = want[i]
                reads += [(table[i // BLOCK], i % BLOCK, want[i]) for i in range(first_attended(kind, start), start)]
            sampled.append([] if request.is_prefill_chunk else [self.tokens[name][end]])
        assert all(self.memory[block][slot] == label for block, slot, label in reads)
        return sampled

    def transfer(self, plan):
        self.transfers += [*plan.loads.items(), *plan.saves.items()]
        output = KVConnectorOutput(finished_recving=set(), kv_connector_worker_meta=Progress())
        for entry in [entry for entry in self.transfers if self.rng.random() < 0.2]:
            self.transfers.remove(entry)
            key, transfer = entry
            if isinstance(key, int):
                self.save(transfer)
                output.kv_connector_worker_meta.saved[key] = 1
                continue
            output.finished_recving.add(key)
            if failed := self.rng.random() < 0.2:
                output.failed_recving.add(key)
            self.load(transfer, failed)
            self.seen["failed loads" if failed else "loads"] += 1
        return output

    def save(self, save):
        want = labels(save.tokens)
        for _, block_ids in save.rows:
            for i, block_id in enumerate(block_ids):
                assert self.memory[block_id] == want[i * BLOCK : (i + 1) * BLOCK]
                self.store.blocks[self.memory[block_id][-1]] = list(self.memory[block_id])
        for snapshot in save.snapshots:
            at, pages = snapshot.at, []
            for group, block_ids in snapshot.columns:
                kind, got = self.kinds[group], [list(self.memory[block_id]) for block_id in block_ids]
                state = [want[at - 1]] * BLOCK if kind == "recurrent" else want[at - BLOCK * len(got) : at]
                assert sum(got, []) == state
                pages += got
            self.store.snapshots[want[at - 1]] = pages

    def load(self, load, failed):
        ends, pages = labels(load.tokens)[BLOCK - 1 :: BLOCK], []
        for _, block_ids in load.rows:
            pages += [(block_ids[i], self.store.blocks[ends[i]]) for i in range(load.first, len(ends))]
        for snapshot in load.snapshots:
            block_ids = [block_id for column in snapshot.columns for block_id in column.block_ids]
            pages += zip(block_ids, self.store.snapshots[ends[-1]], strict=True)
        for block_id, page in pages:
            if block_id != NOWHERE:
                self.memory[block_id] = ["damaged"] * BLOCK if failed else list(page)


class Traffic(unittest.TestCase):
    def setUp(self):
        self.enterContext(mock.patch.multiple("rekindle_vllm.calls", _GRACE=0, _PATIENCE=600))

    def run_traffic(self, kinds, seed, overlapped):
        engine = Engine(kinds, seed, overlapped)
        scheduler, names = engine.scheduler, [str(i) for i in range(REQUESTS)]
        self.assertEqual(scheduler.defer_block_free, overlapped)
        for _ in range(20_000):
            if names and len(scheduler.requests) < 8 and engine.rng.random() < 0.3:
                engine.add(names.pop())
            if scheduler.has_requests() or engine.calls.queued:
                engine.step()
            elif not names:
                break
        free = scheduler.kv_cache_manager.block_pool.get_num_free_blocks()
        self.assertEqual((scheduler.has_requests(), free, engine.transfers), (False, engine.pool - 1, []))
        self.assertEqual(set(engine.store.open.values()), {0})
        return engine.seen

    def test_no_step_reads_and_no_save_copies_other_kv_and_every_block_comes_back(self):
        families = [["full"], ["full", "window"], ["full", "chunked"], ["full", "recurrent"], ["window", "recurrent"]]
        for kinds in families:
            seen = Counter()
            for seed in range(SEEDS):
                for overlapped in (False, True):
                    with self.subTest(kinds=kinds, seed=seed, overlapped=overlapped):
                        seen += self.run_traffic(kinds, seed, overlapped)
            self.assertEqual(set(seen), {"preempted", "aborted", "loads", "failed loads"}, kinds)


if __name__ == "__main__":
    unittest.main()
