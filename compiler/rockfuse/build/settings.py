"""The environment variables that the compiler reads."""

from __future__ import annotations

import os
import threading
from pathlib import Path

import platformdirs

from rockfuse_runtime import Error

CACHE_DIR = "ROCKFUSE_CACHE_DIR"
CACHE_MB = "ROCKFUSE_CACHE_MB"
COMPILE_TIMEOUT = "ROCKFUSE_COMPILE_TIMEOUT"
TUNING_DB = "ROCKFUSE_TUNING_DB"
WORKERS = "ROCKFUSE_WORKERS"

# Each worker holds MLIR and two copies of LLVM, about 250 MB.
_MAX_DEFAULT_WORKERS = 16


def cache_dir() -> Path:
    return Path(os.environ.get(CACHE_DIR) or platformdirs.user_cache_dir("rockfuse"))


def tuning_db() -> Path:
    """Not in the cache, which may be deleted at any time: tuning takes long to do again."""
    return Path(os.environ.get(TUNING_DB) or platformdirs.user_data_path("rockfuse") / "tuning.db")


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def workers() -> int:
    return _positive(WORKERS, min(cores(), _MAX_DEFAULT_WORKERS))


def cache_bytes() -> int:
    return _positive(CACHE_MB, 2048) << 20


def compile_timeout() -> int:
    """The seconds that a worker may take over one request."""
    return min(_positive(COMPILE_TIMEOUT, 1800), int(threading.TIMEOUT_MAX))


def _positive(variable: str, default: int) -> int:
    text = os.environ.get(variable, "").strip()
    if text and not (text.isdecimal() and int(text) > 0):
        raise Error(f"{variable} must be a positive integer, not {text!r}")
    return int(text or default)
