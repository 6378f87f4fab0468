"""Sorts vLLM's cache groups into rows and state, and finds their blocks in a request's tables."""

from collections.abc import Iterable, Sequence

from rekindle_store import DeclinedError
from vllm.v1.core.kv_cache_manager import KVCacheManager

from .pages import NOWHERE, Column

BlockIds = Sequence[Sequence[int]]  # a request's tables, by group

# By exact name, since a subclass may keep other blocks.
_ROWS = {"FullAttentionManager", "SinkFullAttentionManager"}
_WINDOWS = {"SlidingWindowManager", "ChunkedLocalAttentionManager"}
_RECURRENT = {"MambaManager"}


class Groups:
    """The groups that a prefix hit restores. Those that vLLM rebuilds after a hit are left out."""

    def __init__(self, manager: KVCacheManager, lookahead: int) -> None:
        self.block_tokens: int = manager.coordinator.scheduler_block_size  # every group's size divides it
        self.lookahead = lookahead  # how many tokens past a position its draft KV depends on
        self._null = manager.block_pool.null_block.block_id
        self._managers = manager.coordinator.single_type_managers
        kinds = {i: type(self._managers[i]).__name__ for i in manager.kv_cache_config.prefix_cacheable_group_ids}
        if unknown := set(kinds.values()) - _ROWS - _WINDOWS - _RECURRENT:
            raise DeclinedError(f"the connector does not know the cache of {', '.join(sorted(unknown))}")
        if not kinds:
            raise DeclinedError("it has no cache that a prefix can restore")
        self.rows = [i for i, kind in kinds.items() if kind in _ROWS]
        self.state = [i for i, kind in kinds.items() if kind not in _ROWS]
        self.recurrent = [i for i, kind in kinds.items() if kind in _RECURRENT]

    def capacity(self, blocks: int) -> int:
        """Returns about how many tokens of one long prompt fit in this many of vLLM's blocks."""
        per_block = sum(self.block_tokens // self._managers[group].block_size for group in self.rows)
        return blocks * self.block_tokens // max(1, per_block)

    def whole(self, tokens: int) -> int:
        """Rounds down to the end of a block."""
        return max(0, tokens - tokens % self.block_tokens)

    def last_snapshot(self, prompt_tokens: int) -> int:
        """Returns the furthest place from which the same prompt, or its next turn, can be resumed."""
        if self.lookahead:  # only the stored block after it can show that the tokens ahead are the same
            return self.whole(prompt_tokens - self.block_tokens)
        return self.whole(prompt_tokens - 1)

    def rows_needed(self, prompt_tokens: int) -> int:
        """Returns how many tokens of rows the prompt's last snapshot needs."""
        return self.whole(prompt_tokens) if self.lookahead else self.last_snapshot(prompt_tokens)

    def row_columns(self, tables: BlockIds, tokens: int) -> list[Column]:
        """Returns one record for each of the first `tokens` / `block_tokens` blocks."""
        columns = []
        for group in self.rows:
            size = self._managers[group].block_size
            parts = self.block_tokens // size
            columns += [Column(group, list(tables[group][part : tokens // size : parts])) for part in range(parts)]
        return columns

    def state_to_load(self, tables: BlockIds, at: int, have: int) -> list[Column]:
        """Returns where the snapshot at `at` goes. Blocks before `have` came from memory, and may be shared."""
        columns = []
        for group in self.state:
            shared = have // self._managers[group].block_size
            columns.append(Column(group, [NOWHERE if i < shared else tables[group][i] for i in self._span(group, at)]))
        return columns

    def state_to_save(
        self, tables: BlockIds, at: int, start: int, offers: Iterable[tuple[int, int, int]]
    ) -> list[Column] | None:
        """Returns the blocks that hold the state at `at` after a step that begins at `start`, if all do.

        Recurrent state is overwritten in place. It stays only in the block that the
        step resumes from, and in those that vLLM `offers` as (group, block id, position).
        """
        offered = {group: block_id for group, block_id, position in offers if position == at}
        columns = []
        for group in self.state:
            if group in self.recurrent and at != start:
                columns.append(Column(group, [offered.get(group, self._null)]))
            else:
                columns.append(Column(group, [tables[group][i] for i in self._span(group, at)]))
        return None if any(self._null in column.block_ids for column in columns) else columns

    def _span(self, group: int, at: int) -> range:
        manager = self._managers[group]
        return range(manager.get_num_skipped_tokens(at) // manager.block_size, at // manager.block_size)
