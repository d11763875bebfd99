"""`rockfuse doctor`"""

from __future__ import annotations

import os
import platform

import numpy as np
import typer

import rockfuse as rf
from rockfuse import api
from rockfuse.build import cache, settings
from rockfuse.build.tuning_database import Database
from rockfuse.cli.output import FAILED, print_table
from rockfuse.hardware import chips
from rockfuse.inspection.facts import size
from rockfuse_runtime import Error, hip_library, loader
from rockfuse_runtime.gpu import GpuDevice


def command() -> None:
    """Check the toolchain and the devices, and say what to do about what is missing."""
    rows = [
        ("rockfuse", cache.installed_version("rockfuse") or "not installed"),
        ("Python", platform.python_version()),
    ]
    for package in (*cache.TOOLCHAIN, "hip-python"):
        rows.append(
            (package, cache.installed_version(package) or f"missing: pip install {package}")
        )
    rows.append(("HIP runtime", _describe_hip()))
    for kind, vendor in zip(loader.GPU_KINDS, ("AMD GPU", "NVIDIA GPU"), strict=True):
        try:
            gpus = loader.list_gpus(kind)
            rows += [(f"{vendor} {kind}:{gpu.ordinal}", _describe_gpu(gpu)) for gpu in gpus]
        except Error as error:
            rows.append((vendor, f"none: {error}"))
    rows.append(("cache", _describe_cache()))
    rows.append(("tuning database", _describe_database()))
    works, outcome = _try_a_kernel()
    print_table(["item", "state"], [*rows, ("test kernel", outcome)])
    if not works:
        raise typer.Exit(FAILED)


def _describe_hip() -> str:
    try:
        return str(hip_library.load())
    except Error:
        return "none that works"


def _describe_gpu(gpu: GpuDevice) -> str:
    if (chip := chips.CHIPS.get(gpu.target)) is None:
        return f"{gpu.name}: not supported"
    units = f"{gpu.multiprocessors * chip.units_per_multiprocessor} compute units"
    if chip.units_per_multiprocessor > 1:
        units += f" in {gpu.multiprocessors} WGPs"
    facts = [units, size(gpu.memory_bytes)]
    if not gpu.launches_cooperatively:
        facts.append("no cooperative launch, so wide RNNs take a launch for each step")
    if gpu is api.local_gpu():
        facts.append("the default")
    return f"{gpu.name}: {', '.join(facts)}"


def _describe_cache() -> str:
    folder = settings.cache_dir()
    existing = next(it for it in (folder, *folder.absolute().parents) if it.exists())
    if not existing.is_dir() or not os.access(existing, os.W_OK):
        return f"{folder} cannot be written, so every compile starts cold: set {settings.CACHE_DIR}"
    return f"{folder} ({size(sum(it.stat().st_size for it in folder.glob('kernels/*')))})"


def _describe_database() -> str:
    database = Database()
    try:
        return f"{database.path} ({sum(len(database.results(it)) for it in chips.CHIPS)} results)"
    except Error as error:
        return str(error)


def _try_a_kernel() -> tuple[bool, str]:
    g, data = rf.Graph(), np.arange(32 * 32, dtype=np.float16).reshape(32, 32) % 7
    x = g.input("x", data.shape, data.dtype)
    g.output("y", x @ x)
    try:
        program = rf.compile(g)
        model = rf.load(program, "auto" if api.local_gpu() else "sim")
        right = np.array_equal(model(x=data)["y"], data @ data)
    except Error as error:
        return False, f"failed: {error}"
    return (
        right,
        f"compiled for {program.target}; {'right' if right else 'WRONG'} on {model.device.name}",
    )
