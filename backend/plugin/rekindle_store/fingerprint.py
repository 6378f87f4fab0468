"""Tells models apart by what they hold, never by their name or path."""

import hashlib
import json
import math
import os
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

_WEIGHTS = {".safetensors", ".bin", ".pt", ".pth", ".gguf", ".npz"}
_SETTINGS = {".json", ".model", ".py", ".tiktoken"}
_REMEMBER_FROM_BYTES = 64 << 20


class DeclinedError(Exception):
    """The plugin keeps no KV for this model. The message says why."""


def fingerprint(*parts: object) -> str:
    """Hashes everything that shapes a model's KV."""
    return hashlib.sha256(json.dumps(parts, sort_keys=True, default=str).encode()).hexdigest()


def weights_digest(path: Path, loading_began: float = math.inf) -> str:
    """Hashes every byte of a model's weights, config and tokenizer, in a folder or in one file.

    A file that has changed since `loading_began` may not be the one that the engine holds.
    """
    try:
        files = [path] if path.is_file() else sorted(f for f in path.iterdir() if f.suffix in _WEIGHTS | _SETTINGS)
        if not any(file.suffix in _WEIGHTS for file in files):
            raise DeclinedError(f"{path} has no weight files to fingerprint")
        with ThreadPoolExecutor(min(8, os.cpu_count() or 1)) as pool:
            digest = fingerprint(list(zip((file.name for file in files), pool.map(_file_digest, files), strict=True)))
        if any(file.stat().st_ctime > loading_began for file in files):
            raise DeclinedError(f"{path} changed while the engine was loading it; restart the engine")
        return digest
    except OSError as error:
        raise DeclinedError(f"cannot read the weights to fingerprint them: {error}") from error


def _file_digest(file: Path) -> str:
    stat = file.stat()
    # A write can keep a file's size and modification time, but not its change time.
    identity = fingerprint(file.resolve(), stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns)
    memo = (
        Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")) / "rekindle-plugins/digests" / identity
    )
    digest = hashlib.sha256()
    with suppress(OSError):
        if len(known := memo.read_bytes()) == digest.digest_size:
            return known.hex()
    with file.open("rb") as stream:
        while chunk := stream.read(4 << 20):
            digest.update(chunk)
    if stat.st_size >= _REMEMBER_FROM_BYTES:
        with suppress(OSError):  # a read-only home costs time at each start, no more
            memo.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            memo.write_bytes(digest.digest())
    return digest.hexdigest()
