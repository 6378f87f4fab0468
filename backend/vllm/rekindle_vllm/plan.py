"""What passes between the scheduler and the workers."""

from collections import Counter
from dataclasses import dataclass, field

from vllm.distributed.kv_transfer.kv_connector.v1.base import (
    KVConnectorHandshakeMetadata,
    KVConnectorMetadata,
    KVConnectorWorkerMetadata,
)

from .adapters import Adapter
from .pages import Column


@dataclass
class Rank(KVConnectorHandshakeMetadata):
    """A worker's fingerprint, or its reason for having none."""

    fingerprint: str = ""
    declined: str = ""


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
    adapter: Adapter | None = None
    first: int = 0  # the first block of rows to load
    behind: bool = False  # saves are piling up


@dataclass
class Plan(KVConnectorMetadata):
    """The transfers that start in one step."""

    loads: dict[str, Transfer] = field(default_factory=dict)  # by request
    saves: dict[int, Transfer] = field(default_factory=dict)  # by number
    poll: int = 0  # a number to send back, which tells the scheduler how recent its list of adapters is
    idle: bool = False  # the step computes nothing


@dataclass
class Progress(KVConnectorWorkerMetadata):
    """What the workers have to say after one step."""

    saved: Counter[int] = field(default_factory=Counter)  # how many ranks have let go of each save's blocks
    adapters: list[Adapter] = field(default_factory=list)  # those loaded since the last step
    poll: int = 0

    def aggregate(self, other: "Progress") -> "Progress":
        """Adds another rank's."""
        return Progress(self.saved + other.saved, self.adapters + other.adapters, max(self.poll, other.poll))
