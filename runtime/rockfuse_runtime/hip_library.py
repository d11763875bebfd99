"""Finds the one HIP runtime of this process.

A second copy would not know the first one's pointers and streams, and may see no GPU at all.
"""

from __future__ import annotations

import ctypes
import os
import threading
from dataclasses import dataclass
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from rockfuse_runtime import forking
from rockfuse_runtime.errors import NoDeviceError

_NAME = "libamdhip64"
_NEWEST_MAJOR, _OLDEST_MAJOR = 9, 5
# hip-python reads a device's properties through this, which HIP 6 brought.
_NEEDED_SYMBOL = "hipGetDevicePropertiesR0600"
_LOADING = forking.freed_in_child(threading.Lock())


@dataclass(frozen=True)
class HipLibrary:
    """`api` is hip-python, bound to the library; `symbols` is the same library through ctypes."""

    path: Path
    version: tuple[int, int]
    api: Any
    symbols: ctypes.CDLL

    def __str__(self) -> str:
        return f"HIP {self.version[0]}.{self.version[1]} at {self.path}"


def load() -> HipLibrary:
    """The copy that is loaded, else PyTorch's, which it may load later, else the system's."""
    with _LOADING:
        return _load()


@cache
def _load() -> HipLibrary:
    try:
        from hip import hip
        from rocm.bindings.util import paths
    except ImportError:
        raise NoDeviceError("hip-python is missing: pip install hip-python") from None
    loaded, bundled = _loaded_copies(), _pytorch_copies()
    shared = [path for path in bundled if path.resolve() in loaded] or loaded or bundled
    name, symbols = _open_first(shared[:1] or _system_copies(paths.get_library_path("amdhip64")))
    path = name if name.is_absolute() else _loaded_copies()[0]
    if not hasattr(symbols, _NEEDED_SYMBOL):
        cure = "a PyTorch for ROCm 6 or later" if path in bundled else "ROCm 6 or later"
        raise NoDeviceError(
            f"{path} is HIP 5 or older, and rockfuse needs HIP 6: install {cure}"
            + ", and set ROCM_PATH to it" * (path not in bundled)
        )
    # hip-python cannot be told a path: it asks this function, once, at its first call.
    own_search = paths.get_library_path
    paths.get_library_path = lambda shortname, bundled_location=None: os.fsencode(path)
    try:
        _, number = hip.hipRuntimeGetVersion()
    finally:
        paths.get_library_path = own_search
    return HipLibrary(path, (number // 10_000_000, number // 100_000 % 100), hip, symbols)


def _loaded_copies() -> list[Path]:
    lines = os.fsdecode(Path("/proc/self/maps").read_bytes()).splitlines()
    files = (line.split(maxsplit=5)[5] for line in lines if f"/{_NAME}" in line)
    paths = dict.fromkeys(Path(file.removesuffix(" (deleted)")) for file in files)
    return [path for path in paths if path.name.startswith(_NAME)]


def _pytorch_copies() -> list[Path]:
    """Without importing it, which takes seconds."""
    spec = find_spec("torch")
    folders = spec.submodule_search_locations or [] if spec else []
    return [path for folder in folders for path in sorted(Path(folder).glob(f"lib/{_NAME}.so*"))]


def _system_copies(unversioned: bytes) -> list[Path]:
    """Distributions keep the unversioned name in a -dev package. A bare name is the loader's."""
    root = os.environ.get("ROCM_PATH") or os.environ.get("ROCM_HOME") or "/opt/rocm"
    names = [f"{_NAME}.so.{major}" for major in range(_NEWEST_MAJOR, _OLDEST_MAJOR - 1, -1)]
    in_root = [Path(root, folder, name) for folder in ("lib", "lib64") for name in names]
    copies = [Path(os.fsdecode(unversioned)), *filter(Path.exists, in_root), *map(Path, names)]
    return sorted(copies, key=lambda path: len(path.parts) == 1)


def _open_first(candidates: list[Path]) -> tuple[Path, ctypes.CDLL]:
    for path in candidates:
        try:
            return path.absolute() if len(path.parts) > 1 else path, ctypes.CDLL(str(path))
        except OSError as error:
            if not str(error).startswith(f"{path}: cannot open shared object file"):
                raise NoDeviceError(_load_failure(path, error)) from None
    raise NoDeviceError(
        f"the HIP runtime ({_NAME}.so) was not found: install it, or set ROCM_PATH to "
        f"the folder that holds lib/{_NAME}.so"
    )


def _load_failure(path: Path, error: OSError) -> str:
    newer = path.with_name("libstdc++.so.6")
    if newer.name in str(error) and newer.exists():
        cure = f"it needs its own C++ library, so set LD_PRELOAD={newer}"
    else:
        cure = "install what it lacks or add that to LD_LIBRARY_PATH, or install it again"
    return f"the HIP runtime {path} cannot be loaded ({error}): {cure}"
