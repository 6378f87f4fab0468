"""What passes between the scheduler and the workers."""

from dataclasses import dataclass, field

from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorHandshakeMetadata, KVConnectorMetadata


@dataclass
class Rank(KVConnectorHandshakeMetadata):
    """A worker's fingerprint, or its reason for having none."""

    fingerprint: str = ""
    block_tokens: int = 0
    declined: str = ""


@dataclass
class Transfer:
    """Whole blocks of one request. `block_ids` hold `tokens`, from the prompt's start."""

    request_id: str
    ticket_id: str
    tokens: list[int] = field(repr=False)  # vLLM logs a step that crashes
    block_ids: list[int]
    first: int = 0  # the first block to load
    behind: bool = False  # saves are piling up


@dataclass
class Plan(KVConnectorMetadata):
    """The transfers that start in one step."""

    loads: list[Transfer] = field(default_factory=list)
    saves: list[Transfer] = field(default_factory=list)
    idle: bool = False  # the step computes nothing
