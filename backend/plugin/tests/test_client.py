"""The Go tests run these: RealStore against a store that they start, with TICKET open."""

import contextlib
import io
import json
import os
import socket
import struct
import tempfile
import threading
import unittest
from pathlib import Path
from unittest import mock

from rekindle_store import Announcement, Chain, DeclinedError, Store, StoreError, require_version, weights_digest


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


class Fingerprints(unittest.TestCase):
    def test_one_changed_byte_counts_and_the_folders_name_does_not(self):
        with (
            tempfile.TemporaryDirectory() as root,
            mock.patch.dict(weights_digest.__globals__, _REMEMBER_FROM_BYTES=0),
        ):
            weights = [Path(root, name, "model.safetensors") for name in "ab"]
            for file in weights:
                file.parent.mkdir()
                file.write_bytes(bytes(1 << 20))
            digest, before = weights_digest(weights[0].parent), weights[1].stat()
            self.assertEqual(weights_digest(weights[1].parent), digest)
            while weights[1].stat().st_ctime_ns == before.st_ctime_ns:
                weights[1].write_bytes(bytes(500_000) + b"\1" + bytes((1 << 20) - 500_001))
                os.utime(weights[1], ns=(before.st_atime_ns, before.st_mtime_ns))
            self.assertNotEqual(weights_digest(weights[1].parent), digest)

    def test_a_folder_without_weights_is_declined(self):
        with tempfile.TemporaryDirectory() as root, self.assertRaisesRegex(DeclinedError, "no weight files"):
            weights_digest(Path(root))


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
