"""Loads through shared memory, from a store that the Go tests start on Linux, with TICKET open."""

import os
import random
import unittest
from pathlib import Path
from unittest import mock

from rekindle_store import Chain, Store, StoreError

RING_BYTES = 32 << 20


def cut(data, size):
    return [memoryview(data)[i : i + size] for i in range(0, len(data), size)]


class Ring(unittest.TestCase):
    def setUp(self):
        self.store = Store("boot")
        self.addCleanup(self.store.close)
        self.through_ring, preadv = 0, os.preadv

        def counted(*arguments):
            size = preadv(*arguments)
            self.through_ring += size
            return size

        patch = mock.patch("os.preadv", counted)
        patch.start()
        self.addCleanup(patch.stop)

    def saved(self, count, size):
        data = random.Random(self.id()).randbytes(count * size)
        blocks, chain = cut(data, size), Chain(os.environ["TICKET"], self.id(), 1, range(count))
        self.store.save(chain, lambda wanted: ([blocks[i]] for i in wanted))
        return chain, data

    def loaded(self, chain, size, step):
        into = bytearray(size)
        with self.store.load_in_bulk(chain, 0) as download:
            for view in cut(into, step):
                download.read_into(view)
        return into

    def test_a_load_longer_than_the_ring_comes_back_in_reads_of_any_size(self):
        chain, data = self.saved(13, 3_000_001)
        self.assertGreater(len(data), RING_BYTES)
        for step in (4099, 5 << 20, len(data)):
            self.through_ring = 0
            self.assertTrue(self.loaded(chain, len(data), step) == data)
            self.assertGreaterEqual(self.through_ring, len(data))

    def test_a_snapshot_comes_through_it_too_and_leaves_no_file_open(self):
        state, chain = os.urandom(5 << 20), Chain(os.environ["TICKET"], self.id(), 16, range(20))
        self.store.save_snapshot(chain, [memoryview(state)])
        into, before = bytearray(len(state)), os.listdir("/proc/self/fd")
        with self.store.load_snapshot(chain) as download:
            download.read_into(*cut(into, 1000))
        self.assertTrue(into == state)
        self.assertGreaterEqual(self.through_ring, len(state))
        self.assertEqual(os.listdir("/proc/self/fd"), before)

    def test_a_load_of_another_size_than_was_stored_fails_and_the_next_works(self):
        chain, data = self.saved(5, 1 << 20)
        for size, complaint in ((len(data) + 1, "ended early"), (len(data) - 1, "longer")):
            with self.assertRaisesRegex(StoreError, complaint):
                self.loaded(chain, size, 1 << 20)
        self.assertTrue(self.loaded(chain, len(data), 1 << 20) == data)

    def test_a_plugin_that_cannot_read_it_gets_the_load_through_the_socket(self):
        chain, data = self.saved(5, 1 << 20)
        with mock.patch("os.preadv", side_effect=PermissionError):
            self.assertTrue(self.loaded(chain, len(data), 1 << 20) == data)

    def test_the_plugin_cannot_change_it(self):
        chain, data = self.saved(5, 1 << 20)
        with self.store.load_in_bulk(chain, 0) as download:
            self.assertRaises(OSError, os.pwrite, download._file, b"x", 0)
            self.assertRaises(OSError, os.ftruncate, download._file, 0)
            download.read_into(memoryview(bytearray(len(data))))

    def test_no_byte_of_a_damaged_block_reaches_the_plugin(self):
        size = 1 << 20
        chain, data = self.saved(8, size)
        with Path(self.store.address, "kv.db").open("r+b") as file:
            file.seek(file.read().index(data[6 * size - 64 : 6 * size]))
            file.write(b"damage")
        into = bytearray(len(data))
        with self.assertRaises(StoreError), self.store.load_in_bulk(chain, 0) as download:
            download.read_into(memoryview(into))
        self.assertGreater(self.through_ring, size)
        self.assertTrue(into[5 * size :] == bytes(3 * size))
        self.assertEqual(self.store.match(chain, have=0), 5)


if __name__ == "__main__":
    unittest.main()
