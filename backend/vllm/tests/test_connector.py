"""What a CPU engine cannot be made to do on demand: aborts at exact moments, a full pool, and changing adapters.

The planner runs on vLLM's own cache manager.
"""

import hashlib
import math
import os
import re
import tempfile
import threading
import unittest
from collections import Counter
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import torch
import vllm
from rekindle_store import Place, Store, StoreError, Ticket, files_identity
from rekindle_vllm import vllm_version
from rekindle_vllm.__main__ import CONNECTOR, prepare
from rekindle_vllm.adapters import LoadedAdapters
from rekindle_vllm.calls import Calls
from rekindle_vllm.groups import Groups
from rekindle_vllm.model import Share
from rekindle_vllm.obstacles import LONE_BACKENDS
from rekindle_vllm.pages import NOWHERE, Column, Pages
from rekindle_vllm.plan import Plan, Progress
from rekindle_vllm.prompts import Keys
from rekindle_vllm.scheduler import Planner
from rekindle_vllm.transfer import Transfer
from rekindle_vllm.weights import HARMLESS_CALLS, Weights
from rekindle_vllm.worker import Mover
from releases import cache_group as group
from releases import has_triton
from vllm import SamplingParams
from vllm.config import KVTransferConfig
from vllm.engine.arg_utils import EngineArgs
from vllm.lora.request import LoRARequest
from vllm.utils.hashing import sha256
from vllm.utils.ompmultiprocessing import OMPProcessManager
from vllm.v1 import kv_cache_interface as kv
from vllm.v1.attention.backends.registry import AttentionBackendEnum
from vllm.v1.core.kv_cache_manager import KVCacheManager
from vllm.v1.core.kv_cache_utils import get_request_block_hasher, init_none_hash
from vllm.v1.core.sched.interface import PauseState
from vllm.v1.outputs import KVConnectorOutput
from vllm.v1.request import Request, RequestStatus

BLOCK, POOL, RANKS = 16, 100, ["rank 0", "rank 1"]
KEYS = Keys(SimpleNamespace(model_config=SimpleNamespace(multimodal_config=None), lora_config=None))
init_none_hash(sha256)


def wait_for(tell, call):
    answer = tell(call)
    answer.future.result()
    return answer


class Planning(unittest.TestCase):
    groups, lookahead, hash_tokens, alignment = [group("full", BLOCK)], 0, BLOCK, 1

    def setUp(self):
        self.store = mock.create_autospec(Store, instance=True)
        self.store.match.side_effect = lambda chain, lookahead, **_: len(chain.tokens) - lookahead
        self.store.places.return_value = []
        self.manager = KVCacheManager(kv.KVCacheConfig(POOL, [], self.groups), 4096, BLOCK, self.hash_tokens)
        self.scheduler = SimpleNamespace(
            kv_cache_manager=self.manager, pause_state=PauseState.UNPAUSED, prefill_chunk_alignment=self.alignment
        )
        calls = Calls()
        self.addCleanup(calls.close)
        calls.tell = partial(wait_for, calls.tell)
        self.planner = Planner(self.store, calls, self.scheduler, Groups(self.manager, self.lookahead), KEYS, RANKS)

    def admit(self, name="r", tokens=64, first=0, sampling=None, **fields):
        hasher = get_request_block_hasher(self.hash_tokens, sha256)
        prompt, params = list(range(first, first + tokens)), SamplingParams(**(sampling or {}))
        request = Request(name, prompt, params, None, block_hasher=hasher, **fields)
        self.planner.admit(request, Ticket(name))
        return request

    def tables(self, request):
        return self.manager.get_block_ids(request.request_id)

    def load(self, request):
        """Accepts the planner's offer, and returns the load."""
        blocks, have, _ = self.manager.get_computed_blocks(request)
        external = self.planner.offer(request, have)
        self.manager.allocate_slots(request, 0, have, blocks, 0, external, delay_cache_blocks=True)
        self.planner.allocated(request, self.tables(request), external)
        return self.planner.plan({}, {}).loads.get(request.request_id)

    def step(self, request, tokens):
        """Computes some of a request that the store had nothing for."""
        if not request.num_computed_tokens:
            with mock.patch.object(self.store, "match", return_value=0):
                self.planner.offer(request, 0)
        request.status = RequestStatus.RUNNING
        self.assertIsNotNone(self.manager.allocate_slots(request, tokens))
        plan = self.planner.plan({request.request_id: tokens}, {})
        request.num_computed_tokens += tokens
        return plan

    def finish(self, request, status=RequestStatus.FINISHED_STOPPED):
        request.status = status
        self.planner.finished(request, self.tables(request))
        self.manager.free(request)
        return self.planner.plan({}, {}).saves

    def hear(self, **progress):
        self.planner.transferred(KVConnectorOutput(kv_connector_worker_meta=Progress(**progress)))

    def pinned(self):
        return POOL - 1 - self.manager.block_pool.get_num_free_blocks()


class Rows(Planning):
    def test_the_last_token_is_never_claimed_and_the_store_is_asked_once(self):
        request = self.admit(tokens=64)
        self.assertEqual([self.planner.offer(request, have) for have in (0, 16, 48)], [48, 32, 0])
        self.store.match.assert_called_once()
        self.assertEqual(self.store.match.call_args.kwargs["ranks"], ["rank 1"])

    def test_requests_whose_kv_has_no_key_are_misses(self):
        unread = SimpleNamespace(identifier="a name", data=None, mm_position=SimpleNamespace(offset=0, length=8))
        for name, fields in {
            "an image whose tensors vLLM left out": {"mm_features": [unread]},
            "embeddings": {"prompt_embeds": torch.zeros(64, 2)},
            "session": {"resumable": True},
        }.items():
            with self.subTest(name):
                request = self.admit(name, **fields)
                self.assertEqual(self.planner.offer(request, 0), 0)
                self.step(request, 64)
                self.assertEqual(self.finish(request), {})

    def test_an_image_changes_its_own_positions_and_no_others(self):
        def key(digest):
            image = SimpleNamespace(identifier=digest * 64, mm_position=SimpleNamespace(offset=10, length=20))
            return KEYS.prompt(self.admit(mm_features=[image]), named_media=False)

        first, second = key("a"), key("b")
        self.assertEqual(first, key("a"))
        self.assertEqual([i for i in range(64) if first[i] != second[i]], list(range(10, 30)))
        self.assertTrue(all(-(2**31) <= token < 0 for token in first[10:30]))

    def test_images_that_vllm_has_only_numbered_are_keyed_by_their_tensors(self):
        config = mock.Mock(lora_config=None)
        config.model_config.multimodal_config = SimpleNamespace(mm_processor_cache_gb=0)
        config.cache_config.enable_prefix_caching = False

        def key(number, pixels):
            data = mock.MagicMock(get_data=lambda: {"pixel_values": pixels})
            image = SimpleNamespace(identifier=number * 64, data=data, mm_position=SimpleNamespace(offset=0, length=8))
            return Keys(config).prompt(self.admit(mm_features=[image]), named_media=False)

        self.assertNotEqual(key("1", torch.zeros(4)), key("1", torch.ones(4)))
        self.assertEqual(key("1", torch.zeros(4)), key("2", torch.zeros(4)))
        self.assertIsNone(key("1", torch.zeros(4, dtype=torch.float8_e4m3fn)))  # vLLM's hasher raises

    def test_a_named_images_key_does_not_depend_on_the_order_of_its_tensors(self):
        def key(*names):
            data = mock.MagicMock(get_data=lambda: {name: torch.zeros(4) for name in names})
            image = SimpleNamespace(identifier="name", data=data, mm_position=SimpleNamespace(offset=0, length=8))
            return KEYS.prompt(self.admit(mm_features=[image]), named_media=True)

        self.assertEqual(key("pixel_values", "num_patches"), key("num_patches", "pixel_values"))
        self.assertNotEqual(key("pixel_values", "num_patches"), key("pixel_values"))

    def test_prompt_logprobs_are_computed_not_loaded(self):
        self.assertEqual(self.planner.offer(self.admit(sampling={"prompt_logprobs": 1}), 0), 0)

    def test_a_store_that_is_down_is_a_miss(self):
        self.store.match.side_effect = StoreError("down")
        self.assertEqual(self.planner.offer(self.admit(), 0), 0)

    def test_a_load_that_keeps_failing_is_given_up(self):
        request = self.admit()
        for _ in range(2):
            self.assertEqual(len(self.load(request).tokens), 48)
            self.planner.transferred(KVConnectorOutput(finished_recving={"r"}, failed_recving={"r"}))
            self.manager.free(request)
        self.assertEqual(self.planner.offer(request, 0), 0)
        self.assertEqual([call.kwargs["begin"] for call in self.store.match.call_args_list], [True, False, False])

    def test_the_first_token_is_told_once_whether_the_reply_ends_with_it_or_goes_on(self):
        for name, steps in ("ends", 0), ("goes on", 2):
            request = self.admit(name)
            self.step(request, 64)
            self.store.first_token.reset_mock()
            request.append_output_token_ids(1)
            for _ in range(steps):
                self.planner.plan({}, {})
                self.store.first_token.assert_called_once()
            self.finish(request)
            self.store.first_token.assert_called_once_with(name, mock.ANY, mock.ANY)

    def test_a_request_cancelled_during_its_load_saves_nothing(self):
        request = self.admit()
        request.num_computed_tokens = len(self.load(request).tokens)
        self.assertEqual(self.finish(request, RequestStatus.FINISHED_ABORTED), {})
        self.planner.transferred(KVConnectorOutput(finished_recving={"r"}))
        self.store.done.assert_called_once()

    def test_a_cancelled_prefill_keeps_its_ended_chunks_pinned_until_every_rank_has_saved_them(self):
        request = self.admit(tokens=200)
        self.step(request, 100)
        request.num_in_flight_tokens, table = 50, self.tables(request)[0]
        ((number, save),) = self.finish(request, RequestStatus.FINISHED_ABORTED).items()
        self.assertEqual((save.tokens, save.rows), (list(range(48)), [Column(0, table[:3])]))
        for _ in RANKS:
            self.assertEqual((self.pinned(), self.planner.pins.are_saving, self.store.done.call_count), (3, True, 0))
            self.hear(saved=Counter([number]))
        self.assertEqual((self.pinned(), self.planner.pins.are_saving, self.store.done.call_count), (0, False, 1))

    def test_piled_up_saves_fall_behind_and_then_are_dropped(self):
        saves = []
        for i in range(4):
            request = self.admit(str(i), tokens=321, first=1000 * i)
            self.step(request, 321)
            saves += self.finish(request).values()
        self.assertEqual([save.behind for save in saves], [False, True, True])
        self.assertTrue(self.store.done.call_args.kwargs["dropped"])

    def test_saves_that_share_a_system_prompt_do_not_pile_up(self):
        self.store.match.side_effect = lambda *_, **__: 0
        saves = []
        for i in range(8):
            request = self.admit(str(i), tokens=161)
            blocks, have, _ = self.manager.get_computed_blocks(request)
            self.manager.allocate_slots(request, 161 - have, have, blocks)
            self.planner.offer(request, have)
            self.planner.plan({str(i): 161 - have}, {})
            request.num_computed_tokens = 161
            saves += self.finish(request).items()
        self.assertEqual(([save.behind for _, save in saves], self.pinned()), ([False] * 8, 10))
        self.hear(saved=Counter({number: len(RANKS) for number, _ in saves}))
        self.assertEqual((self.planner.pins.count, self.pinned()), (0, 0))


class Drafts(Planning):
    lookahead = 1

    def test_the_token_after_the_last_loaded_one_must_match_too(self):
        self.assertEqual(self.planner.offer(self.admit(tokens=65), 0), 64)
        self.assertEqual(len(self.store.match.call_args.args[0].tokens), 65)
        self.store.match.side_effect = lambda _, lookahead, **__: 64 - lookahead
        self.assertEqual(self.planner.offer(self.admit("other", tokens=65), 0), 48)


class AlignedChunks(Planning):
    alignment = 8

    def test_two_tokens_are_left_to_compute_as_after_a_hit_in_memory(self):
        self.assertEqual([self.planner.offer(self.admit(str(n), tokens=n), 0) for n in (65, 66)], [48, 64])


class Windows(Planning):
    # Gemma 4's groups differ in block size like this.
    groups, hash_tokens = [group("full", 8), group("window", BLOCK, sliding_window=32)], 8

    def test_a_window_stays_pinned_after_vllm_has_moved_on_and_is_saved_at_the_end(self):
        self.store.places.return_value = [Place(48, lasting=True)]
        request = self.admit(tokens=130)
        self.step(request, 64)
        early = self.tables(request)[1][1:3]
        self.assertEqual(self.step(request, 60).saves, {})
        self.step(request, 6)
        rows, window = self.tables(request)
        self.assertFalse(set(early) & set(rows + window))
        ((number, save),) = self.finish(request).items()
        got = [(each.at, each.lasting, each.columns) for each in save.snapshots]
        self.assertEqual(got, [(48, True, [Column(1, early)]), (128, False, [Column(1, window[6:8])])])
        self.assertEqual(save.rows, [Column(0, rows[0:16:2]), Column(0, rows[1:16:2])])
        self.hear(saved=Counter({number: len(RANKS)}))
        self.assertEqual(self.pinned(), 0)

    def test_a_snapshot_goes_at_once_when_its_blocks_are_wanted(self):
        for name, press in {
            "vLLM has run out": lambda _: self.assertTrue(self.planner.will_free_blocks()),
            "its request is preempted": lambda request: setattr(request, "status", RequestStatus.PREEMPTED),
            "vLLM pauses": lambda _: setattr(self.scheduler, "pause_state", PauseState.PAUSED_ALL),
            "the pool fills": lambda _: self.manager.block_pool.get_new_blocks(POOL // 2),
        }.items():
            with self.subTest(name):
                self.setUp()
                request = self.admit(name, tokens=50)
                self.step(request, 50)
                self.assertEqual(self.planner.plan({}, {}).saves, {})
                press(request)
                (save,) = self.planner.plan({}, {}).saves.values()
                self.assertEqual(([each.at for each in save.snapshots], len(save.tokens)), ([48], 48))

    def test_a_snapshot_of_a_step_that_is_cancelled_in_flight_is_saved_with_its_rows(self):
        request = self.admit(tokens=130)
        self.step(request, 64)
        self.step(request, 66)
        request.num_in_flight_tokens = 66
        (save,) = self.finish(request, RequestStatus.FINISHED_ABORTED).values()
        self.assertEqual(([each.at for each in save.snapshots], len(save.rows[0].block_ids)), ([128], 128 // BLOCK))

    def test_a_request_that_fails_saves_nothing_and_pins_nothing(self):
        request = self.admit(tokens=50)
        self.step(request, 50)
        self.assertEqual((self.finish(request, RequestStatus.FINISHED_ERROR), self.pinned()), ({}, 0))

    def test_a_load_never_writes_to_blocks_that_memory_shares(self):
        self.step(self.admit("first", tokens=50), 50)
        request = self.admit(tokens=70)
        load = self.load(request)
        self.assertEqual((load.first, load.snapshots[0].at), (3, 64))
        self.assertEqual(load.snapshots[0].columns, [Column(1, [NOWHERE, self.tables(request)[1][3]])])


class Adapters(Planning):
    def setUp(self):
        super().setUp()
        folder = tempfile.TemporaryDirectory()
        self.addCleanup(folder.cleanup)
        self.folder, self.worker = Path(folder.name), LoadedAdapters()
        self.lora = LoRARequest("name", 1, folder.name)

    def write(self, weights):
        (self.folder / "adapter_model.safetensors").write_bytes(weights)

    def reload(self):
        self.worker.record(self.lora, self.folder, files_identity(self.folder), None)

    def ask(self, name):
        """Returns a request's load and its key in vLLM's memory."""
        request = self.admit(name, lora_request=self.lora)
        if self.planner.offer(request, 0) is None:
            self.hear(adapters=self.worker.take_unreported(), poll=self.planner.plan({}, {}).poll)
        return self.load(request) if self.planner.knows(request) else None, request.block_hashes[0]

    def test_kv_is_keyed_by_the_weights_that_the_worker_holds(self):
        self.write(b"first")
        self.reload()
        first, first_key = self.ask("first")
        self.reload()
        self.assertEqual((self.ask("again")[1], self.worker.holds(first.adapter)), (first_key, True))

        self.write(b"the second")
        self.assertIsNone(self.ask("with files that the worker has not read")[0])
        self.reload()
        second, second_key = self.ask("second")
        self.assertNotEqual(second.adapter.digest, first.adapter.digest)
        self.assertFalse(self.worker.holds(first.adapter))

        self.write(b"first")
        self.reload()
        third, third_key = self.ask("third")
        self.assertEqual(third.adapter.digest, first.adapter.digest)
        self.assertEqual(len({first_key, second_key, third_key}), 3)
        self.assertFalse(self.worker.holds(first.adapter))

    def test_requests_with_no_key_share_no_memory_across_a_replacement(self):
        keys = []
        for loaded, on_disk in ((b"1", b"22"), (b"333", b"4444")):
            self.write(loaded)
            self.reload()
            self.write(on_disk)
            (load, key), (_, again) = self.ask(f"{loaded}"), self.ask(f"{loaded} again")
            self.assertEqual((load, again), (None, key))
            keys.append(key)
        self.assertNotEqual(*keys)

    def test_an_adapter_that_changes_while_it_loads_has_no_key(self):
        self.write(b"first")
        before = files_identity(self.folder)
        self.write(b"the second")
        self.worker.record(self.lora, self.folder, before, None)
        self.assertIsNone(self.ask("r")[0])


class Shares(unittest.TestCase):
    def share(self, window=32, rank=0, replicas=1, draft=None):
        groups = [group("full", BLOCK), group("window", BLOCK, sliding_window=window)]
        config = mock.MagicMock(speculative_config=draft and mock.Mock(method="eagle", draft_model_config=draft))
        config.num_prefill_lookahead_tokens = 1
        config.parallel_config = SimpleNamespace(rank=rank, tensor_parallel_size=2, pipeline_parallel_size=1)
        config.compilation_config.static_forward_context["any"].get_attn_backend().get_name.return_value = "backend"
        config.model_config, tensor = "target", torch.zeros(POOL, 1, BLOCK, 16)
        kv_config = kv.KVCacheConfig(POOL, [], groups, kv_tp_replicas=replicas)
        return Share(config, kv_config, {"full": tensor, "window": tensor})

    def test_another_window_rank_or_draft_has_another_fingerprint_and_a_replica_the_same(self):
        self.enterContext(mock.patch("rekindle_vllm.model.checkpoint_digest", lambda _, model, __: model))
        shares = [self.share(), self.share(window=48), self.share(rank=1), self.share(draft="a"), self.share(draft="b")]
        with mock.patch("rekindle_vllm.model._settings", return_value=[]):
            self.assertEqual(len({share.fingerprint("") for share in shares}), len(shares))
            self.assertEqual(self.share(rank=1, replicas=2).fingerprint(""), shares[0].fingerprint(""))
        self.assertEqual([len(layers) for layers in shares[0].groups], [1, 1])


@unittest.skipUnless(vllm_version().startswith("0.32."), "another version describes its cache in other words")
class FirstRelease(unittest.TestCase):
    """What the first release's connector gave for these inputs. With other values, the blocks that it stored miss."""

    def rank(self, **settings):
        folder = Path(self.enterContext(tempfile.TemporaryDirectory()))
        (folder / "model.safetensors").write_bytes(b"weights")
        (folder / "config.json").write_text("{}")
        self.enterContext(mock.patch("rekindle_vllm.model._device_kind", return_value="device"))
        self.enterContext(mock.patch("psutil.Process")).return_value.create_time.return_value = math.inf
        config = mock.MagicMock(speculative_config=None)
        config.model_config = SimpleNamespace(
            model=str(folder),
            model_weights="",
            hf_config=SimpleNamespace(to_dict=lambda: {"_name_or_path": str(folder), "rope_theta": 10000, **settings}),
            max_model_len=4096,
            revision=None,
            dtype=torch.float32,
            quantization=None,
            disable_sliding_window=False,
        )
        config.cache_config.cache_dtype = "auto"
        config.parallel_config = SimpleNamespace(rank=1, tensor_parallel_size=2, pipeline_parallel_size=1)
        config.compilation_config.static_forward_context["any"].get_attn_backend().get_name.return_value = "backend"
        layers = torch.arange(2 * POOL * BLOCK * 16, dtype=torch.float32).view(2, POOL, 1, BLOCK, 16)
        tensors = {"layers.2": layers[0], "layers.10": layers[1]}
        spec = kv.FullAttentionSpec(block_size=BLOCK, num_kv_heads=1, head_size=8, dtype=torch.float32)
        return config, kv.KVCacheConfig(POOL, [], [kv.KVCacheGroupSpec(list(tensors), spec)]), tensors

    def test_a_full_attention_model_keeps_its_fingerprint_and_its_blocks_bytes(self):
        share = Share(*self.rank())
        digest = share.fingerprint("0.32.0")
        self.assertEqual(digest, "84fe2b2753a705f6666be657f77e42d8d916e68830ece8024d03f42a32005483")
        ((block,),) = Pages(share.groups).batches([Column(0, [7])])
        digest = hashlib.sha256(b"".join(block)).hexdigest()
        self.assertEqual(digest, "d57754fa355fafd2652fbb86156de9723ff0adf7529ae3e6d5bb5725dcb3bff1")

    def test_the_identity_leaves_the_device_out_only_where_the_layout_is_plain(self):
        def traits(capability, backend="CPU_ATTN", version="0.32.0", cache_type="auto", **settings):
            config, *rest = self.rank(**settings)
            config.cache_config.cache_dtype = cache_type
            config.compilation_config.static_forward_context["any"].get_attn_backend().get_name.return_value = backend
            with mock.patch.object(torch.backends.cpu, "get_cpu_capability", return_value=capability):
                return Share(config, *rest).identity(version).traits

        self.assertEqual(traits("AVX2"), traits("AVX512"))
        self.assertNotIn("device", traits("AVX2"))
        for packed in (traits("SVE256"), traits("AVX2", backend="another"), traits("AVX2", cache_type="fp8")):
            self.assertIn("device", packed)
        for change in ({"version": "0.32.1"}, {"rope_theta": 10001}):
            self.assertNotEqual(traits("AVX2"), traits("AVX2", **change))

    def test_an_fp8_checkpoint_keeps_its_fingerprint(self):
        share = Share(*self.rank(quantization_config={"activation_scheme": "dynamic"}))
        digest = share.fingerprint("0.32.0")
        self.assertEqual(digest, "f0f7dbe8c891c6962397d43547064d2d9e8022a852eb8366cc729f612b1a08f5")


class Sources(unittest.TestCase):
    """What the connector knows by name, beside vLLM's own files."""

    root = Path(vllm.__file__).parent

    def test_the_launcher_knows_each_backend_that_would_keep_vllm_from_starting(self):
        def refuses(backend):
            file = self.root.parent / f"{str(backend.value).rpartition('.')[0].replace('.', '/')}.py"
            return file.exists() and re.search(r"supports_kv_connector.*:\s+(#.*\s+)*return False", file.read_text())

        refusing = {backend.name for backend in AttentionBackendEnum if refuses(backend)}
        self.assertTrue(refusing and refusing <= LONE_BACKENDS, refusing)

    def test_no_call_that_the_server_makes_by_itself_is_taken_for_a_change_of_weights(self):
        files = [*self.root.glob("v1/engine/*.py"), *self.root.glob("entrypoints/**/*.py")]
        calls = {name for file in files for name in re.findall(r'collective_rpc\w*\(\s*"(\w+)"', file.read_text())}
        self.assertIn("update_max_model_len", calls)
        self.assertEqual({name for name in calls - HARMLESS_CALLS if "weight" not in name}, {"apply_model"})


class Reloads(unittest.TestCase):
    def key_after(self, *steps, draft=None):
        """Each step is a checkpoint's name, or a level of sleep."""
        core, config = mock.Mock(), mock.Mock(speculative_config=draft and mock.Mock(method=draft))
        weights = Weights(config, "a", lambda: None)
        weights.watch(core)
        with mock.patch("rekindle_vllm.weights.checkpoint_digest", lambda *arguments: arguments[-1] or "a"):
            for step in steps:
                if isinstance(step, int):
                    core.model_executor.sleep(step)
                else:
                    core.collective_rpc("reload_weights", None, step if isinstance(step, tuple) else (None, step))
        return None if weights.unknown else weights.key

    def test_only_the_first_checkpoint_is_trusted_to_replace_every_weight(self):
        self.assertEqual({self.key_after(*steps) for steps in [(), (1,), (2, ""), ("b", "a"), ("b", 2, "a")]}, {""})
        self.assertEqual(self.key_after("b", ""), self.key_after("b"))
        self.assertEqual(self.key_after("c", 2, "b"), self.key_after(2, "b"))
        self.assertEqual(len({self.key_after(*steps) for steps in [(), ("b",), ("c", "b"), (2, "b")]}), 4)

    def test_a_discarded_draft_is_not_trusted_to_come_back(self):
        self.assertNotIn(self.key_after(2, "", draft="eagle"), ("", None))

    def test_weights_that_come_as_tensors_are_unknown_for_good(self):
        self.assertIsNone(self.key_after((iter([]),), "a"))


class Transfers(unittest.TestCase):
    def run_plan(self, plan, pages, *, writer=True):
        store = mock.create_autospec(Store, instance=True)
        store.load_in_bulk.return_value.__exit__.return_value = False

        def fail_after_sending(*_, sent, **__):
            sent()
            raise StoreError("gone")

        store.save_in_bulk.side_effect = fail_after_sending
        mover = Mover(store, "rank", lambda: pages, writer=writer, fits=lambda transfer: transfer.adapter is None)
        received, failed, saved = [], [], []
        mover.start(plan.loads, plan.saves, torch.device("cpu"))
        while len(received) < len(plan.loads) or len(saved) < len(plan.saves):
            loads = mover.ended_loads(idle=True)
            received += loads
            failed += [name for name, whole in loads.items() if not whole]
            saved += mover.ended_saves()
        mover.close()
        self.assertFalse(mover.ended_saves())
        restored = [call.kwargs["restored"] for call in store.report.call_args_list if "restored" in call.kwargs]
        self.assertEqual(restored, [2 * BLOCK] * (len(received) - len(failed)))
        return sorted(failed), store.save_in_bulk.call_count

    def transfer(self, **fields):
        return Transfer("", BLOCK, [0] * 2 * BLOCK, [Column(0, [1, 2])], **fields)

    def test_every_transfer_ends_once_whatever_goes_wrong(self):
        pages = mock.create_autospec(Pages, instance=True)
        pages.read.side_effect = [None, StoreError("short"), RuntimeError("the device")]
        replaced = self.transfer(adapter=mock.Mock())
        loads = {name: self.transfer() for name in ("whole", "short", "broken")} | {"replaced": replaced}
        with self.assertLogs("rekindle"):
            got = self.run_plan(Plan(loads, {0: self.transfer(), 1: replaced}), pages)
        self.assertEqual(got, (["broken", "replaced", "short"], 1))

    def test_saves_are_aborted_only_while_a_silent_store_keeps_blocks_from_vllm(self):
        store, steps = mock.create_autospec(Store, instance=True), threading.Barrier(2, timeout=60)

        def save(*_, sent, **__):
            for act in (sent, lambda: None):
                steps.wait()
                steps.wait()
                act()

        store.save_in_bulk.side_effect = save
        mover = Mover(store, "rank", mock.Mock)
        mover.start({}, {0: self.transfer()}, torch.device("cpu"))
        for aborts in ([0, 1], [1, 1]):  # before its blocks are sent, and during its commit
            steps.wait()
            for stall, want in zip((600, -1), aborts, strict=True):
                with mock.patch("rekindle_vllm.worker._STALL", stall):
                    mover.abort_stalled_saves()
                self.assertEqual(store.abort_saves.call_count, want)
            steps.wait()
        mover.close()

    def test_a_rank_with_anothers_kv_only_loads(self):
        plan = Plan({"load": self.transfer()}, {0: self.transfer()})
        self.assertEqual(self.run_plan(plan, mock.create_autospec(Pages, instance=True), writer=False), ([], 0))


class Launching(unittest.TestCase):
    def setUp(self):
        self.enterContext(mock.patch.dict(os.environ))
        self.enterContext(has_triton())

    def obstacle(self, model, *flags):
        return prepare([os.path.join(os.environ["MODELS"], model), "--dtype", "bfloat16", *flags])

    def test_the_connector_costs_no_core_and_lets_no_client_send_embeddings(self):
        def settings(**connector):
            config = EngineArgs(os.path.join(os.environ["MODELS"], "gemma3"), **connector).create_engine_config()
            media = config.model_config.multimodal_config
            return OMPProcessManager(config).reserve_cpu_num, media.enable_mm_embeds, media.allow_missing_mm_embeddings

        bare = settings()
        self.assertEqual(self.obstacle("gemma3"), "")
        self.assertEqual(settings(kv_transfer_config=KVTransferConfig(**CONNECTOR)), bare)

    def test_what_the_connector_cannot_serve_starts_without_one(self):
        self.assertEqual(self.obstacle("hybrid"), "")
        self.assertIn("--enable-prefix-caching", self.obstacle("hybrid", "--no-enable-prefix-caching"))
        self.assertIn("MLA", self.obstacle("deepseek", "--no-enable-prefix-caching"))
        self.assertIn("does not generate", self.obstacle("dense-a", "--runner", "pooling"))
        self.assertIn("already", self.obstacle("dense-a", "--kv-offloading-size", "4"))
        self.assertIn("ROCM_ATTN", self.obstacle("dense-a", "--attention-backend", "ROCM_ATTN"))
        with mock.patch.dict(os.environ, PYTORCH_CUDA_ALLOC_CONF="expandable_segments:True"):
            self.assertIn("expandable_segments", self.obstacle("dense-a"))

    def test_weights_in_an_object_store_start_without_one(self):
        def pull(config, *_):
            config.model_weights = "s3://bucket/model"

        with mock.patch("vllm.config.ModelConfig.maybe_pull_model_tokenizer_for_runai", pull):
            self.assertIn("object store", self.obstacle("dense-a", "--load-format", "runai_streamer"))

    def test_a_model_that_refuses_every_connector_starts_without_one(self):
        def refuse(config):
            if config.kv_transfer_config:
                raise ValueError("it does not support KV transfer")

        with mock.patch("vllm.config.VllmConfig.try_verify_and_update_config", refuse):
            reason = self.obstacle("dense-a")
        self.assertEqual(reason, "vLLM allows no connector here: Value error, it does not support KV transfer")

    def test_an_encoder_decoder_model_starts_without_one(self):
        with mock.patch("vllm.config.ModelConfig.is_encoder_decoder", True):
            self.assertIn("encoder-decoder", self.obstacle("dense-a"))


if __name__ == "__main__":
    unittest.main()
