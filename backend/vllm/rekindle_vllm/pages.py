"""Copies whole blocks between vLLM's paged tensors and the socket, as opaque bytes.

A transfer is a table of block ids. Each column belongs to one cache group, and each
line is one record: the bytes of its blocks, column by column and layer by layer.
"""

from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import contextmanager
from typing import NamedTuple

import torch
from rekindle_store import DeclinedError, Download

NOWHERE = -1  # in place of a block id: read the bytes, and keep none
_BATCH_BYTES = 16 << 20

Layers = Sequence[Sequence[torch.Tensor]]  # by group; each is bytes, by block
Batch = list[list[memoryview]]  # records


class Column(NamedTuple):
    """Blocks of one cache group."""

    group: int
    block_ids: list[int]


def lines(columns: Sequence[Column], start: int, stop: int | None = None) -> list[Column]:
    """Returns some of a table's records."""
    return [Column(group, block_ids[start:stop]) for group, block_ids in columns]


class Pages:
    """Dense blocks in host memory, which the socket reads and writes in place."""

    def __init__(self, groups: Layers, batch_bytes: int = _BATCH_BYTES) -> None:
        self._groups = groups
        self._batch_bytes = batch_bytes
        self._block_bytes = [sum(layer[0].numel() for layer in layers) for layers in groups]

    def size(self, columns: Sequence[Column]) -> int:
        """Returns the bytes of all these blocks."""
        return sum(self._block_bytes[group] * len(block_ids) for group, block_ids in columns)

    def read(self, download: Download, columns: Sequence[Column]) -> None:
        """Fills the blocks."""
        for batch in self.batches(columns):
            download.read_into(*(view for record in batch for view in record))

    def batches(self, columns: Sequence[Column]) -> Iterator[Batch]:
        """Gives the records' bytes, many at a time. Each batch is valid until the next is asked for."""
        arrays = {group: [layer.flatten(1).numpy() for layer in self._groups[group]] for group, _ in columns}

        def views(group: int, block_id: int) -> list[memoryview]:
            if block_id == NOWHERE:
                return [memoryview(bytearray(self._block_bytes[group]))]
            return [layer[block_id].data for layer in arrays[group]]

        for part in self._split(columns):
            records = range(len(part[0].block_ids))
            yield [[view for group, block_ids in part for view in views(group, block_ids[i])] for i in records]

    def _split(self, columns: Sequence[Column]) -> list[list[Column]]:
        count = max(1, self._batch_bytes // max(1, self.size(lines(columns, 0, 1))))
        return [lines(columns, start, start + count) for start in range(0, len(columns[0].block_ids), count)]


class StagedPages(Pages):
    """Blocks on a GPU, or strided ones. They pass through two host buffers, so that
    one is copied to or from the device while the socket has the other. For one thread's use.
    """

    def __init__(self, groups: Layers, batch_bytes: int = _BATCH_BYTES) -> None:
        super().__init__(groups, batch_bytes)
        self._device = next(layer.device for layers in groups for layer in layers)
        self._on_gpu = self._device.type == "cuda"
        self._stream = torch.cuda.Stream(self._device) if self._on_gpu else None
        self._copier = ThreadPoolExecutor(1, "rekindle-copy")
        self._buffers = [self._new_buffer(batch_bytes) for _ in range(2)]

    def read(self, download: Download, columns: Sequence[Column]) -> None:
        """Fills the blocks."""
        with self._copies() as copies:
            for i, part in enumerate(self._split(columns)):
                if i >= 2:
                    copies[i - 2].result()  # it had this buffer
                staged = self._staging(i, part)
                download.read_into(staged.flatten().numpy().data)
                copies.append(self._copier.submit(self._scatter, staged, part))

    def batches(self, columns: Sequence[Column]) -> Iterator[Batch]:
        """Gives the records' bytes, many at a time. Each batch is valid until the next is asked for."""
        parts = self._split(columns)
        with self._copies() as copies:
            for i in range(len(parts)):
                for ahead in range(len(copies), min(i + 2, len(parts))):
                    copies.append(self._copier.submit(self._gather, self._staging(ahead, parts[ahead]), parts[ahead]))
                yield [[record.data] for record in copies[i].result().numpy()]

    @contextmanager
    def _copies(self) -> Iterator[list[Future[torch.Tensor]]]:
        copies: list[Future[torch.Tensor]] = []
        try:
            yield copies
        finally:
            wait(copies)  # even after a failure, since vLLM is about to hand the blocks to another request
        for copy in copies:
            copy.result()

    def _new_buffer(self, size: int) -> torch.Tensor:
        with self._copying():
            return torch.empty(size, dtype=torch.uint8, pin_memory=self._on_gpu)

    def _staging(self, turn: int, part: Sequence[Column]) -> torch.Tensor:
        size, records = self.size(part), len(part[0].block_ids)
        if size > len(self._buffers[turn % 2]):  # one record of a hybrid model can be that large
            self._buffers[turn % 2] = self._new_buffer(size)
        return self._buffers[turn % 2][:size].view(records, size // records)

    def _gather(self, staged: torch.Tensor, part: Sequence[Column]) -> torch.Tensor:
        with self._copying():
            pieces = []
            for group, block_ids in part:
                index = torch.tensor(block_ids, device=self._device)
                pieces += [layer[index].flatten(1) for layer in self._groups[group]]
            return staged.copy_(torch.cat(pieces, dim=1)) if pieces else staged

    def _scatter(self, staged: torch.Tensor, part: Sequence[Column]) -> torch.Tensor:
        with self._copying():
            widths = [self._block_bytes[group] for group, _ in part]
            for (group, block_ids), blocks in zip(part, staged.to(self._device).split(widths, dim=1), strict=True):
                skipped = block_ids.count(NOWHERE)  # they come first
                index = torch.tensor(block_ids[skipped:], dtype=torch.long, device=self._device)
                at = 0
                for layer in self._groups[group]:
                    width = layer[0].numel()
                    layer[index] = blocks[skipped:, at : at + width].unflatten(1, layer.shape[1:])
                    at += width
        return staged

    @contextmanager
    def _copying(self) -> Iterator[None]:
        with torch.inference_mode():  # vLLM's tensors were made in it, and can be written only in it
            if self._stream is None:
                yield
                return
            with torch.cuda.device(self._device), torch.cuda.stream(self._stream):
                try:
                    yield
                finally:
                    self._stream.synchronize()


def by_block(tensor: torch.Tensor, num_blocks: int, page_bytes: int) -> torch.Tensor:
    """Views a layer as bytes by block. A kernel may split one of the scheduler's blocks into several."""
    if tensor.shape[0] % num_blocks or tensor.stride(-1) != 1 or tensor.nbytes != num_blocks * page_bytes:
        raise DeclinedError(f"its KV layout {tuple(tensor.shape)} is not one of whole blocks")
    return tensor.view(torch.uint8).unflatten(0, (num_blocks, -1))


def open_pages(groups: Layers) -> Pages:
    """Chooses the way to copy these layers."""
    if all(layer.is_cpu and layer[0].is_contiguous() for layers in groups for layer in layers):
        return Pages(groups)
    return StagedPages(groups)
