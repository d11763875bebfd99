"""Requests to a worker, and their replies. A reply may also be an `Error`."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, NamedTuple

from rockfuse.build.options import Options
from rockfuse.graph.nodes import Network
from rockfuse.tiling.configs import GemmProblem
from rockfuse_dialects.transforms import Transform
from rockfuse_runtime import Program
from rockfuse_runtime.dtypes import DType

PROGRAM_STAGES = ("rock", "arranged", "solved", "split", "fused")
KERNEL_STAGES = ("scheduled", "gpu", "llvm", "llvm-ir", "asm")
# The stages that are no longer MLIR.
FINAL_STAGES = ("llvm-ir", "asm")
# The line between two modules in one text, as for mlir-opt's --split-input-file.
SEPARATOR = "// -----"


class Key(NamedTuple):
    """What a tuning result holds for. `forced` is the user's choice of solvers, if any."""

    problem: str
    fusion: str
    forced: str


@dataclass(frozen=True)
class Choice:
    """A solver (for a convolution), and the fields of its GEMM's or its rnn's config."""

    solver: str
    config: dict[str, Any]
    gemm: GemmProblem | None = field(default=None, repr=False, compare=False)


@dataclass(frozen=True)
class Site:
    """`code` is IR of the site alone. `constants` gives the shape and element type of each."""

    key: Key
    code: str
    constants: dict[str, tuple[tuple[int, ...], str]]
    multiply_adds: int
    sum_length: int


@dataclass(frozen=True)
class Offer:
    """`reason` says why a solver does not apply, or why it runs only when asked for."""

    solver: str
    applies: bool
    chosen: bool
    reason: str
    estimated_seconds: float | None


@dataclass(frozen=True)
class ProgramRequest:
    """`source` is a network, or IR of the `rock` stage."""

    source: Network | str
    options: Options
    choices: dict[Key, Choice] = field(default_factory=dict)


class PlanProgram(ProgramRequest):
    """The reply is a `Plan`."""


@dataclass(frozen=True)
class ShowProgram(ProgramRequest):
    """The reply is the IR at one of `PROGRAM_STAGES`."""

    stage: str = PROGRAM_STAGES[0]


class ListSolvers(ProgramRequest):
    """The reply maps each convolution's description to an `Offer` from every solver."""


class ListSites(ProgramRequest):
    """The reply is each distinct `Site`."""


class ListCandidates(ProgramRequest):
    """`source` is a site's code. The reply is its `Choice`s, the most promising first."""


@dataclass(frozen=True)
class BuildKernel:
    """`source` is one of a plan's kernels. The reply is a `Kernel`."""

    source: str


@dataclass(frozen=True)
class ShowKernel:
    """The reply is the text at each of `KERNEL_STAGES`."""

    source: str


@dataclass(frozen=True)
class RunPasses:
    """`source` is IR of any stage, and `choices` are by target. The reply is the new IR."""

    source: str
    passes: tuple[str, ...]
    choices: dict[str, dict[Key, Choice]]


Request = ProgramRequest | BuildKernel | ShowKernel | RunPasses


@dataclass(frozen=True)
class Packing:
    """A program's weight: the constant named `source`, seen through `chain`; or `values`."""

    source: str
    chain: tuple[Transform, ...]
    shape: tuple[int, ...]
    dtype: DType
    values: tuple[float, ...] | None


@dataclass(frozen=True)
class Plan:
    """A program that still lacks its kernels and its weights, and how to make both."""

    skeleton: Program
    kernel_sources: tuple[str, ...]
    packings: dict[str, Packing]
