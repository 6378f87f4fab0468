"""The connector in the newest vLLM's engine core, behind a real rekindle with a real store."""

import mmap
import os
import random
import shutil
import signal
import tempfile
import threading
import time
import unittest
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace
from unittest import mock

import gpu_check
import stand_in
import torch
from rekindle_vllm.worker import Mover
from stand_in import BLOCK, Engine, Worker, model_folder
from vllm.config import get_current_vllm_config
from vllm.model_executor.layers.attention import PrefillPrefixLMAttention
from vllm.v1.kv_cache_layout import KVCacheLayout

from proxy import MODEL, Proxy, wait_until


def prompt(seed, tokens):
    return random.Random(seed).choices(range(900), k=tokens)


class Served(unittest.TestCase):
    model, flags, blocks, is_declined = "dense-a", [], 200, False

    def setUp(self):
        # A prefill that computes nothing is so quick that the proxy would rightly load nothing.
        slow_clock = SimpleNamespace(monotonic=lambda: 1e5 * time.monotonic())
        self.enterContext(mock.patch("rekindle_store.lifecycle.time", slow_clock))
        self.proxy, self.engine = Proxy(os.environ["REKINDLE"], lambda body: self.engine.complete(body)), None
        self.addCleanup(self.proxy.close)
        self.addCleanup(self.stop)
        variables = {"REKINDLE_STORE": str(self.proxy.store), "REKINDLE_BACKEND": self.proxy.backend}
        self.enterContext(mock.patch.dict(os.environ, variables))
        self.clients = self.enterContext(ThreadPoolExecutor(8))

    def start(self, *flags, model=None):
        """Starts the engine and the proxy, in place of any that run."""
        self.stop()
        self.engine = Engine(model or model_folder(self.model), *self.flags, *flags, blocks=self.blocks)
        self.core = self.engine.core
        self.proxy.start()
        declined = self.engine.scheduler.connector._announcement.declined
        self.assertEqual(bool(declined), self.is_declined, declined)
        wait_until(lambda: self.reason() == declined, "the plugin")

    def stop(self):
        self.proxy.kill()
        if self.engine:
            engine, self.engine = self.engine, None
            engine.close()
            self.assertEqual(engine.worker.wrong, set(), "these requests read KV that is not their own")

    def reason(self):
        return self.proxy.ask("/stats")["backends"][0].get("not_saving", "")

    def send(self, tokens, max_tokens=4):
        return self.proxy.ask("/v1/completions", {"model": MODEL, "prompt": tokens, "max_tokens": max_tokens})

    def send_and_decode(self, tokens, max_tokens=1000):
        """Returns the future of a reply, once the engine has given its first token."""
        known = len(self.engine.replies)
        sent = self.clients.submit(self.send, tokens, max_tokens)
        wait_until(lambda: any(each.tokens for each in list(self.engine.replies.values())[known:]), "a token")
        return sent

    def cached(self, tokens, source=None, max_tokens=4):
        """Returns how many tokens a request did not compute, on which vLLM's count and the proxy's must agree."""
        reply = self.send(tokens, max_tokens)
        record, skipped = self.proxy.settle()["recent"][0], self.engine.worker.started_at[reply["id"]]
        self.assertEqual(record["cached_tokens"], skipped)
        self.assertEqual(record["source"], source or record["source"])
        return skipped

    def send_and_hold_its_load(self, tokens):
        """Returns the future of a reply whose load has begun, and the event that lets the load go on."""
        began, go_on, load = threading.Event(), threading.Event(), Mover._load

        def held(*args):
            began.set()
            go_on.wait(60)
            load(*args)

        self.cached(tokens)
        self.forget()
        with mock.patch.object(Mover, "_load", held):
            sent = self.clients.submit(self.send, tokens)
            self.assertTrue(began.wait(60))
        self.addCleanup(go_on.set)
        return sent, go_on

    def forget(self):
        self.proxy.ask("/admin/forget", {})

    def call(self, method, *args, **kwargs):
        return self.engine.between_steps(lambda: getattr(self.core, method)(*args, **kwargs))

    def free_blocks(self):
        return self.engine.scheduler.kv_cache_manager.block_pool.get_num_free_blocks()

    def assert_every_block_comes_back(self):
        wait_until(lambda: self.free_blocks() == self.blocks - 1, "the blocks")

    def damage(self, tokens, at, layer):
        """Flips a bit in what the store has of one layer's KV of the token before `at`."""
        worker = self.engine.worker
        mark = (worker.labels(tokens[:at])[-1] ^ worker.cell(layer)[0, 0]).numpy().tobytes()
        with open(self.proxy.store / "kv.db", "r+b") as file, mmap.mmap(file.fileno(), 0) as store:
            self.assertGreater(store.find(mark), 0)
            while (found := store.find(mark, 0)) >= 0:
                store[found] ^= 0x80


class EveryFamily:
    """Holds for each kind of cache."""

    def test_kv_comes_back_after_a_restart_and_a_damaged_piece_only_shortens_the_hit(self):
        self.start()
        first = prompt(1, 1300)
        self.assertEqual(self.cached(first, "none"), 0)
        self.assertEqual(self.cached(first, "memory"), 1280)
        self.start()
        self.assertEqual(self.cached(first, "disk"), 1280)
        longer = first + prompt(2, 300)
        self.assertEqual(self.cached(longer, "memory"), 1280)
        self.forget()
        self.assertEqual(self.cached(first, "disk"), 1280)
        self.assertEqual(self.cached(longer, "disk"), 1568)  # the load goes on from what memory has
        self.assertEqual(self.proxy.settle()["cache"]["errors"], 0)

        for group in self.engine.worker.groups:  # so a block of rows, or a snapshot
            errors = self.proxy.settle()["cache"]["errors"]
            self.forget()
            self.damage(longer, 1568, group.layer_names[0])
            self.assertEqual(self.cached(longer, "disk"), self.after_damage)
            self.assertGreater(self.proxy.settle()["cache"]["errors"], errors)
            self.forget()
            self.assertEqual(self.cached(longer, "disk"), 1568)
        self.assert_every_block_comes_back()

    def test_preempted_requests_read_their_own_kv_and_are_saved(self):
        self.blocks = self.tight_pool
        self.start("--max-model-len", "512")
        prompts = [prompt(seed, 100) for seed in range(6)]
        self.call("pause_scheduler", "keep", False)
        replies = [self.clients.submit(self.send, each, 200) for each in prompts]
        wait_until(lambda: len(self.engine.scheduler.requests) == len(prompts), "the requests")
        requests = list(self.engine.scheduler.requests.values())
        self.call("resume_scheduler")
        self.assertEqual([reply.result()["usage"]["completion_tokens"] for reply in replies], [200] * len(prompts))
        self.assertTrue(any(request.num_preemptions for request in requests))
        dropped = self.proxy.settle()["cache"]["saves_dropped"]  # as saves may be, in a pool this small
        self.forget()
        hits = [self.cached(each) for each in prompts].count(96)
        self.assertGreaterEqual(hits, max(1, len(prompts) - dropped))
        self.assert_every_block_comes_back()

    def test_kv_comes_back_after_sleep_also_that_of_a_request_which_it_cut_short(self):
        self.start()
        for seed, mode in enumerate(["abort", "keep"]):
            before, during, queued = prompt(seed, 300), prompt(10 + seed, 300), prompt(20 + seed, 300)
            self.cached(queued)
            self.send(before)  # its save may be under way
            running = self.send_and_decode(during, 1000 if mode == "abort" else 300)
            self.call("sleep", 1, mode)
            known = len(self.engine.scheduler.requests)
            waiting = self.clients.submit(self.send, queued)
            wait_until(lambda known=known: len(self.engine.scheduler.requests) > known, "the request")
            self.call("wake_up")
            running.result()
            self.assertEqual(self.engine.worker.started_at[waiting.result()["id"]], 288)
            self.assertEqual(self.cached(before, "disk"), 288)
            self.forget()
            self.assertEqual(self.cached(during, "disk"), 288)

        loading, go_on = self.send_and_hold_its_load(prompt(30, 300))
        (asleep,) = self.engine.between_steps(lambda: [self.core.sleep(1, "keep")])
        go_on.set()
        asleep.result(60)
        self.call("wake_up")
        self.assertEqual(self.engine.worker.started_at[loading.result()["id"]], 288)
        self.assert_every_block_comes_back()


class FullAttention(EveryFamily, Served):
    after_damage, tight_pool = 1568 - BLOCK, 40

    def test_a_reset_of_the_prefix_cache_is_refused_only_where_bare_vllm_refuses_it(self):
        self.start()
        loading, go_on = self.send_and_hold_its_load(prompt(1, 300))
        running = self.send_and_decode(prompt(2, 300), 400)
        self.assertFalse(self.call("reset_prefix_cache"))
        self.assertTrue(self.call("reset_prefix_cache", True))  # with a step in flight
        go_on.set()
        self.assertEqual(self.engine.worker.started_at[loading.result()["id"]], 288)
        self.assertEqual(running.result()["usage"]["completion_tokens"], 400)
        self.assert_every_block_comes_back()

    def test_a_pool_that_is_smaller_than_its_reserved_addresses_is_kept(self):
        def reserve_more(kv_config, device, _):
            """Is vLLM's extensible cache, in a layout whose views it does not cut down."""
            tensors = allocate(kv_config, device, KVCacheLayout.LBHNC)
            shapes = {name: (each.shape[1], self.blocks + 9, *each.shape[2:]) for name, each in tensors.items()}
            cache = get_current_vllm_config().cache_config
            cache.enable_extensible_kv_cache = True
            self.enterContext(mock.patch.object(type(cache), "get_resolved_kv_cache_layout", lambda _: layout))
            return {name: tensors[name].new_zeros(shape).transpose(0, 1) for name, shape in shapes.items()}

        allocate, layout = stand_in.allocate_kv_cache, KVCacheLayout.LHBNC
        with mock.patch.object(stand_in, "allocate_kv_cache", reserve_more):
            self.start()
        self.cached(prompt(1, 300))
        self.forget()
        self.assertEqual(self.cached(prompt(1, 300), "disk"), 288)


class Windows(EveryFamily, Served):
    model, flags = "gemma3", ["--language-model-only"]
    after_damage, tight_pool = 1280, 70


class Recurrent(EveryFamily, Served):
    model = "hybrid"
    after_damage, tight_pool = 1280, 50


class NewWeights(Served):
    tokens = prompt(1, 300)

    def reload(self, model=None):
        self.call("collective_rpc", "reload_weights", None, (), {"weights_path": model_folder(model)} if model else {})

    def test_each_checkpoint_gets_its_own_kv_in_memory_and_on_disk(self):
        self.start()
        self.cached(self.tokens)
        self.reload()
        self.assertEqual(self.cached(self.tokens, "memory"), 288)
        for cached in (0, 288):
            self.reload("dense-b")
            self.assertEqual(self.cached(self.tokens), cached)
            self.reload("dense-a")
            self.assertEqual(self.cached(self.tokens, "disk"), 288)

        spanning = prompt(2, 300)
        running = self.send_and_decode(spanning, 400)
        self.reload("dense-b")
        self.engine.worker.wrong.discard(running.result()["id"])  # it goes on with the old KV, as on the bare engine
        continued = self.engine.worker.tokens[running.result()["id"]]
        self.assertEqual(self.cached(continued), 0)
        self.reload("dense-a")
        self.assertEqual(self.cached(continued), 0)

    def test_a_request_that_is_loading_the_old_weights_kv_does_not_run_with_it(self):
        self.start()
        loading, go_on = self.send_and_hold_its_load(self.tokens)
        self.reload("dense-b")
        go_on.set()
        self.assertEqual(self.engine.worker.started_at[loading.result()["id"]], 0)
        self.assert_every_block_comes_back()

    def test_a_reload_that_fails_before_it_takes_its_path_over_does_not_name_the_next_ones_weights(self):
        self.start()
        self.cached(self.tokens)
        self.reload("dense-b")
        with mock.patch.object(Worker, "reload_weights", side_effect=MemoryError), self.assertRaises(MemoryError):
            self.reload("dense-a")
        self.reload()  # which reads dense-b
        self.assertEqual(self.cached(self.tokens), 0)
        wait_until(lambda: "weights_path" in self.reason(), "the reason")

    def test_files_that_were_replaced_under_their_path_are_other_weights(self):
        folder = shutil.copytree(model_folder("dense-a"), self.enterContext(tempfile.TemporaryDirectory()) + "/model")
        with mock.patch("psutil.Process.create_time", lambda _: time.time()):  # the files are older than this engine
            self.start(model=folder)
        self.cached(self.tokens)
        shutil.copy(model_folder("dense-b/model.safetensors"), folder)
        self.reload()
        self.assertEqual(self.cached(self.tokens), 0)

    def test_weights_that_are_not_known_get_no_kv_and_leave_none(self):
        self.start()
        self.cached(self.tokens)
        other = prompt(2, 300)

        def assert_nothing_is_kept(why):
            wait_until(lambda: why in self.reason(), why)
            self.assertEqual([self.cached(self.tokens), self.cached(other)], [0, 0])
            self.forget()
            self.assertEqual(self.cached(other), 0)

        self.call("sleep", 2)
        self.call("wake_up")
        assert_nothing_is_kept("discarded")
        with self.assertRaises(OSError):
            self.reload("missing")
        assert_nothing_is_kept("failed")
        self.reload("dense-a")
        self.call("collective_rpc", "synchronize_device")
        wait_until(lambda: not self.reason(), "the announcement")
        self.assertEqual([self.cached(self.tokens, "disk"), self.cached(other)], [288, 0])

        self.call("collective_rpc", "train")
        assert_nothing_is_kept("train")


class StalledProxy(Served):
    def stall(self):
        self.proxy.process.send_signal(signal.SIGSTOP)

    def straight(self, tokens, max_tokens):
        """Sends what the proxy would have forwarded just before it stopped."""
        ticket = {"rekindle": {"id": "unanswered"}}
        return self.engine.submit({"prompt": tokens, "max_tokens": max_tokens, "kv_transfer_params": ticket})

    def test_no_call_is_made_on_the_schedulers_thread_and_others_decode_while_one_waits(self):
        self.start()
        store, threads = self.engine.scheduler.connector._store, set()
        connect = store._connection
        self.enterContext(
            mock.patch.object(store, "_connection", lambda *a: threads.add(threading.current_thread()) or connect(*a))
        )
        self.cached(prompt(1, 300))
        self.forget()
        self.cached(prompt(1, 300), "disk")
        self.stall()
        with mock.patch("rekindle_vllm.calls._PATIENCE", 600), mock.patch("rekindle_store.client._CALL_TIMEOUT", 600):
            waiting = self.straight(prompt(2, 300), 4)
            self.engine.submit({"prompt": prompt(3, 300), "max_tokens": 50}).result(60)
            self.assertEqual(waiting.tokens, [])
        self.assertEqual(len(waiting.result(60).tokens), 4)  # now that its patience is the usual one
        self.assertEqual((len(threads), self.engine.thread in threads), (1, False))

    def test_a_stalled_save_gives_its_blocks_to_a_request_that_needs_them(self):
        self.blocks = 70
        self.enterContext(mock.patch("rekindle_store.client._SAVE_TIMEOUT", 600))
        self.start()
        self.cached(prompt(1, 100))  # which leaves the worker a connection
        self.stall()
        self.enterContext(mock.patch("rekindle_vllm.calls._PATIENCE", 0))
        self.straight(prompt(2, 1000), 1).result(60)
        self.assertEqual(self.free_blocks(), self.blocks - 1 - 1000 // BLOCK)
        self.assertTrue(self.call("reset_prefix_cache"))  # vLLM's own would refuse
        self.engine.submit({"prompt": prompt(3, 1500), "max_tokens": 4}).result(60)
        self.assert_every_block_comes_back()


class Declined(Served):
    is_declined = True

    def assert_declined(self, change, why):
        load = Worker.load_model

        def load_and_change(worker):
            load(worker)
            change(list(worker.compilation_config.static_forward_context.values())[-1])

        with mock.patch.object(Worker, "load_model", load_and_change):
            self.start()
        self.assertIn(why, self.reason())
        self.assertEqual([self.cached(prompt(1, 100)), self.cached(prompt(1, 100), "memory")], [0, 96])

    def test_a_model_with_a_layer_that_is_not_causal(self):
        self.assert_declined(lambda layer: setattr(layer, "__class__", PrefillPrefixLMAttention), "not causal")

    def test_a_model_with_a_layer_whose_backend_refuses_connectors(self):
        def refuse(layer):
            layer.attn_backend = type("Lone", (layer.attn_backend,), {"supports_kv_connector": lambda: False})

        self.assert_declined(refuse, "allows no connector")


class GPUCheck(unittest.TestCase):
    def test_it_has_every_layout_of_this_release(self):
        self.assertEqual(set(gpu_check.LAYOUTS), {layout.name for layout in KVCacheLayout})

    def test_it_notices_a_save_that_gives_its_blocks_back_too_early(self):
        save, overwrite, overwritten = Mover._save, gpu_check.Model.overwrite, threading.Event()

        def report_first(mover, number, transfer, ready):
            with mock.patch.object(mover, "_end_save") as end_save:
                Mover._end_save(mover, number)
                save(mover, number, transfer, lambda: overwritten.wait(60))
            end_save.assert_called_once()

        def overwrite_and_tell(model, block_ids):
            overwrite(model, block_ids)
            if len(block_ids) > 1:
                overwritten.set()

        kv = torch.randint(256, (4, 32, 8, 16, 512), dtype=torch.uint8)
        self.enterContext(mock.patch.object(Mover, "_save", report_first))
        self.enterContext(mock.patch.object(gpu_check.Model, "overwrite", overwrite_and_tell))
        with self.assertRaisesRegex(gpu_check.CheckError, "other bytes"):
            gpu_check.check_layout(os.environ["REKINDLE"], "LBNHC", kv)


class Fingerprints(Served):
    def test_the_longest_context_counts_only_where_rope_depends_on_it(self):
        def fingerprint(length, settings):
            engine = Engine(model_folder(self.model), "--max-model-len", str(length), "--hf-overrides", settings)
            engine.close()
            return engine.scheduler.connector._announcement.fingerprints

        fp8 = '{"quantized_with": {"quant_method": "fp8", "activation_scheme": "dynamic"}}'
        rope = '{"rope_parameters": {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 10000}}'
        self.assertEqual(len({*fingerprint(1024, fp8), *fingerprint(2048, fp8)}), 1)
        self.assertEqual(len({*fingerprint(1024, rope), *fingerprint(2048, rope)}), 2)


if __name__ == "__main__":
    unittest.main()
