"""The formats on disk, in the types that Apple silicon uses, and the bound on queued saves."""

import contextlib
import io
import random
import threading
import unittest
import weakref
from concurrent.futures import ThreadPoolExecutor
from copy import deepcopy
from types import SimpleNamespace
from unittest import mock

import mlx.core as mx
from mlx.utils import tree_map
from mlx_lm.models.cache import ArraysCache, CacheList, ChunkedKVCache, KVCache, PromptTrie, RotatingKVCache
from rekindle_mlx.chat import Chat
from rekindle_mlx.layout import Frozen, Layout, members
from rekindle_mlx.prompt_cache import REPLY, StoredPromptCache
from rekindle_mlx.request_state import RequestState
from rekindle_mlx.saver import Job, Saver
from rekindle_mlx.trie import Trie
from rekindle_store import Block, DeclinedError, Store, StoreError
from stub import Network


def filled(layer, tokens, dtype, width=64):
    layer.update_and_fetch(*(mx.random.normal((1, 2, tokens, w)).astype(dtype) for w in (width, 64)))
    return layer


def rows(layer):
    return tree_map(lambda array: array[:, :, : layer.offset], (layer.keys, layer.values))


class Replay:
    """A store that holds one cache."""

    def __init__(self, layout, tokens, cache):
        self.tokens, frozen = tokens, layout.freeze(list(range(tokens)), cache)
        self.blocks = [b"".join(payload) for payload in layout.payloads(frozen, range(-(-tokens // 64)))]
        self.snapshot, self.read = b"".join(frozen.snapshot), []

    def load(self, chain, first, place):
        for index in range(first, min(len(self.blocks), -(-len(chain.tokens) // 64))):
            block = Block(index, min(64, self.tokens - 64 * index), min(64, len(chain.tokens) - 64 * index))
            place(block)[0][:] = self.blocks[index]
            self.read.append(index)
            yield block

    @contextlib.contextmanager
    def load_in_bulk(self, chain, first):
        indexes = range(first, len(chain.tokens) // 64)
        stored = io.BytesIO(b"".join(self.blocks[first : indexes.stop]))
        yield SimpleNamespace(read_into=lambda *views: [stored.readinto(view) for view in views])
        if indexes.stop > len(self.blocks):
            raise StoreError("the store closed the connection")
        self.read += indexes

    def load_snapshot(self, chain):
        return contextlib.nullcontext(SimpleNamespace(read_into=io.BytesIO(self.snapshot).readinto))


class Formats(unittest.TestCase):
    def setUp(self):
        mx.random.seed(1)

    def assert_same(self, got, want):
        if isinstance(want, mx.array):
            self.assertEqual(got.dtype, want.dtype)
            self.assertTrue(mx.array_equal(got, want).item())
        elif isinstance(want, list | tuple):
            for pair in zip(got, want, strict=True):
                self.assert_same(*pair)
        else:
            self.assertEqual(got, want)

    def test_lossless_blocks_come_back_trimmed_and_joined_to_what_memory_has(self):
        for dtype in (mx.bfloat16, mx.float16, mx.float32):
            for live_bits in (0, 4):
                cache = [filled(KVCache(), 200, dtype, width=128) for _ in range(2)]
                cache = [layer.to_quantized(bits=live_bits) if live_bits else layer for layer in cache]
                layout = Layout(cache, "weights", 0)
                store = Replay(layout, 200, cache)
                loaded, length = layout.load(store, "", range(195), cache, 70)
                self.assertEqual((length, store.read), (195, [1, 2, 3]))
                for got, want in zip(loaded, cache, strict=True):
                    want.trim(5)
                    self.assert_same(rows(got), rows(want))

    def test_a_damaged_block_costs_only_the_tokens_from_there_on(self):
        cache = [filled(KVCache(), 300, mx.float16)]
        layout = Layout(cache, "weights", 0)
        store = Replay(layout, 300, cache)
        del store.blocks[2:]
        (loaded,), length = layout.load(store, "", range(300), None, 0)
        cache[0].trim(300 - 128)
        self.assertEqual(length, 128)
        self.assert_same(rows(loaded), rows(cache[0]))

    def test_a_restored_cache_takes_more_tokens_without_growing(self):
        cache = [filled(KVCache(), 256, mx.float16)]
        layout = Layout(cache, "weights", 0)
        (loaded,), _ = layout.load(Replay(layout, 256, cache), "", range(256), None, 0)
        size, new = loaded.nbytes, mx.random.normal((1, 2, 20, 64)).astype(mx.float16)
        self.assert_same(loaded.update_and_fetch(new, new), cache[0].update_and_fetch(new, new))
        self.assertEqual(loaded.nbytes, size)

    def test_q4_takes_under_three_tenths_of_float16_and_q8_stays_close(self):
        for dtype, width in ((mx.bfloat16, 128), (mx.float32, 80)):
            for bits, share, error in ((4, 0.3, 0.12), (8, 0.54, 0.01)):
                cache = [filled(KVCache(), 201, dtype, width) for _ in range(2)]
                layout = Layout(cache, "weights", bits)
                store = Replay(layout, 201, cache)
                self.assertLessEqual(sum(map(len, store.blocks)), share * 2 * 2 * 201 * (width + 64) * 2)
                loaded, _ = layout.load(store, "", range(201), None, 0)
                for got, want in zip(rows(loaded[1]), rows(cache[1]), strict=True):
                    self.assertEqual(got.dtype, dtype)
                    self.assertLess((got - want).astype(mx.float32).abs().mean().item(), error)

    def test_each_disk_type_has_its_own_fingerprint(self):
        cache = [filled(KVCache(), 2, mx.float16)]
        self.assertEqual(len({Layout(cache, "weights", bits).fingerprint for bits in (0, 4, 8)}), 3)

    def test_values_past_float16_are_not_stored_quantized(self):
        cache = [filled(KVCache(), 64, mx.float32)]
        cache[0].keys *= 1e6
        with self.assertRaises(OverflowError):
            Replay(Layout(cache, "weights", 4), 64, cache)

    def test_a_snapshot_holds_the_layers_that_cannot_be_cut_and_needs_every_block(self):
        recurrent = ArraysCache(3)
        recurrent.cache = [mx.random.normal((2, 3, 5)).astype(mx.bfloat16)[1:, :, 1:], None, mx.zeros((1, 0))]
        window = filled(RotatingKVCache(32), 100, mx.bfloat16)
        cache = [recurrent, filled(KVCache(), 100, mx.bfloat16), window, CacheList(recurrent, window)]
        layout = Layout(cache, "weights", 0)
        store = Replay(layout, 100, cache)
        loaded, _ = layout.load(store, "", range(100), None, 0)
        for i in (0, 3):
            self.assert_same(loaded[i].state, cache[i].state)
        store.blocks.pop()
        self.assertIsNone(layout.load(store, "", range(100), None, 0))

    def test_a_window_is_stored_without_the_rows_that_left_it_and_goes_on_as_before(self):
        for keep in (0, 4):
            for steps in ((20,), (500,), (500, 3), (500, 1, 1)):
                window = RotatingKVCache(32, keep)
                for tokens in steps:
                    filled(window, tokens, mx.float16)
                cache = [window, filled(KVCache(), sum(steps), mx.float16)]
                layout = Layout(cache, "weights", 0)
                store = Replay(layout, sum(steps), cache)
                self.assertLess(len(store.snapshot), 33 * 2 * 2 * 64 * 2)
                for tokens in (1, 5):
                    (loaded, _), _ = layout.load(store, "", range(sum(steps)), None, 0)
                    new = mx.random.normal((1, 2, tokens, 64)).astype(mx.float16)
                    self.assert_same(loaded.update_and_fetch(new, new), deepcopy(window).update_and_fetch(new, new))

    def test_the_saver_quantizes_without_using_or_changing_the_default_stream(self):
        cache = [filled(KVCache(), 100, mx.bfloat16)]
        layout = Layout(cache, "weights", 4)
        frozen, foreign = layout.freeze(list(range(100)), cache), mx.new_stream(mx.cpu)

        def save():
            mx.set_default_stream(foreign)  # another thread's, so any operation on it fails
            with self.assertRaises(RuntimeError):
                mx.eval(mx.ones(2) + 1)
            with mock.patch.object(mx, "stream", side_effect=AssertionError):
                return [b"".join(payload) for payload in layout.payloads(frozen, range(2))]

        with ThreadPoolExecutor(1) as saver:
            self.assertEqual(saver.submit(save).result(), Replay(layout, 100, cache).blocks)

    def test_the_members_of_a_list_go_into_blocks_and_come_back_at_any_length(self):
        for indexer_width in (64, 0):  # its values, in mlx-lm 0.32 and in 0.31
            indexer = KVCache()
            indexer.update_and_fetch(mx.random.normal((1, 1, 200, 64)), mx.zeros((1, 1, 200, indexer_width)))
            cache = [CacheList(filled(KVCache(), 200, mx.bfloat16, 128), indexer), filled(KVCache(), 200, mx.bfloat16)]
            layout = Layout(cache, "weights", 0)
            store = Replay(layout, 200, cache)
            self.assertEqual((layout.has_snapshots, store.snapshot), (False, b""))
            loaded, _ = layout.load(store, "", range(150), cache, 70)
            self.assertEqual((list(map(type, loaded)), store.read), ([CacheList, KVCache], [1, 2]))
            for got, want in zip(members(loaded), members(cache), strict=True):
                want.trim(50)
                self.assert_same(rows(got), rows(want))

    def test_a_list_of_state_and_rows_has_only_its_state_in_the_snapshot(self):
        network = Network("hybrid in a list")
        cache = network.computed(list(range(200)))
        layout = Layout(cache, "weights", 0)
        store = Replay(layout, 200, cache)
        self.assertLess(len(store.snapshot), 400)
        loaded, _ = layout.load(store, "", range(200), None, 0)
        for got, want in zip(loaded, cache, strict=True):
            self.assert_same((got[0].cache, rows(got[1])), (want[0].cache, rows(want[1])))

    def test_a_snapshots_size_is_known_from_a_cache_of_two_tokens(self):
        for kind in ("dense", "sliding", "hybrid", "recurrent", "chunked", "hybrid in a list"):
            network = Network(kind)
            layout = Layout(network.computed([0, 0]), "weights", 0)
            arrays = layout.freeze(list(range(256)), network.computed(list(range(256)))).snapshot[1:]
            self.assertEqual(layout.state_bytes(256), sum(part.nbytes for part in arrays), kind)

    def test_a_models_own_cache_class_is_declined(self):
        class Custom(KVCache):
            pass

        with self.assertRaises(DeclinedError):
            Layout([filled(Custom(), 2, mx.float16)], "weights", 0)


class Chats(unittest.TestCase):
    def test_the_ends_are_found_in_a_template_that_rewrites_past_replies(self):
        def render(messages, tools):
            text = "".join(f"<{each['role']}>{each['content']}." for each in messages)
            return list(f"{tools or ''}{text}<assistant><think>".encode())

        system, result = {"role": "system", "content": "be brief"}, {"role": "tool", "content": "42"}
        cases = ([system], "[f]", "[f]<system>be brief.<user>"), ([], "[f]", "[f]<user>"), ([], None, "")
        for lead, tools, shared in cases:
            chat = Chat([*lead, {"role": "user", "content": "hi"}, result], tools, render)
            prompt = render(chat.messages, tools)
            self.assertEqual(bytes(prompt[: chat.system_end(prompt)]).decode(), shared)
            self.assertEqual(bytes(prompt[chat.last_message_end(prompt) :]), b"<think>")


class Memory(unittest.TestCase):
    def test_the_trie_finds_what_mlx_lms_own_does(self):
        for seed in range(50):
            draw, tries, held = random.Random(seed), (Trie(), PromptTrie()), set()
            for _ in range(60):
                tokens = draw.choices(range(3), k=draw.randint(0, 7))
                self.assertEqual(*(trie.search("model", tokens) for trie in tries))
                if tuple(tokens) in held:
                    held.remove(tuple(tokens))
                    for trie in tries:
                        trie.pop("model", tokens)
                elif tokens:
                    held.add(tuple(tokens))
                    for trie in tries:
                        trie.add("model", tokens, "cache")

    def test_chunked_attention_is_cut_back_only_as_far_as_it_has_its_rows(self):
        layer = filled(ChunkedKVCache(300), 1024, mx.float16)
        layer.maybe_trim_front()  # which leaves the rows from 724 on
        memory = StoredPromptCache(mock.Mock(), mock.Mock(), 4)
        memory.keep(RequestState(None), list(range(1024)), [layer], REPLY)
        for shared, want in ((1000, 1000), (900, 900), (800, 0), (100, 0)):
            request = RequestState(None)
            cache = memory.fetch(request, [*range(shared), 0])
            self.assertEqual((request.cached_tokens, cache[0].offset if cache else 0), (want, want))


class Queueing(unittest.TestCase):
    def outcomes(self, *jobs):
        """Queues the jobs while the store is busy with another, and tells what became of each."""
        store, began, release = mock.create_autospec(Store, instance=True), threading.Event(), threading.Event()
        store.save.side_effect = lambda *_, **__: (began.set(), release.wait(30))
        saver = Saver(store)
        saver.add(self.job(0))
        began.wait(30)
        for job in jobs:
            saver.add(job)
        release.set()
        saver.close()
        for job in jobs:
            job.done.assert_called_once()
        return ["dropped" if job.done.call_args.kwargs["dropped"] else "saved" for job in jobs]

    def job(self, mib, owner=None, **options):
        part = [SimpleNamespace(nbytes=mib << 20)]
        frozen = Frozen([1], part, []) if options.get("is_last", True) else Frozen([1], [], part)
        return Job("id", mock.Mock(), frozen, owner and weakref.ref(owner), mock.Mock(), **options)

    def test_only_arrays_that_the_engine_let_go_count_against_the_bound(self):
        held = KVCache()
        jobs = [self.job(100, held if i < 2 else KVCache()) for i in range(5)]
        self.assertEqual(self.outcomes(*jobs), ["saved", "saved", "dropped", "saved", "saved"])

    def test_one_save_larger_than_the_bound_is_made(self):
        held = KVCache()
        self.assertEqual(self.outcomes(self.job(1024, is_last=False), self.job(1024, held)), ["saved", "saved"])

    def test_a_slow_store_costs_the_snapshots_of_least_value(self):
        jobs = [self.job(416, is_last=False, lasting=i == 1) for i in range(4)]
        self.assertEqual(self.outcomes(*jobs), ["dropped", "saved", "dropped", "dropped"])

    def test_behind_eight_requests_only_lasting_snapshots_are_saved(self):
        for requests, want in ((7, ["saved", "saved"]), (8, ["dropped", "saved"])):
            jobs = [self.job(1, is_last=False, lasting=i == 1) for i in range(10)]
            self.assertEqual(self.outcomes(*jobs, *(self.job(1) for _ in range(requests)))[:2], want)


if __name__ == "__main__":
    unittest.main()
