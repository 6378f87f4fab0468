"""Checks the installed engine's version."""

import json
import os
import re
import sys
from importlib import metadata
from typing import NoReturn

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


def give_up(error: DeclinedError) -> NoReturn:
    """Ends a launcher that cannot run its engine. Under `rekindle run` it becomes the user's own command."""
    command = json.loads(os.environ.get("REKINDLE_BARE_COMMAND", "null"))
    if not command:
        sys.exit(f"rekindle: {error}")
    sys.stderr.write(f"rekindle: KV is not being kept: {error}\n")
    sys.stderr.flush()
    os.execvp(command[0], command)
