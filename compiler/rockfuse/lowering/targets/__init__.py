"""The back ends: what differs between vendors, and the simulator's rewrite of AMD kernels."""

from rockfuse.hardware.chips import Chip
from rockfuse.lowering.targets.amdgpu import AmdGpu
from rockfuse.lowering.targets.backend import Backend
from rockfuse.lowering.targets.nvptx import NvPtx


def backend_for(chip: Chip) -> Backend:
    return AmdGpu(chip) if chip.vendor == "amd" else NvPtx(chip)
