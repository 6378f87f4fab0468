"""Keeps vLLM from reusing blocks that are still to be copied out. It runs on the scheduler's thread."""

import itertools
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from vllm.v1.core.block_pool import BlockPool

from .pages import Column
from .transfer import Transfer

# Past these shares of the pool, saves keep only prefixes seen twice, and then are dropped.
_BEHIND_SHARE = 0.125
_DROP_SHARE = 0.5
# A snapshot waits for its request's end, so that copying it slows no token. It
# goes at once when this much of the pool is pinned, or this much is in use.
_HURRY_SHARE = 0.0625
_HURRY_USAGE = 0.5


@dataclass
class _Save:
    columns: list[Column]
    ranks_left: int
    ended: Callable[[], None]


class Pins:
    """The pinned blocks, and the saves that the workers have of them."""

    def __init__(self, pool: BlockPool, ranks: int) -> None:
        self._pool = pool
        self._ranks = ranks
        self._numbers = itertools.count()
        self._saves: dict[int, _Save] = {}
        self._holds: Counter[int] = Counter()  # by block id

    @property
    def count(self) -> int:
        """How many blocks are pinned. One that several saves share, such as a system prompt's, counts once."""
        return len(self._holds)

    @property
    def are_saving(self) -> bool:
        """Whether a worker has yet to end a save."""
        return bool(self._saves)

    @property
    def are_in_the_way(self) -> bool:
        """Whether vLLM may soon need the blocks."""
        return self.count > _HURRY_SHARE * self._pool.num_gpu_blocks or self._pool.get_usage() > _HURRY_USAGE

    @property
    def are_behind(self) -> bool:
        """Whether saves are piling up."""
        return self.count > _BEHIND_SHARE * self._pool.num_gpu_blocks

    def pin(self, columns: Iterable[Column]) -> bool:
        """Pins the blocks, unless too many are pinned already."""
        if self.count > _DROP_SHARE * self._pool.num_gpu_blocks:
            return False
        ids = [i for column in columns for i in column.block_ids]
        self._pool.touch([self._pool.blocks[i] for i in ids])
        self._holds.update(ids)
        return True

    def unpin(self, columns: Iterable[Column]) -> None:
        """Lets go of the blocks, the last first: vLLM evicts them in that order."""
        ids = [i for column in columns for i in column.block_ids]
        self._pool.free_blocks([self._pool.blocks[i] for i in reversed(ids)])
        for i in ids:
            self._holds[i] -= 1
            if not self._holds[i]:
                del self._holds[i]

    def start_save(self, transfer: Transfer, ended: Callable[[], None]) -> int:
        """Numbers a save of pinned blocks. They are unpinned, and `ended` is called, once every rank has ended it."""
        number = next(self._numbers)
        columns = transfer.rows + [column for snapshot in transfer.snapshots for column in snapshot.columns]
        self._saves[number] = _Save(columns, self._ranks, ended)
        return number

    def saved(self, number: int, ranks: int) -> None:
        """Hears that this many more ranks have ended a save."""
        save = self._saves[number]
        save.ranks_left -= ranks
        if save.ranks_left == 0:
            del self._saves[number]
            self.unpin(save.columns)
            save.ended()
