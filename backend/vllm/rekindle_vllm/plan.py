"""What passes between the scheduler and the workers."""

from collections import Counter
from dataclasses import dataclass, field

from rekindle_store import Identity
from vllm.distributed.kv_transfer.kv_connector.v1.base import (
    KVConnectorHandshakeMetadata,
    KVConnectorMetadata,
    KVConnectorWorkerMetadata,
)

from .adapters import Adapter
from .transfer import Transfer


@dataclass
class Rank(KVConnectorHandshakeMetadata):
    """A worker's fingerprint, or its reason for having none."""

    fingerprint: str = ""
    declined: str = ""
    checkpoint: str = ""  # the digest of the files that it has loaded
    identity: Identity = field(default_factory=Identity)


@dataclass
class Plan(KVConnectorMetadata):
    """The transfers that start in one step."""

    loads: dict[str, Transfer] = field(default_factory=dict)  # by request
    saves: dict[int, Transfer] = field(default_factory=dict)  # by number
    poll: int = 0  # a number to send back, which tells the scheduler how recent its list of adapters is
    idle: bool = False  # the step computes nothing
    pressed: bool = False  # vLLM is waiting for blocks, which saves may hold


@dataclass
class Progress(KVConnectorWorkerMetadata):
    """What the workers have to say after one step."""

    saved: Counter[int] = field(default_factory=Counter)  # how many ranks have let go of each save's blocks
    adapters: list[Adapter] = field(default_factory=list)  # those loaded since the last step
    poll: int = 0

    def aggregate(self, other: KVConnectorWorkerMetadata) -> "Progress":
        """Adds another rank's."""
        assert isinstance(other, Progress)
        return Progress(self.saved + other.saved, self.adapters + other.adapters, max(self.poll, other.poll))
