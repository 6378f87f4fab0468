"""`python -m rekindle_mlx ARGS` is `mlx_lm.server ARGS` with the store behind its prompt cache."""

import os
import sys

from rekindle_store import DeclinedError, require_version

_DISK_BITS = {"lossless": 0, "q8": 8, "q4": 4}


def main() -> None:
    """Becomes the mlx-lm server."""
    disk_kv = os.environ.get("REKINDLE_DISK_KV") or "lossless"
    if disk_kv.lower() not in _DISK_BITS:
        sys.exit(f"rekindle: the disk KV type is {disk_kv!r}; use one of {', '.join(_DISK_BITS)}")
    try:
        version = require_version("mlx-lm", (0, 32), (0, 32))
    except DeclinedError as error:
        sys.exit(f"rekindle: {error}")
    from .server import serve

    serve(version, _DISK_BITS[disk_kv.lower()])


if __name__ == "__main__":
    main()
