"""The report. It holds only what is listed here, and free text only after `anonymous`."""

from __future__ import annotations

import os
import platform
from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

from rockfuse.build import cache
from rockfuse.checkup.outcomes import Outcome
from rockfuse.checkup.privacy import anonymous
from rockfuse_runtime.gpu import GpuDevice
from rockfuse_runtime.hip import HipDevice

FORMAT = 1
_PACKAGES = ("rockfuse", *cache.TOOLCHAIN, "hip-python", "numpy")


def machine(target: str, gpu: GpuDevice | None, why_simulated: str) -> dict[str, Any]:
    return {
        "format": FORMAT,
        "target": target,
        "simulated": gpu is None,
        "why_simulated": anonymous(why_simulated) or None,
        "gpu": gpu and _describe_gpu(gpu),
        "software": {
            "python": platform.python_version(),
            # The rest of a kernel's release may name whoever built it.
            "linux": ".".join(platform.release().partition("-")[0].split(".")[:2]),
            "wsl": "microsoft" in platform.release().lower(),
            **{package: cache.installed_version(package) for package in _PACKAGES},
        },
    }


def results(outcomes: Sequence[Outcome], *, complete: bool) -> dict[str, Any]:
    def entries(timed: bool, *omitted: str) -> list[dict[str, Any]]:
        return [
            {key: value for key, value in asdict(outcome).items() if key not in ("timed", *omitted)}
            for outcome in outcomes
            if outcome.timed == timed
        ]

    counts = Counter(outcome.status for outcome in outcomes)
    return {
        "complete": complete,
        "summary": {status: counts[status] for status in ("passed", "failed", "skipped")},
        "cases": entries(False, "seconds", "estimated_seconds"),
        "timings": entries(True),
    }


def _describe_gpu(gpu: GpuDevice) -> dict[str, Any]:
    return {
        "kind": gpu.kind,
        "name": gpu.name,
        "memory_gib": round(gpu.memory_bytes / 2**30),
        "multiprocessors": gpu.multiprocessors,
        "cooperative_launch": gpu.launches_cooperatively,
        "hip": ".".join(map(str, gpu.library.version)) if isinstance(gpu, HipDevice) else None,
        "passes_for_another_chip": bool(os.environ.get("HSA_OVERRIDE_GFX_VERSION")),
    }
