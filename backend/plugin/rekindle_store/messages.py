"""What the protocol's calls take and give."""

import os
import time
from collections.abc import Sequence
from dataclasses import dataclass, field

_MAX_FLOAT32 = 3e38


@dataclass(frozen=True)
class Ticket:
    """What the proxy sends with a request. The store knows the tenant by the id."""

    id: str
    salt: str = ""
    no_store: bool = False
    errand: str = ""  # "probe", "forget", "rehearse", "prewarm" or "recompute", on the proxy's own requests
    ahead: int = 0  # if no client waits for it: how many tokens to compute at a time

    @staticmethod
    def parse(fields: object) -> "Ticket | None":
        """Returns None for a request that did not come through the proxy."""
        if not isinstance(fields, dict) or not isinstance(fields.get("id"), str):
            return None
        ahead = fields.get("ahead")
        return Ticket(
            fields["id"][:128],
            str(fields.get("salt", "")),
            bool(fields.get("no_store")),
            str(fields.get("errand", "")),
            max(ahead, 0) if isinstance(ahead, int) else 0,
        )


@dataclass(frozen=True)
class Sample:
    """Numbers that are compared within a relative distance."""

    within: float
    values: Sequence[float]

    @staticmethod
    def rounded(values: Sequence[float]) -> list[float]:
        """Keeps four digits of each. It raises ValueError unless all are float32 numbers."""
        if not all(abs(value) < _MAX_FLOAT32 for value in values):
            raise ValueError("not a number")
        return [float(f"{value:.4g}") for value in values]


@dataclass(frozen=True)
class Identity:
    """What a model is, apart from how one machine rounds. Engines share KV if theirs is `known` and the same."""

    traits: dict[str, str] = field(default_factory=dict)  # all that shapes KV, by names that a user knows
    known: bool = False  # the traits are complete
    why_unknown: str = ""
    probe: Sequence[Sample] = ()  # of the KV of some fixed tokens
    tokenizer: str = ""
    lineage: str = ""  # the same in every quantization
    likeness: Sequence[Sample] = ()  # tells the models of one lineage apart


@dataclass(frozen=True)
class Announcement:
    """Who this engine is. With no fingerprints, `declined` says why nothing is kept."""

    engine: str
    boot: str
    model: str = ""
    fingerprints: Sequence[str] = ()
    declined: str = ""
    lossy: bool = False
    capacity: int = 0  # tokens that its memory holds, if that is fixed
    backend: str = field(default_factory=lambda: os.environ.get("REKINDLE_BACKEND", ""))
    started: float = field(default_factory=time.time)
    snapshots: bool = False  # a prefix is resumed only where a snapshot stands, and the engine computes the rest
    shortest: int = 0  # the fewest tokens of a prompt that it can restore anything of
    findable: bool = False  # the engine gives its boot when the proxy asks
    detached: bool = False  # the engine runs bare, and this is only its launcher
    ahead: str = ""  # how it stops computing ahead: when the connection is to "close", or when it is told to on "ask"
    recomputes: bool = False  # it takes that errand
    identity: Identity = field(default_factory=Identity)


@dataclass(frozen=True)
class Chain:
    """Tokens from the start of one request's prompt, as one model or rank sees them."""

    id: str
    fingerprint: str
    block_tokens: int
    tokens: Sequence[int] = field(repr=False)
    variant: str = ""  # what else the request chose that shapes its KV, such as an adapter's digest


@dataclass(frozen=True)
class Block:
    """A verified block on its way in. Only its first `used` tokens match the prompt."""

    index: int
    tokens: int
    used: int


@dataclass(frozen=True)
class Place:
    """Where to take a snapshot: after the first `at` tokens. A `lasting` one is never thinned."""

    at: int
    lasting: bool = False
