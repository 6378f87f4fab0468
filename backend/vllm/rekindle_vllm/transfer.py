"""One load or save, as the scheduler describes it to the workers."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from rekindle_store import Chain, fingerprint

from .pages import Column

if TYPE_CHECKING:
    from .adapters import Adapter


@dataclass
class Snapshot:
    """The blocks of every window and recurrent state after `at` tokens. It is stored one column after another."""

    at: int
    columns: list[Column]
    lasting: bool = False


@dataclass
class Transfer:
    """KV of one request. `rows` hold all of `tokens`, from the prompt's start, or are empty."""

    ticket_id: str
    block_tokens: int
    tokens: list[int] = field(repr=False)  # vLLM logs a step that crashes
    rows: list[Column] = field(default_factory=list)
    snapshots: list[Snapshot] = field(default_factory=list)
    adapter: "Adapter | None" = None
    weights: str = ""  # the key of those that computed it
    first: int = 0  # the first block of rows to load
    behind: bool = False  # saves are piling up

    def chain(self, rank: str, tokens: int | None = None) -> Chain:
        """Names the first `tokens`, or all, for the rank that started with this fingerprint."""
        variant = self.adapter.digest if self.adapter else ""
        return Chain(self.ticket_id, with_weights(rank, self.weights), self.block_tokens, self.tokens[:tokens], variant)


def with_weights(rank: str, key: str) -> str:
    """Returns a rank's fingerprint while it holds the weights with this key."""
    return fingerprint(rank, key) if key else rank
