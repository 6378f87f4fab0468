"""The Go tests run these: RealStore against a store that they start, with TICKET open."""

import contextlib
import io
import itertools
import json
import os
import pickle
import socket
import struct
import tempfile
import threading
import time
import unittest
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from pathlib import Path
from unittest import mock

from rekindle_store import (
    Announcement,
    Chain,
    DeclinedError,
    Identity,
    Lifecycle,
    Place,
    Store,
    StoreError,
    require_version,
    weights_digest,
    with_lineage,
)


@contextlib.contextmanager
def counting(method):
    calls, real = [], getattr(socket.socket, method)
    with mock.patch.object(socket.socket, method, lambda *args: calls.append(1) or real(*args)):
        yield calls


class RealStore(unittest.TestCase):
    def setUp(self):
        self.store = Store("boot")
        self.addCleanup(self.store.close)

    def chain(self, tokens):
        return Chain(os.environ["TICKET"], self.id(), 16, list(range(tokens)))

    def test_blocks_of_more_pieces_than_one_system_call_takes_come_back(self):
        blocks = [os.urandom(3000 * 1000) for _ in range(3)]

        def pieces(data):
            return [memoryview(data)[i : i + 1000] for i in range(0, len(data), 1000)]

        self.store.save(self.chain(40), lambda wanted: (pieces(blocks[i]) for i in wanted))
        self.assertEqual(self.store.match(self.chain(35), have=0), 35)
        into = [bytearray(len(block)) for block in blocks]
        came = list(self.store.load(self.chain(35), 0, lambda block: pieces(into[block.index])))
        self.assertEqual([(block.tokens, block.used) for block in came], [(16, 16), (16, 16), (8, 3)])
        self.assertTrue(into == blocks)

    def test_a_block_of_another_size_is_refused_and_the_next_call_works(self):
        self.store.save(self.chain(32), lambda wanted: ([memoryview(b"1234")] for _ in wanted))
        with self.assertRaisesRegex(StoreError, "size"):
            list(self.store.load(self.chain(32), 0, lambda _: [memoryview(bytearray(3))]))
        self.assertEqual(self.store.match(self.chain(32), have=0), 32)

    def test_a_snapshot_holds_at_its_own_position_only(self):
        state = os.urandom(20 << 20)
        self.store.save_snapshot(self.chain(37), [memoryview(state)])
        offers = [self.store.match(self.chain(n), have=0, blocks=False, snapshot=True) for n in (36, 37, 90)]
        self.assertEqual(offers, [0, 37, 37])
        into = bytearray(len(state))
        with self.store.load_snapshot(self.chain(37)) as download:
            download.read_into(memoryview(into)[:5])
            download.read_into(memoryview(into)[5:])
        self.assertTrue(into == state)
        with self.assertRaisesRegex(StoreError, "longer"), self.store.load_snapshot(self.chain(37)) as download:
            download.read_into(memoryview(into)[:5])

    def test_blocks_move_in_batches_and_come_back_as_one_run(self):
        blocks = [os.urandom(1000) for _ in range(64)]
        with counting("sendmsg") as calls:
            self.store.save_in_bulk(self.chain(1024), lambda wanted: iter([[[memoryview(blocks[i])] for i in wanted]]))
        self.assertEqual(len(calls), 3)  # hello, the call, the blocks
        into = [bytearray(1000) for _ in blocks[1:]]
        with counting("recvmsg_into") as calls, self.store.load_in_bulk(self.chain(1024), 1) as download:
            download.read_into(*map(memoryview, into))
        self.assertEqual(len(calls), 5)  # the lengths and header of two frames, and the blocks
        self.assertTrue(into == blocks[1:])
        with self.assertRaisesRegex(StoreError, "no such"), self.store.load_in_bulk(self.chain(1040), 0) as download:
            download.read_into(memoryview(into[0]))

    def test_places_are_found_again_and_only_in_their_own_variant(self):
        prompt = replace(self.chain(700), variant="adapter")
        places = self.store.places(prompt, have=0, system_end=300, last_message_end=690)
        self.assertEqual(places, [Place(300, lasting=True), Place(690)])
        for place in places:
            chain = replace(prompt, tokens=prompt.tokens[: place.at])
            self.store.save_snapshot(chain, [memoryview(b"state")], lasting=place.lasting)
        asked = (prompt, replace(prompt, tokens=prompt.tokens[:500]), self.chain(700))
        self.assertEqual([self.store.match(each, have=0, blocks=False, snapshot=True) for each in asked], [690, 300, 0])


def frame(header):
    text = json.dumps(header).encode()
    return struct.pack("<IQ", len(text), 0) + text


class BadStores(unittest.TestCase):
    chain = Chain("id", "weights", 16, [1, 2, 3])

    def setUp(self):
        folder = tempfile.TemporaryDirectory(dir="/tmp")
        self.addCleanup(folder.cleanup)
        self.path = os.path.join(folder.name, "plugin.sock")
        self.store = Store("boot", folder.name)
        self.addCleanup(self.store.close)

    def listen(self):
        listener = socket.socket(socket.AF_UNIX)
        self.addCleanup(listener.close)
        listener.settimeout(30)
        listener.bind(self.path)
        listener.listen()
        return listener

    def answer(self, listener, reply):
        def run():
            connection, _ = listener.accept()
            with connection:
                connection.recv(1 << 16)
                connection.sendall(reply)
                connection.shutdown(socket.SHUT_WR)
                with contextlib.suppress(OSError):
                    connection.recv(1 << 16)

        thread = threading.Thread(target=run)
        thread.start()
        self.addCleanup(thread.join)

    def test_an_absent_store_is_a_store_error_and_reports_never_raise(self):
        for store in (self.store, Store("boot", "tcp://127.0.0.1"), Store("boot", "tcp://127.0.0.1:x")):
            with self.assertRaisesRegex(StoreError, "cannot reach"):
                store.match(self.chain, have=0)
            self.assertEqual(store.places(self.chain, have=0), [])
            store.report("id")
            store.done("id")

    def test_garbage_and_cut_replies_are_store_errors(self):
        listener = self.listen()
        for reply in (b"", b"HTTP/1.1 400 Bad Request\r\n\r\n", frame([]), frame({"op": "hello"})[:-1]):
            self.answer(listener, reply)
            with self.assertRaises(StoreError):
                self.store.match(self.chain, have=0)

    def test_a_hung_store_costs_one_timeout(self):
        self.listen()
        with mock.patch("rekindle_store.client._CALL_TIMEOUT", 0.05):
            for complaint in ("in time", "a moment ago"):
                with self.assertRaisesRegex(StoreError, complaint):
                    self.store.match(self.chain, have=0)

    def test_the_plugin_announces_itself_to_a_store_that_starts_later_and_restarts(self):
        self.store.announce(Announcement("engine", "boot", fingerprints=["weights"]))
        listener = self.listen()
        for _ in range(2):
            connection, _ = listener.accept()
            with connection:
                self.assertIn(b'"hello"', connection.recv(1 << 16))
                connection.sendall(frame({"op": "hello"}))
                self.assertIn(b'"fingerprints": ["weights"]', connection.recv(1 << 16))
        listener.close()


def lineage_of(root, embedding, *, norm=1.5, packed=False):
    """The identity of a folder with one row of 8 values that count: as float32, or in MLX's 4 bits beside bfloat16."""
    tensors = {
        "model.norm.weight": ("F32", [8], struct.pack("<f", norm) * 8),
        "model.embed_tokens.weight": ("F32", [1, 8], struct.pack("<8f", *embedding)),
    }
    if packed:
        nibbles = sum(round(2 * value + 8) << 4 * i for i, value in enumerate(embedding))
        tensors = {
            "model.norm.weight": ("BF16", [8], struct.pack("<f", norm)[2:] * 8),
            "model.embed_tokens.weight": ("U32", [1, 1], struct.pack("<I", nibbles)),
            "model.embed_tokens.scales": ("F16", [1, 1], struct.pack("<e", 0.5)),
            "model.embed_tokens.biases": ("F16", [1, 1], struct.pack("<e", -4)),
        }
    head, data = {}, b""
    for name, (dtype, shape, raw) in tensors.items():
        head[name] = {"dtype": dtype, "shape": shape, "data_offsets": [len(data), len(data := data + raw)]}
    text = json.dumps(head).encode()
    (root / "model.safetensors").write_bytes(struct.pack("<Q", len(text)) + text + data)
    (root / "config.json").write_text(json.dumps({"model_type": "llama", "quantized": packed}))
    (root / "tokenizer.json").write_text(json.dumps({"model": {"vocab": {"a": 0}}}, indent=packed))
    return with_lineage(Identity(), root, "the files")


class Fingerprints(unittest.TestCase):
    def test_a_quantization_keeps_its_lineage_and_training_does_not(self):
        row = [-4, -1.5, 0, 0.5, 1, 2, 3, 3.5]
        with tempfile.TemporaryDirectory() as name:
            root = Path(name)
            first = lineage_of(root, row)
            self.assertEqual(first.likeness[0].values, row)
            self.assertEqual(lineage_of(root, row, packed=True), first)
            self.assertNotEqual(lineage_of(root, row, norm=1.52).lineage, first.lineage)
            whole = (root / "model.safetensors").read_bytes()
            for size in range(len(whole) - 32):
                (root / "model.safetensors").write_bytes(whole[:size])
                self.assertEqual(with_lineage(Identity(), root, "the files").lineage, "the files")

    def test_one_changed_byte_counts_and_the_folders_name_does_not(self):
        with (
            tempfile.TemporaryDirectory() as root,
            mock.patch.dict(weights_digest.__globals__, _REMEMBER_FROM_BYTES=0),
        ):
            weights = [Path(root, name, "model.safetensors") for name in "ab"]
            for file in weights:
                file.parent.mkdir()
                file.write_bytes(bytes(1 << 20))
            time.sleep(0.1)  # a file that was written this instant is not remembered
            digest, before = weights_digest(weights[0].parent), weights[1].stat()
            self.assertEqual(weights_digest(weights[1].parent), digest)
            while weights[1].stat().st_ctime_ns == before.st_ctime_ns:
                weights[1].write_bytes(bytes(500_000) + b"\1" + bytes((1 << 20) - 500_001))
                os.utime(weights[1], ns=(before.st_atime_ns, before.st_mtime_ns))
            time.sleep(0.1)
            self.assertNotEqual(weights_digest(weights[1].parent), digest)

    def test_ranks_that_start_together_read_the_weights_once_and_a_later_start_never(self):
        def slowly(file):
            time.sleep(0.1)  # so that the others arrive meanwhile
            return real(file)

        real = weights_digest.__globals__["_sha256"]
        read = mock.Mock(side_effect=slowly)
        with (
            tempfile.TemporaryDirectory() as root,
            mock.patch.dict(weights_digest.__globals__, _sha256=read, _CLOCK_TICK=0),
            ThreadPoolExecutor(4) as ranks,
        ):
            Path(root, "model.safetensors").write_bytes(bytes(1 << 20))
            digests = {*ranks.map(weights_digest, [Path(root)] * 4), weights_digest(Path(root))}
        self.assertEqual((len(digests), read.call_count), (1, 1))

    def test_a_folder_without_weights_is_declined(self):
        with tempfile.TemporaryDirectory() as root, self.assertRaisesRegex(DeclinedError, "no weight files"):
            weights_digest(Path(root))


class Lifecycles(unittest.TestCase):
    def test_done_is_sent_once_after_the_request_and_its_saves_in_any_order(self):
        for order in itertools.permutations(range(3)):
            request, done = Lifecycle(), mock.Mock()
            self.assertEqual([request.begin(done), request.begin(done)], [True, False])
            with mock.patch("time.monotonic", side_effect=[10, 12]):
                request.start_prefill(300)
                request.note_token()
                request.note_token()
            request.start_save()
            request.start_save()
            ends = [request.finish, partial(request.end_save, dropped=True), partial(request.end_save, failed="why")]
            for i in order:
                done.assert_not_called()
                ends[i]()
            request.finish()
            done.assert_called_once_with(prefilled=300, seconds=2, dropped=True, failed="why")

    def test_the_first_token_is_told_once_with_the_time_of_the_last_try_at_the_prefill(self):
        request, tell = Lifecycle(), mock.Mock()
        with mock.patch("time.monotonic", side_effect=[5, 10, 12]):
            request.start_prefill(100, tell)
            request.start_prefill(300)
            request.note_token()
            request.note_token()
        tell.assert_called_once_with(12, 2)

    def test_a_request_that_is_cancelled_in_its_prefill_gives_no_rate(self):
        request, done = Lifecycle(), mock.Mock()
        request.begin(done)
        request.start_prefill(300)
        request.finish()
        done.assert_called_once_with(prefilled=300, seconds=0, dropped=False, failed="")

    def test_a_new_request_can_be_sent_to_another_rank(self):
        self.assertFalse(pickle.loads(pickle.dumps(Lifecycle())).is_open)


class Versions(unittest.TestCase):
    def test_an_old_version_is_refused_and_a_new_one_is_named(self):
        with mock.patch("importlib.metadata.version", side_effect=["0.9.2", "0.33.0+cpu", "1.0.0rc1"]):
            with self.assertRaisesRegex(DeclinedError, r"engine 0\.9\.2 is not supported.*0\.32 to 0\.35"):
                require_version("engine", (0, 32), (0, 35))
            for complaint in (r"\A\Z", r"engine 1\.0\.0rc1 is not supported"):
                with contextlib.redirect_stderr(io.StringIO()) as said:
                    require_version("engine", (0, 32), (0, 35))
                self.assertRegex(said.getvalue(), complaint)


if __name__ == "__main__":
    unittest.main()
