"""Requests to a worker, and their replies. A reply may also be an `Error`."""

from __future__ import annotations

from dataclasses import dataclass

from rockfuse.graph.nodes import Network
from rockfuse.options import Options
from rockfuse_dialects.transforms import Transform
from rockfuse_runtime import Program
from rockfuse_runtime.dtypes import DType

PROGRAM_STAGES = ("rock", "solved", "split", "fused")
KERNEL_STAGES = ("scheduled", "gpu", "llvm", "llvm-ir", "asm")


@dataclass(frozen=True)
class PlanProgram:
    """`source` is a network, or IR of the `rock` stage. The reply is a `Plan`."""

    source: Network | str
    options: Options


@dataclass(frozen=True)
class ShowProgram:
    """The reply is the IR at one of `PROGRAM_STAGES`."""

    source: Network | str
    options: Options
    stage: str


@dataclass(frozen=True)
class ListProblems:
    """The reply is a `GemmProblem` for each GEMM that the solvers make of the program."""

    source: Network | str
    options: Options


@dataclass(frozen=True)
class BuildKernel:
    """`source` is one of a plan's kernels. The reply is a `Kernel`."""

    source: str


@dataclass(frozen=True)
class ShowKernel:
    """The reply is the text at one of `KERNEL_STAGES`."""

    source: str
    stage: str


Request = PlanProgram | ShowProgram | ListProblems | BuildKernel | ShowKernel


@dataclass(frozen=True)
class Packing:
    """One of a program's weights: the constant named `source`, seen through `chain`."""

    source: str
    chain: tuple[Transform, ...]
    shape: tuple[int, ...]
    dtype: DType


@dataclass(frozen=True)
class Plan:
    """A program that still lacks its kernels and its weights, and how to make both."""

    skeleton: Program
    kernel_sources: tuple[str, ...]
    packings: dict[str, Packing]
