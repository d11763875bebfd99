"""The assembler, linker and C compiler that the ziglang package carries."""

from __future__ import annotations

import os
import subprocess
from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path

from rockfuse_runtime.errors import RunError


def executable() -> Path:
    spec = find_spec("ziglang")
    if spec is None or spec.origin is None:
        raise RunError("AMD code objects are linked by the ziglang package: pip install ziglang")
    return Path(spec.origin).with_name("zig")


def run(arguments: Sequence[str], folder: str | os.PathLike[str]) -> None:
    command = [str(executable()), *arguments]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=False)
    if done.returncode:
        raise RunError(f"zig {arguments[0]} failed: {done.stderr.strip()[:2000]}")
