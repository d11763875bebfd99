"""The environment variables that the compiler reads."""

from __future__ import annotations

import os
from pathlib import Path

import platformdirs

from rockfuse_runtime import Error

CACHE_DIR = "ROCKFUSE_CACHE_DIR"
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
    text = os.environ.get(WORKERS, "").strip()
    if text and not (text.isdecimal() and int(text) > 0):
        raise Error(f"{WORKERS} must be a positive integer, not {text!r}")
    return int(text or min(cores(), _MAX_DEFAULT_WORKERS))
