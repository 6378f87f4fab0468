"""The client of rekindle's block protocol (docs/protocol.md), shared by the engine plugins.

Invariants: every call has a timeout; every failure of the store is a StoreError,
which a plugin treats as a miss; no token and no prompt text reaches a log.
"""

from .client import Store
from .download import Download
from .fingerprint import DeclinedError, digest_trait, files_identity, fingerprint, weights_digest
from .lifecycle import Lifecycle
from .lineage import with_lineage
from .messages import Announcement, Block, Chain, Identity, Place, Sample, Ticket
from .versions import give_up, release_of, require_version
from .wire import StoreError

__all__ = [
    "Announcement",
    "Block",
    "Chain",
    "DeclinedError",
    "Download",
    "Identity",
    "Lifecycle",
    "Place",
    "Sample",
    "Store",
    "StoreError",
    "Ticket",
    "digest_trait",
    "files_identity",
    "fingerprint",
    "give_up",
    "release_of",
    "require_version",
    "weights_digest",
    "with_lineage",
]
