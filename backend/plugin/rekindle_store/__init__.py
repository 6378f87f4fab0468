"""The client of rekindle's block protocol (docs/protocol.md), shared by the engine plugins.

Invariants: every call has a timeout; every failure of the store is a StoreError,
which a plugin treats as a miss; no token and no prompt text reaches a log.
"""

from .client import Announcement, Block, Chain, Download, Store, Ticket
from .fingerprint import DeclinedError, fingerprint, weights_digest
from .versions import require_version
from .wire import StoreError

__all__ = [
    "Announcement",
    "Block",
    "Chain",
    "DeclinedError",
    "Download",
    "Store",
    "StoreError",
    "Ticket",
    "fingerprint",
    "require_version",
    "weights_digest",
]
