"""Converts the manifest of a program of format 1, so that the rest knows only today's."""

from __future__ import annotations

from keyword import iskeyword
from typing import Any

_KIB = 1024
_CDNA = {"wave_size": 64, "simds": 4, "max_waves_per_simd": 8, "lds_bytes": 64 * _KIB}
_RDNA = {"wave_size": 32, "simds": 4, "max_waves_per_simd": 16, "lds_bytes": 128 * _KIB}
# Format 1 did not describe its chip. These are all that it had: their family, their registers per
# lane, and the granule of those.
_CHIPS = {
    "gfx908": (_CDNA, 256, 4),
    "gfx90a gfx942": (_CDNA, 512, 8),
    "gfx950": (_CDNA | {"lds_bytes": 160 * _KIB}, 512, 8),
    "gfx1030 gfx1031 gfx1032 gfx1033 gfx1034 gfx1035 gfx1036": (_RDNA, 1024, 16),
    "gfx1102 gfx1103 gfx1150 gfx1152 gfx1153": (_RDNA, 1024, 16),
    "gfx1100 gfx1101 gfx1151 gfx1200 gfx1201": (_RDNA, 1536, 24),
    "sm_90": (_RDNA | {"lds_bytes": 227 * _KIB}, 512, 8),
}
_MULTIPROCESSORS = {
    name: family | {"registers_per_lane": registers, "register_granule": granule}
    for names, (family, registers, granule) in _CHIPS.items()
    for name in names.split()
}


def convert(program: dict[str, Any]) -> dict[str, Any]:
    program = _with_formulas(program)
    return program | {
        "open_sizes": [
            {"name": name, "min": 1, "max": bound, "multiple_of": 1, "typical": bound}
            for name, bound in program["symbols"].items()
        ],
        "requirements": [],
        "blocks": [],
        "steps": [],
        "kept": [],
        "kernels": [_kernel(kernel) for kernel in program["kernels"]],
        "multiprocessor": _MULTIPROCESSORS[program["target"]],
        "launches": [_launch(**launch) for launch in program["launches"]],
    }


def _with_formulas(data: Any) -> Any:
    """An open size was `scale` times a `symbol` over `divisor`, rounded up."""
    match data:
        case {"symbol": str(name), "scale": int(scale), "divisor": int(divisor)}:
            formula = _named(name) if scale == 1 else f"{scale}*{_named(name)}"
            return {
                "formula": f"({formula} + {divisor - 1}) // {divisor}" if divisor > 1 else formula
            }
        case dict():
            return {key: _with_formulas(item) for key, item in data.items()}
        case list():
            return [_with_formulas(item) for item in data]
    return data


def _named(name: str) -> str:
    return name if name.isascii() and name.isidentifier() and not iskeyword(name) else repr(name)


def _kernel(kernel: dict[str, Any]) -> dict[str, Any]:
    sizes = ({"formula": _named(name)} for name in kernel["symbols"])
    scalars = [{"size": size, "role": "value", "bits": 32} for size in sizes]
    return kernel | {"scalars": scalars, "requirements": []}


def _launch(
    kernel: int, arguments: list[dict[str, Any]], alt_kernel: int | None = None, alt: bool = False
) -> dict[str, Any]:
    alternatives = []
    if alt_kernel is not None:
        condition = {"name": "fp16_alt", "default": alt}
        alternatives.append({"when": [condition], "launches": [_launch(alt_kernel, arguments)]})
    arguments = [argument | {"block": None} for argument in arguments]
    return {"kernel": kernel, "arguments": arguments, "alternatives": alternatives}
