"""What an AMD code object says about itself."""

from __future__ import annotations

import io
from typing import Any

from rockfuse_runtime.program import Resources

_METADATA_NOTE = 32


def metadata(code_object: bytes) -> dict[str, Any]:
    """The note that the HIP runtime reads: the target, and each kernel's arguments and needs."""
    import msgpack
    from elftools.elf.elffile import ELFFile  # only AMD targets need these two

    notes = ELFFile(io.BytesIO(code_object)).get_section_by_name(".note").iter_notes()
    return msgpack.unpackb(next(it["n_desc"] for it in notes if it["n_type"] == _METADATA_NOTE))


def resources(code_object: bytes) -> Resources:
    (kernel,) = metadata(code_object)["amdhsa.kernels"]
    spilled = kernel[".vgpr_spill_count"] + kernel[".sgpr_spill_count"]
    return Resources(
        lds_bytes=kernel[".group_segment_fixed_size"],
        vector_registers=kernel[".vgpr_count"],
        scalar_registers=kernel[".sgpr_count"],
        spilled_registers=max(spilled, kernel[".private_segment_fixed_size"] // 4),
    )
