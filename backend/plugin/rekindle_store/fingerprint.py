"""Tells models apart by what they hold, never by their name or path."""

import fcntl
import hashlib
import json
import math
import os
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

_WEIGHTS = {".safetensors", ".bin", ".pt", ".pth", ".gguf", ".npz"}
_SETTINGS = {".json", ".model", ".py", ".tiktoken"}
_REMEMBER_FROM_BYTES = 1 << 20
_CLOCK_TICK = 0.05  # writes this close together may leave a file with one change time


class DeclinedError(Exception):
    """The plugin keeps no KV for this model. The message says why."""


def fingerprint(*parts: object) -> str:
    """Hashes everything that shapes a model's KV."""
    return hashlib.sha256(json.dumps(parts, sort_keys=True, default=str).encode()).hexdigest()


def digest_trait(*parts: object) -> str:
    """The value of a trait that would tell a user nothing."""
    return "#" + fingerprint(*parts)[:32]


def weights_digest(path: Path, loading_began: float = math.inf) -> str:
    """Hashes every byte of a model's weights, config and tokenizer, in a folder or in one file.

    A file that has changed since `loading_began` may not be the one that the engine holds.
    """
    try:
        files = _model_files(path)
        if not any(file.suffix in _WEIGHTS for file in files):
            raise DeclinedError(f"{path} has no weight files to fingerprint")
        with ThreadPoolExecutor(min(8, os.cpu_count() or 1)) as pool:
            digest = fingerprint(list(zip((file.name for file in files), pool.map(_file_digest, files), strict=True)))
        if any(file.stat().st_ctime > loading_began for file in files):
            raise DeclinedError(f"{path} changed while the engine was loading it; restart the engine")
        return digest
    except OSError as error:
        raise DeclinedError(f"cannot read the weights to fingerprint them: {error}") from error


def files_identity(path: Path) -> str:
    """Changes whenever `weights_digest` may have, and reads no file. It is "" if the files are gone."""
    try:
        return fingerprint([_identity(file) for file in _model_files(path)])
    except OSError:
        return ""


def _model_files(path: Path) -> list[Path]:
    return [path] if path.is_file() else sorted(f for f in path.iterdir() if f.suffix in _WEIGHTS | _SETTINGS)


def _identity(file: Path) -> str:
    stat = file.stat()
    # A write can keep a file's size and modification time, but not its change time.
    return fingerprint(file.resolve(), stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns)


def _file_digest(file: Path) -> str:
    stat = file.stat()
    if stat.st_size < _REMEMBER_FROM_BYTES or abs(time.time() - stat.st_ctime) < _CLOCK_TICK:
        return _sha256(file).hex()
    caches = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"))
    memo = caches / "rekindle-plugins/digests" / _identity(file)
    if known := _recall(memo):
        return known.hex()
    with _locked(memo.with_suffix(".lock")):  # the other ranks wait here, and then find the digest
        if known := _recall(memo):
            return known.hex()
        digest = _sha256(file)
        with suppress(OSError):  # a read-only home costs time at each start, no more
            memo.write_bytes(digest)
    return digest.hex()


def _recall(memo: Path) -> bytes:
    with suppress(OSError):
        if len(known := memo.read_bytes()) == hashlib.sha256().digest_size:
            return known
    return b""


@contextmanager
def _locked(path: Path) -> Iterator[None]:
    with ExitStack() as stack:
        with suppress(OSError):  # without the lock, each rank hashes for itself
            path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            fcntl.flock(stack.enter_context(path.open("a")), fcntl.LOCK_EX)
            stack.callback(path.unlink, missing_ok=True)
        yield


def _sha256(file: Path) -> bytes:
    digest = hashlib.sha256()
    with file.open("rb") as stream:
        while chunk := stream.read(4 << 20):
            digest.update(chunk)
    return digest.digest()
