"""How workgroups share a recurrent layer, and where its weights stay meanwhile.

A workgroup has `block_b` samples of one direction, and one of `slices` shares of the units.
- "batch": one slice. The workgroup holds all weights, and needs no other.
- "grid": the slices of a block exchange their states through memory. They wait at a grid
  barrier, or poll the states.
- "step": the same, with a launch for each step, whose product is an ordinary GEMM.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import astuple, dataclass
from functools import cached_property
from typing import Any

from rockfuse.hardware.chips import Chip
from rockfuse.hardware.instructions import Instruction
from rockfuse.hardware.memory import ACCESS_BYTES
from rockfuse.tiling.configs import MAX_REGISTERS, GemmConfig
from rockfuse_dialects.elements import element_bytes
from rockfuse_dialects.sizes import ceil_div, round_up

STRATEGIES = ("batch", "grid", "step")
# A thread's neighbouring units, at most; and what a vector's gates are padded to.
RUN, VECTOR_UNITS = 4, 8
# Loads of a vector from memory that each lane keeps in flight.
LOADS_AHEAD = 8
# Each grid barrier's 64-bit counter has a cache line to itself.
COUNTER_STRIDE = 16
# The steps that a grid's exchange has slots for, behind a barrier and if polled. See emit/ring.py.
PLAIN_SLOTS, RING_SLOTS = 2, 16
SIMDS_PER_WORKGROUP = 4
_SPARE_REGISTERS, _REGISTERS_PER_RETRY = 44, 24
# For a fused input's addresses and fragments. Without them, ptxas spills in a 128-unit LSTM.
_INPUT_REGISTERS = 16


@dataclass(frozen=True)
class Product:
    """(gates, units) from a vector of (vector_gates, vector_units)."""

    gates: int
    units: int
    vector_gates: int
    vector_units: int

    @property
    def k(self) -> int:
        return self.vector_gates * round_up(self.vector_units, VECTOR_UNITS)


@dataclass(frozen=True)
class RnnProblem:
    """Per unit and step, the cell takes `cell_instructions`, and has `held_bytes` waiting.

    With an `input`, the kernel forms that product too. It `shares_accumulators` with the state's
    product if the cell only adds the two.
    """

    directions: int
    batch: int
    steps: int
    products: tuple[Product, ...]
    precision: str
    cell_instructions: int
    held_bytes: int
    input: Product | None = None
    shares_accumulators: bool = False


@dataclass(frozen=True)
class RnnConfig:
    """`waves_k` waves share each product's K. For "step", `gemm` is a GemmConfig's fields.

    A grid that `polls` waits for the states themselves, and not at a barrier. Slices form teams of
    `split_k`, in which each takes a part of K for all the team's units, and they trade their sums.
    An `interleaved` "batch" has two blocks, and runs the cell of one during the other's product.
    """

    strategy: str
    block_b: int
    slices: int
    threads: int
    waves_k: tuple[int, ...]
    gemm: tuple[Any, ...] = ()
    polls: bool = False
    split_k: int = 1
    interleaved: bool = False

    def __post_init__(self) -> None:
        if self.gemm:  # stored results may lack the later fields
            object.__setattr__(self, "gemm", astuple(GemmConfig(*self.gemm)))

    @staticmethod
    def stored(fields: Mapping[str, Any]) -> RnnConfig | None:
        """None if it lacks a field that has no default, or has one of a later release."""
        try:
            return RnnConfig(**fields)
        except TypeError:
            return None

    def units(self, width: int) -> int:
        """A slice's share of so many."""
        return round_up(ceil_div(round_up(width, VECTOR_UNITS), self.slices), RUN)

    def run(self, width: int) -> int:
        """The neighbouring units that a thread takes."""
        share = self.block_b * self.units(width) // self.threads
        return RUN if share >= RUN else 2 if share >= 2 else 1

    def per_thread(self, width: int) -> int:
        return round_up(ceil_div(self.block_b * self.units(width), self.threads), self.run(width))

    @property
    def mail_distances(self) -> range:
        """How far round its team a slice sends sums. Its own need to go only to a later launch."""
        return range(self.strategy != "step", self.split_k)

    @property
    def launches_per_product(self) -> int:
        """For "step". With split-K, one multiplies, and the next adds up and runs the cell."""
        return min(self.split_k, 2)

    @property
    def blocks(self) -> int:
        """Of `block_b` samples, in a workgroup."""
        return 1 + self.interleaved

    def workgroups(self, problem: RnnProblem) -> int:
        samples = self.blocks * self.block_b
        return ceil_div(problem.batch, samples) * problem.directions * self.slices


@dataclass(frozen=True)
class Share:
    """A workgroup's part of one product. A fragment is a lane's part of one tile and one slab."""

    product: Product
    config: RnnConfig
    waves_k: int
    chip: Chip
    precision: str

    @staticmethod
    def all_of(problem: RnnProblem, config: RnnConfig, chip: Chip) -> list[Share]:
        """The input's comes last."""
        pairs = list(zip(problem.products, config.waves_k, strict=True))
        pairs += [(problem.input, config.waves_k[0])] if problem.input else []
        return [Share(it, config, waves_k, chip, problem.precision) for it, waves_k in pairs]

    @cached_property
    def instruction(self) -> Instruction:
        return self.chip.stationary_instruction(self.precision, self.config.block_b)

    @property
    def element_bytes(self) -> int:
        return element_bytes(self.precision)

    @property
    def waves_n(self) -> int:
        return self.config.threads // self.chip.wave_size // self.waves_k

    @property
    def tiles_m(self) -> int:
        return ceil_div(self.config.block_b, self.instruction.m)

    @property
    def teams(self) -> int:
        return self.config.slices // self.config.split_k

    @property
    def units(self) -> int:
        """Those of its team."""
        return self.config.units(self.product.units) * self.config.split_k

    @cached_property
    def tiles_n(self) -> int:
        return ceil_div(self.product.gates * self.units, self.instruction.n * self.waves_n)

    @property
    def rows(self) -> int:
        """Rows of the weights: each gate's units, and then padding."""
        if self.config.gemm:
            return GemmConfig(*self.config.gemm).block_m
        return self.tiles_n * self.waves_n * self.instruction.n

    @property
    def slabs(self) -> int:
        return ceil_div(self.padded_k, self.instruction.slab_k * self.waves_k)

    @property
    def polls_whole_vector(self) -> bool:
        """Whether a lane can have all its loads of the vector in flight, and so poll those."""
        nbytes = self.samples_together * self.instruction.fragment_k * self.element_bytes
        return (
            self.config.polls and self.tiles_m * self.slabs * nbytes <= LOADS_AHEAD * ACCESS_BYTES
        )

    @property
    def samples_together(self) -> int:
        """How many of an instruction's samples a lane supplies."""
        return self.instruction.operand_rows[0] if self.config.block_b >= self.instruction.m else 1

    @property
    def vector_slot(self) -> int:
        """The elements of a block's vector, in whole slabs."""
        return self.config.block_b * round_up(self.product.k, self.instruction.slab_k)

    @property
    def mail_slot(self) -> int:
        """The partial sums that all slices of a block send to their teams."""
        config, gates = self.config, self.product.gates
        return self.teams * len(config.mail_distances) * gates * config.block_b * self.units

    @cached_property
    def padded_k(self) -> int:
        """Of the workgroup's part."""
        part = ceil_div(self.product.k, self.config.split_k)
        if self.config.gemm:
            return round_up(part, GemmConfig(*self.config.gemm).block_k)
        return round_up(part, self.instruction.slab_k * self.waves_k)

    @property
    def fragments(self) -> int:
        return self.slabs * self.tiles_n

    @property
    def fragment_registers(self) -> int:
        elements = self.instruction.operand_rows[1] * self.instruction.fragment_k
        return elements * element_bytes(self.instruction.register_type) // 4

    @property
    def fragment_bytes(self) -> int:
        """One fragment of every wave."""
        tile = self.instruction.n * self.instruction.slab_k * self.element_bytes
        return tile * self.waves_n * self.waves_k

    @property
    def accumulator_registers(self) -> int:
        return self.tiles_m * self.tiles_n * self.instruction.c.width

    @property
    def sum_stride(self) -> int:
        """Floats from one sample's sums to the next's in LDS, staggered across the banks."""
        if self.instruction.operand_rows[0] > 1:
            return round_up(self.rows, 16) + 8
        return round_up(self.rows, 32) + 4

    @property
    def sum_bytes(self) -> int:
        return self.waves_k * self.config.block_b * self.sum_stride * 4

    @property
    def vector_stride(self) -> int:
        """Bytes from one row of the vectors to the next in LDS, likewise."""
        row = self.samples_together * self.padded_k * self.element_bytes
        # With mma.sync, four neighbouring lanes read 64 bytes of a row, unless it is interleaved.
        return round_up(row, 128) + (
            64 if self.instruction.lane_rows > self.samples_together else 16
        )

    @property
    def vector_bytes(self) -> int:
        return self.config.block_b // self.samples_together * self.vector_stride


@dataclass(frozen=True)
class WeightPlacement:
    """How many of a product's fragments stay in registers, and in LDS. Each step loads the rest.

    LLVM's scheduler may have all of those in LDS in flight at once, on their way in or out, and
    spill however few stay in registers. So after a spill they are `fenced` by scheduling barriers.
    """

    registers: int
    lds: int
    fenced: bool = False


def loads_a_step_ahead(problem: RnnProblem, config: RnnConfig) -> bool:
    """Whether sequences are loaded a step ahead, since a step is too short to hide a load."""
    return config.strategy == "batch" and len(problem.products) == 1 and problem.precision != "f32"


def sum_starts(problem: RnnProblem, shares: list[Share]) -> tuple[list[int], int]:
    """Where each product's sums lie in a block of LDS, and its bytes.

    Products take turns at the block, but the cell reads an input's sums along with the state's.
    """
    starts = [0] * len(shares)
    if problem.input and not problem.shares_accumulators:
        starts[-1] = shares[0].sum_bytes
    return starts, max(start + it.sum_bytes for start, it in zip(starts, shares, strict=True))


def weight_placements(
    problem: RnnProblem, config: RnnConfig, chip: Chip, spill_retries: int = 0
) -> list[WeightPlacement] | None:
    """None if there is no room even without the weights."""
    shares, waves = Share.all_of(problem, config, chip), config.threads // chip.wave_size
    per_thread = config.blocks * max(config.per_thread(it.units) for it in problem.products)
    limit = chip.registers_per_simd_lane // max(ceil_div(waves, SIMDS_PER_WORKGROUP), 2)
    registers = (
        min(limit, MAX_REGISTERS)
        - _SPARE_REGISTERS
        - max(it.accumulator_registers for it in shares)
    )
    registers -= (
        per_thread * problem.held_bytes * (3 if loads_a_step_ahead(problem, config) else 2) // 8
    )
    if problem.input:  # this step's, and the next one's
        inputs = config.blocks * config.per_thread(problem.input.vector_units)
        registers -= inputs * shares[-1].element_bytes // 2
        registers -= _INPUT_REGISTERS
    lds = chip.lds_per_workgroup - config.blocks * sum_starts(problem, shares)[1]
    if config.strategy == "batch":
        lds -= config.blocks * sum(it.vector_bytes for it in shares)
    else:
        registers -= (LOADS_AHEAD + 4) * ACCESS_BYTES // 4  # and their addresses
    if min(registers, lds) < 0:
        return None
    registers = max(registers - spill_retries * _REGISTERS_PER_RETRY, 0)
    found = []
    for share in shares:
        held = min(share.fragments, registers // share.fragment_registers)
        shared = min(share.fragments - held, lds // share.fragment_bytes)
        registers = registers - held * share.fragment_registers
        lds = lds - shared * share.fragment_bytes
        found.append(WeightPlacement(held, shared, spill_retries > 0))
    return found


def streams_weights(problem: RnnProblem, config: RnnConfig, chip: Chip) -> bool:
    """Whether a persistent kernel loads some of them again at each step."""
    if config.strategy == "step":
        return False
    held = sum(it.registers + it.lds for it in weight_placements(problem, config, chip) or ())
    return held < sum(share.fragments for share in Share.all_of(problem, config, chip))
