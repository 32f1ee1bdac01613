"""Maturin's build, with the `rankwise` command added: maturin packs a module or a program, but not both.

The command is the real program and no Python script, because the launcher starts its own file on other hosts.
"""

import json
import shutil
import subprocess
from pathlib import Path
from typing import Any

import maturin
from maturin import build_sdist, get_requires_for_build_sdist, get_requires_for_build_wheel

__all__ = ["build_sdist", "build_wheel", "get_requires_for_build_sdist", "get_requires_for_build_wheel"]

# Maturin copies a folder of this name into the wheel.
DATA = Path("rankwise._native.data")


def build_command() -> str:
    """Builds the command, and returns its path."""
    cargo = ["cargo", "build", "--release", "-p", "rankwise", "--bin", "rankwise"]
    messages = subprocess.check_output([*cargo, "--message-format=json-render-diagnostics"], text=True)
    return next(filter(None, (json.loads(line).get("executable") for line in messages.splitlines())))  # type: ignore[no-any-return]


def build_wheel(
    wheel_directory: str, config_settings: dict[str, Any] | None = None, metadata_directory: str | None = None
) -> str:
    try:
        (DATA / "scripts").mkdir(parents=True, exist_ok=True)
        shutil.copy(build_command(), DATA / "scripts")
        return str(maturin.build_wheel(wheel_directory, config_settings, metadata_directory))
    finally:
        shutil.rmtree(DATA)
