"""The client of rekindle's block protocol (docs/protocol.md), shared by the engine plugins.

Invariants: every call has a timeout; every failure of the store is a StoreError,
which a plugin treats as a miss; no token and no prompt text reaches a log.
"""

from .client import Store
from .download import Download
from .fingerprint import DeclinedError, files_identity, fingerprint, weights_digest
from .lifecycle import Lifecycle
from .messages import Announcement, Block, Chain, Place, Ticket
from .versions import give_up, release_of, require_version
from .wire import StoreError

__all__ = [
    "Announcement",
    "Block",
    "Chain",
    "DeclinedError",
    "Download",
    "Lifecycle",
    "Place",
    "Store",
    "StoreError",
    "Ticket",
    "files_identity",
    "fingerprint",
    "give_up",
    "release_of",
    "require_version",
    "weights_digest",
]
