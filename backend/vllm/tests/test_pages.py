"""Tests the copying of blocks, on a GPU if there is one. It needs torch, but not vLLM."""

import io
import threading
import unittest
from unittest import mock

import torch
from rekindle_store import DeclinedError, StoreError
from rekindle_vllm.pages import NOWHERE, Column, Pages, StagedPages, by_block, open_pages

BLOCK, POOL = 16, 12
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
STRIDED = (0, 1, 3, 2, 4)


class Replay:
    """A download of the batches that it was built with."""

    def __init__(self, batches):
        self.bytes = io.BytesIO(b"".join(b"".join(view for record in batch for view in record) for batch in batches))
        self.reads = 0

    def read_into(self, *views):
        self.reads += 1
        for view in views:
            if self.bytes.readinto(view) != view.nbytes:
                raise StoreError("the stored bytes ended early")


def pool(dtype=torch.bfloat16, order=STRIDED, split=1):
    """Groups of two layers and of one, as (blocks, heads, tokens, channels) views of memory in this order."""
    shape = (3, POOL * split, 2, BLOCK // split, 8)
    with torch.inference_mode():
        stored = [shape[axis] for axis in order[:-1]] + [8 * dtype.itemsize]
        raw = torch.randint(256, stored, dtype=torch.uint8, device=DEVICE)
        tensors = raw.view(dtype).permute([order.index(axis) for axis in range(5)])
        layers = [by_block(tensor, POOL, 2 * BLOCK * 8 * dtype.itemsize) for tensor in tensors]
    if DEVICE == "cuda":
        torch.cuda.synchronize()  # as the worker waits for the step before a transfer
    return [layers[:2], layers[2:]]


class Layouts(unittest.TestCase):
    def test_blocks_move_to_other_ids_and_touch_no_other(self):
        dense = Pages if DEVICE == "cpu" else StagedPages
        orders = {(0, 1, 2, 3, 4): dense, STRIDED: StagedPages, (1, 0, 3, 2, 4): StagedPages}
        saved = [Column(0, [5, 1, 7, 3, 11]), Column(1, [2, 4, 6, 8, 10])]
        loaded = [Column(0, [NOWHERE, 9, 0, 4, 6]), Column(1, [NOWHERE, NOWHERE, 1, 3, 5])]
        cases = [(o, d, s) for o in orders for d in (torch.bfloat16, torch.float8_e4m3fn) for s in (1, 2)]
        for order, dtype, split in cases:
            for records_a_batch, reads in ((0.5, 5), (2, 3), (100, 1)):
                with self.subTest(order=order, dtype=dtype, split=split, records_a_batch=records_a_batch):
                    source, target = pool(dtype, order, split), pool(dtype, order, split)
                    want = [[layer.clone() for layer in layers] for layers in target]
                    for (group, origins), (_, ids) in zip(saved, loaded, strict=True):
                        skipped = ids.count(NOWHERE)
                        for layer, original in zip(want[group], source[group], strict=True):
                            layer[ids[skipped:]] = original[origins[skipped:]]
                    self.assertIs(type(open_pages(source)), orders[order])
                    size = int(records_a_batch * 3 * source[0][0][0].numel())
                    download = Replay(orders[order](source, size).batches(saved))
                    orders[order](target, size).read(download, loaded)
                    self.assertTrue(all(map(torch.equal, sum(target, []), sum(want, []))))
                    self.assertEqual((download.reads, download.bytes.read()), (reads, b""))

    def test_a_page_with_bytes_outside_the_tensor_is_declined(self):
        with self.assertRaises(DeclinedError):
            by_block(torch.zeros(POOL, 2, BLOCK, 8, dtype=torch.float16), POOL, 2 * BLOCK * 8 * 2 + 64)


class Overlap(unittest.TestCase):
    columns = [Column(1, [1, 2, 3])]

    def setUp(self):
        self.groups = pool()
        self.pages = StagedPages(self.groups, self.groups[1][0][0].numel())

    def test_a_batch_is_read_while_the_one_before_is_copied(self):
        download, second_read, overlapped = Replay(self.pages.batches(self.columns)), threading.Event(), []

        def read_into(view):
            download.read_into(view)
            if download.reads == 2:
                second_read.set()

        with mock.patch.object(self.pages, "_scatter", lambda *_: overlapped.append(second_read.wait(30))):
            self.pages.read(mock.Mock(read_into=read_into), self.columns)
        self.assertEqual(overlapped, [True] * 3)

    def test_a_batch_is_copied_while_the_one_before_is_sent(self):
        gathered, gather = threading.Semaphore(0), self.pages._gather
        with mock.patch.object(self.pages, "_gather", lambda *args: gathered.release() or gather(*args)):
            batches = self.pages.batches(self.columns)
            next(batches)
            self.assertEqual([gathered.acquire(timeout=30) for _ in range(2)], [True, True])
            self.assertEqual(len(list(batches)), 2)

    def test_a_failed_read_returns_only_when_no_copy_is_left_running(self):
        download, copied = Replay(self.pages.batches([Column(1, [1])])), []

        def slow_scatter(*_):
            threading.Event().wait(0.1)
            copied.append(True)

        with mock.patch.object(self.pages, "_scatter", slow_scatter), self.assertRaises(StoreError):
            self.pages.read(download, self.columns)
        self.assertEqual(copied, [True])

    def test_a_failed_copy_fails_the_read(self):
        download, failures = Replay(self.pages.batches(self.columns)), [None, None, RuntimeError("the device")]
        with mock.patch.object(self.pages, "_scatter", side_effect=failures), self.assertRaises(RuntimeError):
            self.pages.read(download, self.columns)


if __name__ == "__main__":
    unittest.main()
