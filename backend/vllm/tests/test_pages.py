"""Tests the copying of blocks, on a GPU if there is one. It needs torch, but not vLLM."""

import unittest

import torch
from rekindle_store import Block, Chain, DeclinedError
from rekindle_vllm.pages import HostPages, StagedPages, open_pages

BLOCK = 16
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


class Replay:
    """A store that gives back the payloads that it was built with."""

    def __init__(self, payloads):
        self.payloads = [b"".join(payload) for payload in payloads]

    def load(self, chain, first, place):
        for index in range(first, len(self.payloads)):
            block, at = Block(index, BLOCK, BLOCK), 0
            for view in place(block):
                view[:] = self.payloads[index][at : at + view.nbytes]
                at += view.nbytes
            yield block


class Layouts(unittest.TestCase):
    def pool(self, dtype, order, split):
        """Three layers of 12 blocks, as (blocks, heads, tokens, channels) views of memory in this order."""
        shape = (3, 12 * split, 2, BLOCK // split, 8)
        with torch.inference_mode():
            stored = [shape[axis] for axis in order[:-1]] + [8 * dtype.itemsize]
            raw = torch.randint(256, stored, dtype=torch.uint8, device=DEVICE)
            return list(raw.view(dtype).permute([order.index(axis) for axis in range(5)]))

    def test_blocks_move_to_other_ids_and_touch_no_other(self):
        dense = HostPages if DEVICE == "cpu" else StagedPages
        orders = {(0, 1, 2, 3, 4): dense, (0, 1, 3, 2, 4): StagedPages, (1, 0, 3, 2, 4): StagedPages}
        cases = [(o, d, s) for o in orders for d in (torch.bfloat16, torch.float8_e4m3fn) for s in (1, 2)]
        for order, dtype, split in cases:
            with self.subTest(order=order, dtype=dtype, split=split):
                source, target = self.pool(dtype, order, split), self.pool(dtype, order, split)
                page = 2 * BLOCK * 8 * dtype.itemsize
                before, after = ([t.view(torch.uint8).unflatten(0, (12, -1)) for t in p] for p in (source, target))
                want = [layer.clone() for layer in after]
                for layer, original in zip(want, before, strict=True):
                    layer[[9, 0, 4, 6]] = original[[1, 7, 3, 11]]
                pages = [open_pages(pool, 12, page) for pool in (source, target)]
                self.assertIsInstance(pages[0], orders[order])
                if orders[order] is StagedPages:  # so that a transfer takes several batches
                    pages = [StagedPages(layers, staging_bytes=3 * 3 * page) for layers in (before, after)]
                if DEVICE == "cuda":
                    torch.cuda.synchronize()  # as the worker waits for the step before a transfer
                store = Replay(pages[0].payloads([5, 1, 7, 3, 11]))
                self.assertEqual(pages[1].load(store, Chain("", "", BLOCK, []), 1, [2, 9, 0, 4, 6]), 4 * BLOCK)
                self.assertTrue(all(map(torch.equal, after, want)))

    def test_a_page_with_bytes_outside_the_tensor_is_declined(self):
        with self.assertRaises(DeclinedError):
            open_pages(self.pool(torch.float16, (0, 1, 2, 3, 4), 1), 12, 2 * BLOCK * 8 * 2 + 64)


if __name__ == "__main__":
    unittest.main()
