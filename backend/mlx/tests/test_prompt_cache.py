"""What a prefill hands to the store and when, and what a later prompt gets back."""

import contextlib
import gc
import io
import unittest
from types import SimpleNamespace
from unittest import mock

import mlx.core as mx
from mlx.utils import tree_flatten
from rekindle_mlx.layout import Layout, members
from rekindle_mlx.model import Model
from rekindle_mlx.prefill import prefill_stops
from rekindle_mlx.prompt_cache import REPLY, StoredPromptCache
from rekindle_mlx.request_state import RequestState
from rekindle_store import Announcement, Place, Ticket
from stub import Network


class Snapshots:
    """A store that has taken the snapshots, and none of the rows yet."""

    def __init__(self):
        self.kept, self.done, self.report, self.wanted = {}, mock.Mock(), mock.Mock(), []
        self.first_token = mock.Mock()

    def add(self, job):
        self.kept[job.layout.fingerprint, tuple(job.frozen.tokens)] = b"".join(job.frozen.snapshot)

    def match(self, chain, *, have, begin, blocks, snapshot):
        lengths = range(len(chain.tokens), have, -1)
        found = (n for n in lengths if (chain.fingerprint, tuple(chain.tokens[:n])) in self.kept)
        return 0 if blocks else next(found, 0)

    def places(self, chain, *, have, fork=0, **_):
        self.fork = fork
        return [Place(at) for at in self.wanted if at > have]

    def load_snapshot(self, chain):
        stored = io.BytesIO(self.kept[chain.fingerprint, tuple(chain.tokens)])
        return contextlib.nullcontext(SimpleNamespace(read_into=stored.readinto))


class Prefills(unittest.TestCase):
    def start(self, kind, places=()):
        self.network, self.store, self.jobs = Network(kind), Snapshots(), []
        self.store.wanted = places
        saver = SimpleNamespace(add=lambda job: (self.jobs.append(job), self.store.add(job)))
        self.memory = StoredPromptCache(self.store, saver, 10)
        self.memory.model = Model("model", self.network)
        self.memory.model.learn_layout(self.network.computed([0, 0]), "weights", 0)

    def serve(self, tokens, salt="", after_step=lambda _: None, chat=None):
        request = RequestState(Ticket("id", salt), chat)
        cache = self.memory.fetch(request, tokens) or self.network.make_cache()
        at = prefill_stops(self.memory, request, tokens, cache, 50, after_step)
        self.network(mx.array([tokens[at:]]), cache)
        self.memory.keep(request, tokens, cache, REPLY)
        self.memory.finish(request)
        return request, cache

    def assert_is_cache_of(self, cache, tokens):
        def visible(layer):
            if not hasattr(layer, "keys"):
                return layer.cache
            return layer.update_and_fetch(*(mx.ones((1, 2, 2, width), mx.bfloat16) for width in (128, 64)))

        got, want = ([visible(layer) for layer in members(each)] for each in (cache, self.network.computed(tokens)))
        for (_, one), (_, other) in zip(tree_flatten(got), tree_flatten(want), strict=True):
            self.assertTrue(mx.array_equal(one, other).item())

    def test_a_snapshot_goes_to_the_saver_when_it_is_taken(self):
        self.start("sliding", [100, 200, 299])
        progress = {}
        self.serve(list(range(300)), after_step=lambda at: progress.update({at: len(self.jobs)}))
        self.assertEqual(progress, {50: 0, 100: 0, 150: 1, 200: 1, 250: 2, 299: 2})
        saves = [(len(job.frozen.tokens), bool(job.frozen.columns), job.is_last) for job in self.jobs]
        self.assertEqual(saves, [(100, False, False), (200, False, False), (299, False, False), (300, True, True)])

    def test_a_recomputation_saves_its_places_and_what_it_has_when_it_is_stopped(self):
        tokens = list(range(300))
        for kind in ("sliding", "hybrid", "recurrent"):
            with self.subTest(kind):
                self.start(kind, [100, 250, 300])
                self.memory.model.new_cache = self.network.make_cache
                self.store.progress = lambda _id, _start, at: at < 140
                self.memory.run_errand(Ticket("id", errand="recompute", ahead=64), tokens)
                self.assertEqual([len(job.frozen.tokens) for job in self.jobs], [100, 164])
                self.store.progress = lambda *_: True
                self.memory.run_errand(Ticket("id", errand="recompute", ahead=64), tokens)
                self.assertEqual(len(self.memory), 0)
                self.assertEqual([len(job.frozen.tokens) for job in self.jobs[-2:]], [250, 300])
                self.assertFalse([call for call in self.store.report.call_args_list if "failed" in call.kwargs])
                whole = self.memory.model.layouts[0].freeze(tokens, self.network.computed(tokens))
                for got, want in zip(self.jobs[-1].frozen.columns, whole.columns, strict=True):
                    self.assertTrue(mx.array_equal(got, want).item())
                if kind == "recurrent":
                    self.assert_is_cache_of(self.memory.fetch(RequestState(Ticket("id")), [*tokens, 7]), tokens)

    def prewarm(self, tokens):
        with mock.patch.object(self.memory, "_from_store", return_value=(self.network.computed(tokens), len(tokens))):
            self.memory.run_errand(Ticket("id", errand="prewarm"), tokens)

    def test_only_a_prompt_that_goes_on_from_a_prewarmed_entry_takes_it_over(self):
        stored = list(range(300))
        for name, tokens, can_batch, entries in (
            ("the next turn", [*stored, 7, 7], False, 0),
            ("the same prompt, without its reply", stored[:-2], False, 0),
            ("another conversation", [*stored[:200], 7], False, 1),
            ("beside other requests", [*stored, 7, 7], True, 1),
        ):
            with self.subTest(name):
                self.start("dense")
                self.prewarm(stored)
                self.memory.model.can_batch = can_batch
                request = RequestState(Ticket("id"))
                cache = self.memory.fetch(request, tokens)
                self.assertEqual((len(self.memory), bool(self.memory.nbytes)), (entries, bool(entries)))
                self.assert_is_cache_of(cache, tokens[: request.cached_tokens])

    def test_a_prompt_leaves_the_entry_of_an_earlier_reply_in_memory(self):
        self.start("dense")
        self.prewarm([7] * 100)
        self.serve(list(range(300)))
        self.memory.fetch(RequestState(Ticket("id")), list(range(310)))
        self.assertEqual(len(self.memory), 2)

    def test_a_prompt_takes_the_memory_of_its_rows_once(self):
        for kind in ("sliding", "hybrid", "hybrid in a list"):
            with self.subTest(kind):
                self.start(kind, [2000, 4000, 7999])
                tokens, used = list(range(8000)), []
                chat = SimpleNamespace(system_end=lambda _: 100, last_message_end=lambda _: 7990)
                gc.collect()
                before = mx.get_active_memory()

                def note(_, used=used):
                    used.append(mx.get_active_memory())

                _, cache = self.serve(tokens, after_step=note, chat=chat)
                note(0)
                self.assertEqual(len(self.memory), 3)
                self.assertLess(max(used) - before, 1.15 * sum(layer.nbytes for layer in cache))

    def test_entries_that_took_their_rows_from_the_reply_go_on_rightly(self):
        for kind in ("sliding", "hybrid", "recurrent", "hybrid in a list"):
            with self.subTest(kind):
                self.start(kind)
                chat = SimpleNamespace(system_end=lambda _: 70, last_message_end=lambda _: 1990)
                self.serve(list(range(2000)), chat=chat)
                for shared in (1990, 70, 1990, 2000):
                    tokens = [*range(shared), len(self.jobs), 1]
                    request, cache = self.serve(tokens)
                    self.assertEqual(request.cached_tokens, shared)
                    self.assert_is_cache_of(cache, tokens)

    def test_a_short_entry_does_not_keep_a_long_replys_rows_alive(self):
        self.start("hybrid")
        gc.collect()
        before = mx.get_active_memory()
        self.serve(list(range(8000)), chat=SimpleNamespace(system_end=lambda _: 100, last_message_end=lambda _: 7990))
        self.jobs.clear()
        self.memory.trim_to(n_sequences=1)
        gc.collect()
        self.assertLess(mx.get_active_memory() - before, 2 * self.memory.nbytes)

    def test_a_long_prefill_leaves_the_system_prompts_state_to_the_store_if_that_takes_it(self):
        for kind in ("sliding", "hybrid", "recurrent", "hybrid in a list"):
            for places, length, is_held in (([100], 8300, False), ([], 8300, True), ([100], 300, True)):
                with self.subTest(kind, places=places, length=length):
                    self.start(kind, places)
                    chat = SimpleNamespace(system_end=lambda _: 100, last_message_end=lambda _: 1 << 30)
                    self.serve(list(range(length)), chat=chat)
                    self.assertEqual(len(self.memory), 3 if is_held else 2)
                    self.assertEqual(any(job.buffered() for job in self.jobs), not is_held)
                    tokens = [*range(100), 1, 1]
                    request, cache = self.serve(tokens)
                    self.assertEqual(request.cached_tokens, 100)
                    self.assert_is_cache_of(cache, tokens)

    def test_a_snapshot_that_is_dropped_or_fails_is_counted(self):
        self.start("hybrid", [100, 200])
        self.serve(list(range(300)))
        self.jobs[0].done(dropped=True)
        self.jobs[1].done(failed="no room")
        self.jobs[2].done()
        self.store.report.assert_called_once_with("id", failed="no room")
        self.assertTrue(self.store.done.call_args.kwargs["dropped"])

    def test_a_second_question_needs_only_the_snapshot_and_marks_the_fork(self):
        document = list(range(280))
        for kind in ("hybrid", "sliding", "hybrid in a list"):
            with self.subTest(kind):
                self.start(kind, [150])
                first, second = document + [1] * 20, document + [2] * 20
                self.serve(first)
                request, cache = self.serve(second)
                self.assertEqual((request.cached_tokens, self.store.fork), (150, 280))
                self.assert_is_cache_of(cache, second)
                # The entry that lent its rows is as it was.
                request, cache = self.serve([*first, 3])
                self.assertEqual(request.cached_tokens, 300)
                self.assert_is_cache_of(cache, [*first, 3])

    def test_another_salt_lends_no_rows_and_shows_no_fork(self):
        self.start("hybrid", [150])
        self.serve(list(range(300)))
        self.memory.fetch(RequestState(Ticket("id")), [*range(280), 1, 1])
        request, _ = self.serve([*range(280), 2, 2], salt="other")
        self.assertEqual((request.cached_tokens, self.store.fork), (0, 0))

    def test_a_prompt_forks_from_one_that_is_still_being_computed(self):
        self.start("hybrid")
        running = RequestState(Ticket("id"))
        self.memory.fetch(running, [*range(280), 1, 1])
        self.serve([*range(280), 2, 2])
        self.assertEqual(self.store.fork, 280)

    def test_a_list_that_the_first_release_stored_whole_is_restored_and_saved_as_blocks(self):
        tokens = list(range(200))
        for kind in ("two tables", "hybrid in a list"):
            with self.subTest(kind):
                self.start(kind)
                released = Layout(self.network.computed([0, 0]), "weights", 0, open_lists=False)
                frozen = released.freeze(tokens[:150], self.network.computed(tokens[:150]))
                self.store.add(SimpleNamespace(layout=released, frozen=frozen))
                request, cache = self.serve(tokens)
                self.assertEqual(request.cached_tokens, 150)
                self.assertTrue(self.jobs[-1].frozen.columns)
                self.assert_is_cache_of(cache, tokens)
                self.assertIn(released.fingerprint, self.memory.model.announced(Announcement("mlx", "")).fingerprints)


if __name__ == "__main__":
    unittest.main()
