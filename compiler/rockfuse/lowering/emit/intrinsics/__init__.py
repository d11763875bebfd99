"""Each vendor's own instructions, behind one interface."""

from rockfuse.hardware.chips import Chip
from rockfuse.lowering.emit.intrinsics.amd import AmdIntrinsics
from rockfuse.lowering.emit.intrinsics.nvidia import NvidiaIntrinsics
from rockfuse.lowering.emit.intrinsics.portable import Intrinsics

__all__ = ["Intrinsics", "intrinsics_for"]


def intrinsics_for(chip: Chip) -> Intrinsics:
    return AmdIntrinsics(chip) if chip.vendor == "amd" else NvidiaIntrinsics(chip)
