"""Checks the installed engine's version."""

import re
import sys
from importlib import metadata

from .fingerprint import DeclinedError


def release_of(version: str) -> tuple[int, ...]:
    """Returns a version's first two numbers."""
    return tuple(int(number) for number in re.findall(r"\d+", version)[:2])


def require_version(package: str, oldest: tuple[int, int], newest: tuple[int, int]) -> str:
    """Returns the package's version. One older than `oldest` is refused, and one past `newest` is named."""
    try:
        version = metadata.version(package)
    except metadata.PackageNotFoundError:
        raise DeclinedError(
            f"{package} is not installed for {sys.executable}; install it, or name its Python with --python"
        ) from None
    release = release_of(version)
    known = "{}.{}".format(*oldest) + ("" if newest == oldest else " to {}.{}".format(*newest))
    if release < oldest:
        raise DeclinedError(f"{package} {version} is not supported: the plugin needs {known}; upgrade {package}")
    if release > newest:
        sys.stderr.write(
            f"rekindle: {package} {version} is not supported yet: the plugin knows {known}. "
            "Starting anyway; run `rekindle doctor` to prove a restore.\n"
        )
    return version
