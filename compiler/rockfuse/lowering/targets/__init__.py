"""From the `gpu` dialect to each vendor's machine code, and to the simulator's."""

from rockfuse.hardware.chips import Chip
from rockfuse.lowering.targets.amdgpu import AmdGpu
from rockfuse.lowering.targets.nvptx import NvPtx
from rockfuse.lowering.targets.target import Target

__all__ = ["Target", "target_for"]


def target_for(chip: Chip) -> Target:
    return AmdGpu(chip) if chip.vendor == "amd" else NvPtx(chip)
