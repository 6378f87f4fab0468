"""What a launcher reads before it imports its engine."""

import os
import sys

from rekindle_store import DeclinedError, give_up, require_version

_DISK_BITS = {"lossless": 0, "q8": 8, "q4": 4}


def disk_bits() -> int:
    """The bits of a value on disk, or 0 for lossless. It exits on an unknown type."""
    disk_kv = os.environ.get("REKINDLE_DISK_KV") or "lossless"
    if disk_kv.lower() not in _DISK_BITS:
        sys.exit(f"rekindle: the disk KV type is {disk_kv!r}; use one of {', '.join(_DISK_BITS)}")
    return _DISK_BITS[disk_kv.lower()]


def version_of(package: str, supported: tuple[int, int]) -> str:
    """The installed version. It gives up if that is too old, or if there is none."""
    try:
        return require_version(package, supported, supported)
    except DeclinedError as error:
        give_up(error)
