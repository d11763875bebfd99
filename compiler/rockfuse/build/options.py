"""The choices about how to compute. They travel in the IR, as an attribute of the module."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Literal

from rockfuse.build import solver_names
from rockfuse.hardware import chips


@dataclass(frozen=True)
class Options:
    target: str
    allow_tf32: bool = False
    deterministic: bool = True
    # The solvers that a convolution may take; empty leaves it to the cost model.
    solver: str = ""
    # The fields of a GemmConfig for every GEMM; empty leaves it to the cost model.
    gemm_config: tuple[Any, ...] = ()
    # Whether a product may get kernels that repack its operands or add up its split sums.
    helper_kernels: bool = True
    # The fields of an AttentionConfig for every attention; empty leaves it to the cost model.
    attention_config: tuple[Any, ...] = ()
    # Pairs of a field and its value, which every RnnConfig must have.
    rnn_config: tuple[tuple[str, Any], ...] = ()
    # Whether a recurrence forms its input product itself; "always" is wherever the weights fit.
    fuse_rnn_inputs: Literal["auto", "always", "never"] = "auto"
    # Likewise, whether it sums its outputs over time, as for the gradient of a bias.
    sum_in_recurrences: Literal["auto", "always", "never"] = "auto"
    # Whether GEMMs that each read the rows of the one before share a kernel.
    chain_gemms: Literal["auto", "always", "never"] = "auto"

    def __post_init__(self) -> None:
        object.__setattr__(self, "solver", ",".join(solver_names.parse(self.solver)))
        for flag in ("allow_tf32", "deterministic"):  # callers may pass 0 or 1
            object.__setattr__(self, flag, bool(getattr(self, flag)))

    @property
    def chip(self) -> chips.Chip:
        return chips.CHIPS[self.target]

    def precision(self, element: str) -> str:
        """The key of the instruction that multiplies operands of this type."""
        relaxed = element == "f32" and self.allow_tf32 and "tf32" in self.chip.instructions
        return "tf32" if relaxed else element
