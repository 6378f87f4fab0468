"""Builds the Go program into the wheel as its one command. GOOS and GOARCH choose the platform."""

from __future__ import annotations

import os
import shutil
import subprocess
import tempfile
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface
from packaging.tags import platform_tags

# The program needs no C library, so its Linux wheels claim an old glibc. Go needs macOS 12.
PLATFORMS = {
    ("linux", "amd64"): "manylinux_2_17_x86_64",
    ("linux", "arm64"): "manylinux_2_17_aarch64",
    ("darwin", "amd64"): "macosx_12_0_x86_64",
    ("darwin", "arm64"): "macosx_12_0_arm64",
}


class GoBuild(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        if not shutil.which("go"):
            raise SystemExit("building rekindle needs Go; get it from https://go.dev/dl, or install a built wheel")
        goos, goarch = self.run("go", "env", "GOOS", "GOARCH").split()
        self.folder = tempfile.TemporaryDirectory()
        program = Path(self.folder.name, "rekindle.exe" if goos == "windows" else "rekindle")
        self.run("go", "build", f"-ldflags=-s -X main.commit={self.commit()}", "-o", str(program), "./cmd/rekindle")

        build_data["shared_scripts"] = {str(program): program.name}
        build_data["pure_python"] = False
        build_data["tag"] = "py3-none-" + (PLATFORMS.get((goos, goarch)) or next(iter(platform_tags())))

    def finalize(self, version: str, build_data: dict[str, Any], artifact_path: str) -> None:
        self.folder.cleanup()

    def commit(self) -> str:
        if not (shutil.which("git") and Path(self.root, ".git").exists()):
            return ""
        return self.run("git", "describe", "--always", "--dirty", "--abbrev=12", "--exclude=*")

    def run(self, *command: str) -> str:
        environment = {**os.environ, "CGO_ENABLED": "0"}
        return subprocess.check_output(command, cwd=self.root, env=environment, text=True).strip()
