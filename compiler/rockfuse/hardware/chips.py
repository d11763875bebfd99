"""The chips that rockfuse compiles for. Passes ask a row for a feature, never for its name.

Compute units, clocks and bandwidths are those of a typical product. Only the cost model reads them.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any, Literal

from rockfuse_runtime.errors import unknown

KIB = 1024
ON_VECTOR_UNIT = ".fma"


@dataclass(frozen=True)
class Lanes:
    """Which lane holds which part of a product c[m, n] = sum over k of a[m, k] * b[n, k].

    Lane `l` holds row `l % rows` of c, and is in group `l // rows`. Its element `e` of c lies in
    column `group * group_step + e * element_step`. It supplies that row of a, and row `l % columns`
    of b (or row `group`, if lanes exchange no data). If `splits_k`, each group supplies its own
    share of k; otherwise every lane supplies all of it.
    """

    rows: int
    columns: int
    groups: int
    group_step: int
    element_step: int
    splits_k: bool
    exchanges: bool = True
    # NVIDIA's way: a lane also holds the row 8 further on, and neighbouring lanes differ in group.
    paired: bool = False

    @property
    def elements(self) -> int:
        return self.columns // self.groups


@dataclass(frozen=True)
class Instruction:
    """A multiply-accumulate over `depth` values of k. `rate`: multiply-adds per clock and unit."""

    family: Literal["mfma", "wmma", "wgmma", "mma", "dot", "fma"]
    lanes: Lanes
    depth: int
    rate: int

    @property
    def is_matrix(self) -> bool:
        return self.family not in ("fma", "dot")

    @property
    def lane_depth(self) -> int:
        """How many values of k one lane supplies."""
        return self.depth // self.lanes.groups if self.lanes.splits_k else self.depth


@dataclass(frozen=True, eq=False)
class Chip:
    """`instructions` are keyed by precision: the operands' element type, or "tf32".

    A key that ends in `ON_VECTOR_UNIT` has the best FMA or dot product for its type.
    """

    name: str
    vendor: Literal["amd", "nvidia"]
    wave_size: int
    instructions: dict[str, Instruction]
    compute_units: int
    gigahertz: float
    memory_gb_per_second: int
    simds_per_unit: int
    registers_per_simd_lane: int
    # Registers are given to a wave in blocks of so many.
    register_granule: int
    max_waves_per_simd: int
    # Of the largest card with this chip, in GiB. An integrated GPU has the host's.
    largest_memory_gb: int | None
    has_dot_products: bool
    # RDNA pairs its compute units as workgroup processors (WGPs), and HIP counts those.
    units_per_multiprocessor: int = 1
    # Whether matrix instructions accumulate in a second register file, as large as the first.
    separate_accumulators: bool = False
    lds_per_workgroup: int = 64 * KIB
    lds_per_unit: int = 64 * KIB
    flushes_f16_subnormals: bool = False

    @property
    def simulated(self) -> bool:
        return self.vendor == "amd"

    @property
    def assured_units(self) -> int:
        """The compute units that a grid barrier counts on. AMD sells each chip in several sizes."""
        return self.compute_units * 5 // 8 if self.vendor == "amd" else self.compute_units

    def stationary_instruction(self, precision: str) -> Instruction:
        """For a product whose b stays in registers: one wave issues it, and holds no b twice."""
        instruction = self.instructions[precision]
        if instruction.family == "wgmma":
            return Instruction("mma", _MMA, instruction.depth, instruction.rate // 2)
        if instruction.lanes.exchanges:
            return instruction
        return replace(
            instruction,
            lanes=replace(_SCALAR, rows=1, columns=self.wave_size, groups=self.wave_size),
        )


_MFMA = Lanes(rows=16, columns=16, groups=4, group_step=4, element_step=1, splits_k=True)
_WMMA_GFX11 = Lanes(rows=16, columns=16, groups=2, group_step=1, element_step=2, splits_k=False)
_WMMA_GFX12 = Lanes(rows=16, columns=16, groups=2, group_step=8, element_step=1, splits_k=True)
_WGMMA = Lanes(rows=64, columns=8, groups=4, group_step=2, element_step=1, splits_k=False)
_MMA = Lanes(16, 8, groups=4, group_step=2, element_step=1, splits_k=True, paired=True)
_SCALAR = Lanes(4, 8, groups=8, group_step=1, element_step=1, splits_k=False, exchanges=False)


def _matrix(
    family: Literal["mfma", "wmma", "wgmma"], lanes: Lanes, **shapes: tuple[int, int]
) -> dict[str, Instruction]:
    """Each keyword gives a precision's (depth, rate)."""
    return {key: Instruction(family, lanes, *shape) for key, shape in shapes.items()}


_GCN5 = Chip(
    "gfx900",
    "amd",
    wave_size=64,
    instructions={},
    compute_units=64,
    gigahertz=1.5,
    memory_gb_per_second=484,
    simds_per_unit=4,
    registers_per_simd_lane=256,
    register_granule=4,
    max_waves_per_simd=10,
    largest_memory_gb=16,
    has_dot_products=False,
)
_CDNA1 = replace(
    _GCN5,
    instructions=_matrix("mfma", _MFMA, f32=(4, 128), f16=(16, 512), bf16=(8, 256), i8=(16, 512)),
    separate_accumulators=True,
    has_dot_products=True,
)
_CDNA2 = replace(
    _CDNA1,
    instructions=_CDNA1.instructions | _matrix("mfma", _MFMA, bf16=(16, 512)),
    registers_per_simd_lane=512,
    register_granule=8,
    max_waves_per_simd=8,
    separate_accumulators=False,
)
_RDNA1 = replace(
    _GCN5,
    wave_size=32,
    gigahertz=1.8,
    simds_per_unit=2,
    registers_per_simd_lane=1024,
    register_granule=8,
    max_waves_per_simd=20,
    units_per_multiprocessor=2,
)
_RDNA2 = replace(
    _RDNA1, gigahertz=2.1, register_granule=16, max_waves_per_simd=16, has_dot_products=True
)
_RDNA3 = replace(
    _RDNA2,
    instructions=_matrix("wmma", _WMMA_GFX11, f16=(16, 256), bf16=(16, 256), i8=(16, 256)),
    gigahertz=2.4,
)
_RDNA3_WIDE = replace(_RDNA3, registers_per_simd_lane=1536, register_granule=24)
_RDNA4 = replace(
    _RDNA3_WIDE,
    instructions=_matrix("wmma", _WMMA_GFX12, f16=(16, 512), bf16=(16, 512), i8=(16, 1024)),
)


def _row(
    name: str, family: Chip, units: int, bandwidth: int, memory: int | None, **changes: Any
) -> Chip:
    sizes = {"compute_units": units, "memory_gb_per_second": bandwidth, "largest_memory_gb": memory}
    return replace(family, name=name, **sizes, **changes)


_ROWS = [
    _GCN5,
    _row("gfx906", _GCN5, 60, 1024, 32, gigahertz=1.75, has_dot_products=True),
    _row("gfx90c", _GCN5, 8, 51, None, gigahertz=2.0),
    _row("gfx908", _CDNA1, 120, 1200, 32),
    _row("gfx90a", _CDNA2, 104, 1600, 64, gigahertz=1.7, flushes_f16_subnormals=True),
    _row(
        "gfx942",
        _CDNA2,
        304,
        5300,
        256,
        instructions=_matrix(
            "mfma",
            _MFMA,
            f32=(4, 128),
            tf32=(8, 512),
            f16=(16, 1024),
            bf16=(16, 1024),
            i8=(32, 2048),
        ),
        gigahertz=2.1,
    ),
    _row(
        "gfx950",
        _CDNA2,
        256,
        8000,
        288,
        instructions=_matrix(
            "mfma", _MFMA, f32=(4, 128), f16=(32, 2048), bf16=(32, 2048), i8=(64, 4096)
        ),
        gigahertz=2.2,
        lds_per_workgroup=160 * KIB,
        lds_per_unit=160 * KIB,
    ),
    _row("gfx1010", _RDNA1, 40, 448, 16),
    _row("gfx1011", _RDNA1, 36, 512, 8, has_dot_products=True),
    _row("gfx1012", _RDNA1, 22, 224, 8, has_dot_products=True),
    _row("gfx1030", _RDNA2, 72, 512, 32),
    _row("gfx1031", _RDNA2, 40, 384, 12),
    _row("gfx1032", _RDNA2, 32, 256, 8),
    _row("gfx1033", _RDNA2, 8, 88, None),
    _row("gfx1034", _RDNA2, 16, 144, 8),
    _row("gfx1035", _RDNA2, 12, 77, None),
    _row("gfx1036", _RDNA2, 2, 77, None),
    _row("gfx1100", _RDNA3_WIDE, 96, 960, 48),
    _row("gfx1101", _RDNA3_WIDE, 60, 624, 28),
    _row("gfx1102", _RDNA3, 32, 288, 16),
    _row("gfx1103", _RDNA3, 12, 90, None),
    _row("gfx1150", _RDNA3, 16, 120, None),
    _row("gfx1151", _RDNA3_WIDE, 40, 256, None),
    _row("gfx1152", _RDNA3, 8, 120, None),
    _row("gfx1153", _RDNA3, 4, 120, None),
    _row("gfx1200", _RDNA4, 32, 320, 16),
    _row("gfx1201", _RDNA4, 64, 640, 32),
    Chip(
        "sm_90",
        "nvidia",
        wave_size=32,
        instructions=_matrix(
            "wgmma", _WGMMA, tf32=(8, 1024), f16=(16, 2048), bf16=(16, 2048), i8=(32, 4096)
        ),
        compute_units=132,
        gigahertz=1.75,
        memory_gb_per_second=3000,
        simds_per_unit=4,
        registers_per_simd_lane=512,
        register_granule=8,
        max_waves_per_simd=16,
        largest_memory_gb=144,
        has_dot_products=False,
        lds_per_workgroup=227 * KIB,
        lds_per_unit=227 * KIB,
    ),
]


def _with_vector_unit(chip: Chip) -> Chip:
    """Where matrix instructions flush subnormals, dot products do too."""
    lanes = replace(_SCALAR, rows=chip.wave_size // _SCALAR.groups)
    rate = 64 if chip.vendor == "amd" else 128
    found = dict.fromkeys(("f32", "f16", "bf16", "i8"), Instruction("fma", lanes, 1, rate))
    if chip.has_dot_products and not chip.flushes_f16_subnormals:
        found |= {key: Instruction("dot", lanes, n, rate * n) for key, n in (("f16", 2), ("i8", 4))}
    added = {key + ON_VECTOR_UNIT: instruction for key, instruction in found.items()}
    return replace(chip, instructions=found | chip.instructions | added)


CHIPS = {chip.name: _with_vector_unit(chip) for chip in _ROWS}
DEFAULT_TARGET = "gfx942"


def find(target: str) -> Chip:
    """Feature flags, as in "gfx90a:xnack-", are dropped: code objects run with any of them."""
    name = str(target).strip().lower().partition(":")[0]
    if name not in CHIPS:
        raise unknown("target", target, CHIPS)
    return CHIPS[name]
