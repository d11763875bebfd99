"""The chips that rockfuse compiles for. Passes ask a row for a feature, never for its name.

Compute units, clocks and bandwidths are those of a typical product. Only the cost model reads them.
The bandwidths of gfx90a and gfx942 are what streaming was measured to reach.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Literal

from rockfuse.hardware import memory
from rockfuse.hardware.instructions import (
    Instruction,
    mfma,
    mma_sync,
    on_vector_unit,
    wgmma,
    wmma_gfx11,
    wmma_gfx12,
)
from rockfuse_dialects.elements import is_float8
from rockfuse_runtime.errors import unknown

KIB = 1024
ON_VECTOR_UNIT = ".fma"
# Terms in one dot product, and the columns of a wave that multiplies on the vector unit.
_DOT_TERMS, _VECTOR_COLUMNS = {"f16": 2, "i8": 4}, 8


@dataclass(frozen=True, eq=False)
class Chip:
    name: str
    vendor: Literal["amd", "nvidia"]
    wave_size: int
    # For each operand type, the first is the one to use unless tuning finds otherwise.
    matrix_instructions: tuple[Instruction, ...]
    banks: memory.Banks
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
    # FMAs per clock and compute unit.
    vector_lanes: int = 64
    # Whether DPP can XOR a lane's number, and a permlane swap the halves of 32 lanes.
    has_lane_xor: bool = False
    # RDNA pairs its compute units as workgroup processors (WGPs), and HIP counts those.
    units_per_multiprocessor: int = 1
    # Whether matrix instructions accumulate in a second register file, as large as the first.
    separate_accumulators: bool = False
    lds_per_workgroup: int = 64 * KIB
    lds_per_unit: int = 64 * KIB
    flushes_f16_subnormals: bool = False
    # Whether one instruction adds an f32 to global memory.
    has_float_atomics: bool = False
    # Whether 16 bytes a lane can go from global memory to LDS, and a read of LDS can transpose.
    has_direct_loads: bool = False
    # Whether a load from global memory can transpose 16-bit elements among eight lanes.
    has_transposing_loads: bool = False
    # Whether two FMAs issue as one instruction, if their operands lie in different register banks.
    has_dual_issue: bool = False
    # Whether LLVM has to wait for all of a wave's loads before a barrier, as it has up to CDNA1.
    barrier_awaits_loads: bool = False
    # The last-level cache, in MiB: the Infinity Cache, or else L2.
    cache_mb: int = 4
    # Chiplets (XCDs) with an L2 cache each. They take workgroups in turn.
    chiplets: int = 1
    # The cache policy bits of a load and of a store that all workgroups see, as LLVM sets them
    # for an agent's relaxed atomics: glc; with dlc on RDNA1 and 2; sc1 on CDNA3; RDNA4's scope.
    coherent_policies: tuple[int, int] = (1, 0)
    # Names the cost model's weights for its matrix instructions.
    generation: str = ""
    # A dependent launch, and a grid barrier on a counter. AMD's are others' measurements: these two
    # on an RX 6900 XT, CDNA2's on an MI210 (RRZE-HPC/gpu-benches), and gfx942's on an MI300X (Kog).
    launch_seconds: float = 3.3e-6
    grid_barrier_seconds: float = 0.55e-6
    # What polling the data adds instead, where that passes between L2 caches (Kog, on an MI300X).
    polling_seconds: float = 0.0
    # Bytes per cycle and compute unit from L2: of its own data, and of what all units read alike.
    # AMD's is an MI210's (RRZE-HPC/gpu-benches). sm_90's are fitted to grid rnns on an H200.
    cache_bandwidths: tuple[int, int] = (27, 27)

    @property
    def simulated(self) -> bool:
        return self.vendor == "amd"

    @property
    def multiprocessors(self) -> int:
        """On a full-size card. A grid barrier's workgroups count on one each."""
        return self.compute_units // self.units_per_multiprocessor

    @property
    def assured_multiprocessors(self) -> int:
        """On nearly any card: AMD also sells a chip with up to a quarter of them disabled."""
        return self.multiprocessors * 3 // 4 if self.vendor == "amd" else self.multiprocessors

    @cached_property
    def instructions(self) -> dict[str, Instruction]:
        """By precision: an operand type, with `ON_VECTOR_UNIT` added to avoid the matrix unit."""
        matrix = {one.operand: one for one in reversed(self.matrix_instructions)}
        operands = ("f32", "f16", "bf16", "i8", *filter(is_float8, matrix))
        vector = {operand: self._on_vector_unit(operand) for operand in operands}
        return vector | matrix | {key + ON_VECTOR_UNIT: one for key, one in vector.items()}

    def other_shapes(self, precision: str) -> list[Instruction]:
        """The instructions that differ from the first for a precision only in their shape."""
        first = self.instructions[precision]
        return [
            other
            for other in self.matrix_instructions
            if (other.family, other.operand) == (first.family, first.operand) and other is not first
        ]

    def stationary_instruction(self, precision: str, rows: int) -> Instruction:
        """For a product whose b stays in registers: one wave issues it, and holds no b twice.

        It is the first, unless one with a smaller m takes all `rows` of a.
        """
        own = [
            it for it in self.matrix_instructions if it.operand == precision and not it.reads_lds
        ]
        if own:
            return next((one for one in own if rows <= one.m < own[0].m), own[0])
        first = self.instructions[precision]
        return on_vector_unit(first.operand, first.k, first.rate, 1, self.wave_size)

    def _on_vector_unit(self, operand: str) -> Instruction:
        """Where matrix instructions flush subnormals, dot products do too."""
        has_dots = self.has_dot_products and not self.flushes_f16_subnormals
        k, rows = _DOT_TERMS.get(operand, 1) if has_dots else 1, self.wave_size // _VECTOR_COLUMNS
        return on_vector_unit(operand, k, self.vector_lanes * k, rows, _VECTOR_COLUMNS)


# An MFMA's operand type, size, K and rate.
_MFMA_CDNA1 = (
    mfma("f32", 16, 4, 128),
    mfma("f16", 16, 16, 512),
    mfma("bf16", 16, 8, 256),
    mfma("i8", 16, 16, 512),
)
_MFMA_CDNA2 = (
    mfma("f32", 16, 4, 128),
    mfma("f16", 16, 16, 512),
    mfma("bf16", 16, 16, 512),
    mfma("i8", 16, 16, 512),
)
_MFMA_CDNA3 = (
    mfma("f32", 16, 4, 128),
    mfma("tf32", 16, 8, 512),
    mfma("f16", 16, 16, 1024),
    mfma("bf16", 16, 16, 1024),
    mfma("i8", 16, 32, 2048),
    mfma("f8E4M3FNUZ", 16, 32, 2048),
    mfma("f8E5M2FNUZ", 16, 32, 2048),
    mfma("f16", 32, 8, 1024),
    mfma("bf16", 32, 8, 1024),
)
_MFMA_CDNA4 = (
    mfma("f32", 16, 4, 128),
    mfma("f16", 16, 32, 2048),
    mfma("bf16", 16, 32, 2048),
    mfma("i8", 16, 64, 4096),
    mfma("f8E4M3FN", 16, 32, 2048),
    mfma("f8E5M2", 16, 32, 2048),
    mfma("f16", 32, 16, 2048),
    mfma("bf16", 32, 16, 2048),
)
_WMMA_RDNA3 = (wmma_gfx11("f16", 256), wmma_gfx11("bf16", 256), wmma_gfx11("i8", 256))
_WMMA_RDNA4 = (
    wmma_gfx12("f16", 512),
    wmma_gfx12("bf16", 512),
    *(wmma_gfx12(operand, 1024) for operand in ("i8", "f8E4M3FN", "f8E5M2")),
)
_MMA_HOPPER = (
    wgmma("tf32", 8, 1024),
    wgmma("f16", 16, 2048),
    wgmma("bf16", 16, 2048),
    wgmma("i8", 32, 4096),
    wgmma("f8E4M3FN", 32, 4096),
    wgmma("f8E5M2", 32, 4096),
    mma_sync("f16", 1024),
    mma_sync("bf16", 1024),
    mma_sync("f16", 1024, transposed=True),
    mma_sync("bf16", 1024, transposed=True),
)

_GCN5 = Chip(
    "gfx900",
    "amd",
    wave_size=64,
    matrix_instructions=(),
    banks=memory.CROSSED,  # measured only from CDNA3 and RDNA3 on
    compute_units=64,
    gigahertz=1.5,
    memory_gb_per_second=484,
    simds_per_unit=4,
    registers_per_simd_lane=256,
    register_granule=4,
    max_waves_per_simd=10,
    largest_memory_gb=16,
    has_dot_products=False,
    barrier_awaits_loads=True,
)
_CDNA1 = replace(
    _GCN5,
    generation="cdna1",
    launch_seconds=2.1e-6,
    grid_barrier_seconds=0.75e-6,
    matrix_instructions=_MFMA_CDNA1,
    separate_accumulators=True,
    has_float_atomics=True,
    has_dot_products=True,
)
_CDNA2 = replace(
    _CDNA1,
    generation="cdna2",
    matrix_instructions=_MFMA_CDNA2,
    registers_per_simd_lane=512,
    register_granule=8,
    max_waves_per_simd=8,
    separate_accumulators=False,
    barrier_awaits_loads=False,
)
_CDNA3 = replace(
    _CDNA2,
    generation="cdna3",
    matrix_instructions=_MFMA_CDNA3,
    gigahertz=2.1,
    chiplets=8,
    coherent_policies=(16, 16),
    launch_seconds=4.5e-6,
    grid_barrier_seconds=7.5e-6,
    polling_seconds=0.9e-6,
)
_CDNA4 = replace(
    _CDNA3,
    generation="cdna4",
    matrix_instructions=_MFMA_CDNA4,
    banks=memory.WIDE,
    gigahertz=2.2,
    lds_per_workgroup=160 * KIB,
    lds_per_unit=160 * KIB,
    has_direct_loads=True,
    launch_seconds=3.5e-6,  # the shortest of AITER's recorded kernels take 4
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
    has_lane_xor=True,
    coherent_policies=(5, 0),
    barrier_awaits_loads=False,
)
_RDNA2 = replace(
    _RDNA1, gigahertz=2.1, register_granule=16, max_waves_per_simd=16, has_dot_products=True
)
_RDNA3 = replace(
    _RDNA2,
    generation="rdna3",
    matrix_instructions=_WMMA_RDNA3,
    has_dual_issue=True,
    coherent_policies=(1, 0),
    gigahertz=2.4,
    has_float_atomics=True,
)
_RDNA3_WIDE = replace(_RDNA3, registers_per_simd_lane=1536, register_granule=24)
_RDNA4 = replace(
    _RDNA3_WIDE,
    matrix_instructions=_WMMA_RDNA4,
    banks=memory.IN_ORDER,
    has_transposing_loads=True,
    coherent_policies=(16, 16),
)


def _row(
    name: str, family: Chip, units: int, bandwidth: int, gb: int | None, **changes: Any
) -> Chip:
    changes |= {"compute_units": units, "memory_gb_per_second": bandwidth}
    return replace(family, name=name, largest_memory_gb=gb, **changes)


_ROWS = [
    _GCN5,
    _row("gfx906", _GCN5, 60, 1024, 32, gigahertz=1.75, has_dot_products=True),
    _row("gfx90c", _GCN5, 8, 51, None, gigahertz=2.0),
    _row("gfx908", _CDNA1, 120, 1200, 32, cache_mb=8),
    _row("gfx90a", _CDNA2, 104, 1300, 64, gigahertz=1.7, flushes_f16_subnormals=True, cache_mb=8),
    _row("gfx942", _CDNA3, 304, 4000, 256, cache_mb=256),
    _row("gfx950", _CDNA4, 256, 8000, 288, cache_mb=256),
    _row("gfx1010", _RDNA1, 40, 448, 16),
    _row("gfx1011", _RDNA1, 36, 512, 8, has_dot_products=True),
    _row("gfx1012", _RDNA1, 22, 224, 8, has_dot_products=True),
    _row("gfx1030", _RDNA2, 72, 512, 32, cache_mb=128),
    _row("gfx1031", _RDNA2, 40, 384, 12, cache_mb=96),
    _row("gfx1032", _RDNA2, 32, 256, 8, cache_mb=32),
    _row("gfx1033", _RDNA2, 8, 88, None),
    _row("gfx1034", _RDNA2, 16, 144, 8, cache_mb=16),
    _row("gfx1035", _RDNA2, 12, 77, None),
    _row("gfx1036", _RDNA2, 2, 77, None),
    _row("gfx1100", _RDNA3_WIDE, 96, 960, 48, cache_mb=96),
    _row("gfx1101", _RDNA3_WIDE, 60, 624, 28, cache_mb=64),
    _row("gfx1102", _RDNA3, 32, 288, 16, cache_mb=32),
    _row("gfx1103", _RDNA3, 12, 90, None),
    _row("gfx1150", _RDNA3, 16, 120, None),
    _row("gfx1151", _RDNA3_WIDE, 40, 256, None, cache_mb=32),
    _row("gfx1152", _RDNA3, 8, 120, None),
    _row("gfx1153", _RDNA3, 4, 120, None),
    _row("gfx1200", _RDNA4, 32, 320, 16, cache_mb=32),
    _row("gfx1201", _RDNA4, 64, 640, 32, cache_mb=64),
    Chip(
        "sm_90",
        "nvidia",
        wave_size=32,
        generation="hopper",
        launch_seconds=2.5e-6,
        grid_barrier_seconds=0.64e-6,
        cache_bandwidths=(42, 118),
        matrix_instructions=_MMA_HOPPER,
        banks=memory.IN_ORDER,
        vector_lanes=128,
        compute_units=132,
        gigahertz=1.75,
        memory_gb_per_second=3000,
        simds_per_unit=4,
        registers_per_simd_lane=512,
        register_granule=8,
        max_waves_per_simd=16,
        largest_memory_gb=144,
        has_dot_products=False,
        has_float_atomics=True,
        lds_per_workgroup=227 * KIB,
        lds_per_unit=227 * KIB,
        cache_mb=50,
    ),
]


CHIPS = {chip.name: chip for chip in _ROWS}
DEFAULT_TARGET = "gfx942"


def find(target: str) -> Chip:
    """Feature flags, as in "gfx90a:xnack-", are dropped: code objects run with any of them."""
    name = str(target).strip().lower().partition(":")[0]
    if name not in CHIPS:
        raise unknown("target", target, CHIPS)
    return CHIPS[name]
