"""Copies whole blocks between vLLM's paged tensors and the socket, as opaque bytes."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager

import torch
from rekindle_store import Block, Chain, DeclinedError, Store

_STAGING_BYTES = 32 << 20


class HostPages:
    """Dense blocks in host memory, which the socket reads and writes in place."""

    def __init__(self, layers: Sequence[torch.Tensor]) -> None:
        self._layers = [layer.flatten(1).numpy() for layer in layers]

    def load(self, store: Store, chain: Chain, first: int, block_ids: Sequence[int]) -> int:
        """Fills the chain's blocks from index `first` on, and returns how many tokens came."""
        return sum(block.used for block in store.load(chain, first, lambda block: self._views(block_ids[block.index])))

    def payloads(self, block_ids: Sequence[int]) -> Iterator[Sequence[memoryview]]:
        """Gives each block's bytes, valid until the next is asked for."""
        return map(self._views, block_ids)

    def _views(self, block_id: int) -> list[memoryview]:
        return [layer[block_id].data for layer in self._layers]


class StagedPages:
    """Blocks on a GPU, or strided ones, which pass through one host buffer. For one thread's use."""

    def __init__(self, layers: Sequence[torch.Tensor], staging_bytes: int = _STAGING_BYTES) -> None:
        self._layers = layers
        self._device = layers[0].device
        self._sizes = [layer[0].numel() for layer in layers]
        self._batch = max(1, staging_bytes // sum(self._sizes))
        on_gpu = self._device.type == "cuda"
        self._stream = torch.cuda.Stream(self._device) if on_gpu else None
        self._staging = torch.empty((self._batch, sum(self._sizes)), dtype=torch.uint8, pin_memory=on_gpu)
        self._rows = self._staging.numpy()

    def load(self, store: Store, chain: Chain, first: int, block_ids: Sequence[int]) -> int:
        """Fills the chain's blocks from index `first` on, and returns how many tokens came."""
        staged: list[int] = []

        def place(_: Block) -> list[memoryview]:
            if len(staged) == self._batch:
                self._scatter(staged)
                staged.clear()
            return [self._rows[len(staged)].data]

        tokens = 0
        for block in store.load(chain, first, place):
            staged.append(block_ids[block.index])
            tokens += block.used
        if staged:
            self._scatter(staged)
        return tokens

    def payloads(self, block_ids: Sequence[int]) -> Iterator[Sequence[memoryview]]:
        """Gives each block's bytes, valid until the next is asked for."""
        for start in range(0, len(block_ids), self._batch):
            batch = block_ids[start : start + self._batch]
            with self._copying():
                index = torch.tensor(batch, device=self._device)
                self._staging[: len(batch)].copy_(torch.cat([layer[index].flatten(1) for layer in self._layers], dim=1))
            for row in self._rows[: len(batch)]:
                yield [row.data]

    def _scatter(self, block_ids: list[int]) -> None:
        with self._copying():
            index = torch.tensor(block_ids, device=self._device)
            columns = self._staging[: len(block_ids)].to(self._device).split(self._sizes, dim=1)
            for layer, column in zip(self._layers, columns, strict=True):
                layer[index] = column.unflatten(1, layer.shape[1:])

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


Pages = HostPages | StagedPages


def open_pages(tensors: Iterable[torch.Tensor], num_blocks: int, page_bytes: int) -> Pages:
    """Views each layer as bytes by block. A kernel may split one of the scheduler's blocks into several."""
    layers = []
    for tensor in tensors:
        if tensor.shape[0] % num_blocks or tensor.stride(-1) != 1 or tensor.nbytes != num_blocks * page_bytes:
            raise DeclinedError(f"its KV layout {tuple(tensor.shape)} is not one of whole blocks")
        layers.append(tensor.view(torch.uint8).unflatten(0, (num_blocks, -1)))
    if all(layer.is_cpu and layer[0].is_contiguous() for layer in layers):
        return HostPages(layers)
    return StagedPages(layers)
