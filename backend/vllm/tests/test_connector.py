"""What a CPU engine cannot be made to do on demand: aborts at exact moments, piled-up saves, and GPU layouts."""

import os
import unittest
from argparse import Namespace
from types import SimpleNamespace
from unittest import mock

import torch
from rekindle_store import Store, StoreError
from rekindle_vllm.__main__ import obstacle
from rekindle_vllm.pages import HostPages
from rekindle_vllm.plan import Plan, Transfer
from rekindle_vllm.scheduler import Planner
from rekindle_vllm.worker import Mover
from transformers import LlamaConfig, WhisperConfig
from vllm import SamplingParams
from vllm.lora.request import LoRARequest
from vllm.v1.outputs import KVConnectorOutput
from vllm.v1.request import Request, RequestStatus

BLOCK, POOL = 16, 100


class Scheduling(unittest.TestCase):
    def setUp(self):
        self.store = mock.create_autospec(Store, instance=True)
        self.store.match.side_effect = lambda chain, **_: len(chain.tokens)
        self.planner = Planner(self.store, BLOCK, ["rank 0", "rank 1"])

    def admit(self, name="r", tokens=64, ticket=None, sampling=None, **fields):
        extra = {"kv_transfer_params": {"rekindle": {"id": name} if ticket is None else ticket}}
        params = SamplingParams(extra_args=extra, **(sampling or {}))
        request = Request(name, list(range(tokens)), params, None, **fields)
        self.planner.admit(request, None)
        return request

    def finish(self, request, computed, status=RequestStatus.FINISHED_STOPPED):
        request.num_computed_tokens, request.status = computed, status
        return self.planner.finished(request, list(range(-(-computed // BLOCK))), POOL)

    def run_prefill(self, request):
        self.planner.offer(request, 0)
        self.planner.plan({request.request_id: 1})
        return request

    def test_the_last_token_is_never_claimed_and_the_store_is_asked_once(self):
        request = self.admit(tokens=64)
        self.assertEqual([self.planner.offer(request, have) for have in (0, 16, 48)], [48, 32, 0])
        self.store.match.assert_called_once()
        self.assertEqual(self.store.match.call_args.kwargs["ranks"], ["rank 1"])

    def test_requests_whose_kv_depends_on_more_than_tokens_are_misses(self):
        for name, fields in {
            "lora": {"lora_request": LoRARequest("adapter", 1, "path")},
            "image": {"mm_features": [SimpleNamespace()]},
            "embeddings": {"prompt_embeds": torch.zeros(64, 2)},
            "session": {"resumable": True},
            "not through the proxy": {"ticket": "text"},
        }.items():
            with self.subTest(name):
                request = self.run_prefill(self.admit(name, **fields))
                self.assertEqual(self.planner.offer(request, 0), 0)
                self.assertFalse(self.finish(request, 64))
        self.store.match.assert_not_called()

    def test_prompt_logprobs_are_computed_not_loaded(self):
        self.assertEqual(self.planner.offer(self.admit(sampling={"prompt_logprobs": 1}), 0), 0)

    def test_a_store_that_is_down_is_a_miss(self):
        self.store.match.side_effect = StoreError("down")
        self.assertEqual(self.planner.offer(self.admit(), 0), 0)

    def test_a_load_that_keeps_failing_is_given_up_and_never_reported(self):
        request, offers = self.admit(), []
        for _ in range(3):
            offers.append(self.planner.offer(request, 0))
            self.planner.allocated(request, [1, 2, 3], offers[-1])
            if offers[-1]:
                self.planner.transferred(KVConnectorOutput(finished_recving={"r"}, failed_recving={"r"}))
        self.assertEqual(offers, [48, 48, 0])
        self.store.report.assert_not_called()
        self.assertEqual([call.kwargs["begin"] for call in self.store.match.call_args_list], [True, False])

    def test_a_request_cancelled_during_its_load_saves_nothing(self):
        request = self.admit()
        self.planner.allocated(request, [1, 2, 3], self.planner.offer(request, 0))
        self.assertFalse(self.finish(request, 48, RequestStatus.FINISHED_ABORTED))
        self.planner.transferred(KVConnectorOutput(finished_recving={"r"}))
        self.assertEqual(self.planner.plan({}).saves, [])
        self.store.done.assert_called_once()

    def test_a_cancelled_prefill_keeps_its_ended_chunks_but_not_the_one_in_flight(self):
        request = self.run_prefill(self.admit(tokens=200))
        request.num_in_flight_tokens = 50
        self.assertTrue(self.finish(request, 100, RequestStatus.FINISHED_ABORTED))
        (save,) = self.planner.plan({}).saves
        self.assertEqual((save.tokens, save.block_ids), (list(range(48)), [0, 1, 2]))
        self.store.done.assert_not_called()
        self.planner.transferred(KVConnectorOutput(finished_sending={"r"}))
        self.store.done.assert_called_once()
        self.assertFalse(self.planner.holds_blocks)

    def test_piled_up_saves_fall_behind_and_then_are_dropped(self):
        requests = [self.run_prefill(self.admit(str(i), tokens=321)) for i in range(4)]
        self.assertEqual([self.finish(request, 320) for request in requests], [True, True, True, False])
        self.assertEqual([save.behind for save in self.planner.plan({}).saves], [False, True, True])
        self.assertTrue(self.store.done.call_args.kwargs["dropped"])


class Transfers(unittest.TestCase):
    def test_every_transfer_ends_once_whatever_goes_wrong(self):
        store, pages = mock.create_autospec(Store, instance=True), mock.create_autospec(HostPages, instance=True)
        pages.load.side_effect = [2 * BLOCK, BLOCK, RuntimeError("the device")]

        def fail_after_sending(*_, sent, **__):
            sent()
            raise StoreError("gone")

        store.save.side_effect = fail_after_sending
        mover = Mover(store, "rank", BLOCK, lambda: pages)
        self.addCleanup(mover.close)
        *loads, save = (Transfer(name, "", [0] * 2 * BLOCK, [1, 2]) for name in ("whole", "short", "broken", "save"))
        received, failed, sent = [], [], []
        with self.assertLogs("rekindle"):
            mover.start(Plan(loads, [save]), torch.device("cpu"))
            while len(received) < 3 or not sent:
                results = mover.results(idle=True)
                received += results.finished_recving
                failed += results.failed_recving
                sent += results.finished_sending
            mover.close()
        self.assertEqual((sorted(failed), sent), (["broken", "short"], ["save"]))
        self.assertFalse(mover.results(idle=False).finished_sending)


class Launching(unittest.TestCase):
    def obstacle(self, config, **given):
        names = "kv_transfer_config kv_offloading_size enable_cumem_allocator enable_sleep_mode hf_config_path"
        names += " model_tag model trust_remote_code revision code_revision"
        with mock.patch("vllm.transformers_utils.config.get_config", return_value=config):
            return obstacle(Namespace(**dict.fromkeys(names.split()) | given))

    def test_what_vllm_refuses_with_a_connector_starts_without_one(self):
        self.assertEqual(self.obstacle(LlamaConfig()), "")
        self.assertIn("encoder-decoder", self.obstacle(WhisperConfig()))
        self.assertIn("already", self.obstacle(LlamaConfig(), kv_offloading_size=4))
        with mock.patch.dict(os.environ, PYTORCH_CUDA_ALLOC_CONF="expandable_segments:True"):
            self.assertIn("expandable_segments", self.obstacle(LlamaConfig()))


if __name__ == "__main__":
    unittest.main()
