"""How many workgroups fit, after clr's ihipOccupancyMaxActiveBlocksPerMultiprocessor.

It reads the code object, and shares no table with the compiler.
"""

from rockfuse.toolchain import code_objects

# Vector registers for each lane of a SIMD, and the granule in which they are given out.
_REGISTERS = {
    "gfx90a": (512, 8),
    "gfx942": (512, 8),
    "gfx1030": (1024, 16),
    "gfx1100": (1536, 24),
    "gfx1151": (1536, 24),
    "gfx1201": (1536, 24),
}
_CDNA_SCALAR_REGISTERS = 800


def per_multiprocessor(code_object, *, simds=4, lds_bytes=1 << 16):
    """HIP takes a WGP to have 64 KiB of LDS, though it has twice that."""
    metadata = code_objects.metadata(code_object)
    (note,) = metadata["amdhsa.kernels"]
    target = metadata["amdhsa.target"].rpartition("-")[2]
    registers, granule = _REGISTERS[target]
    waves = registers // (-(-note[".vgpr_count"] // granule) * granule)
    if target.startswith("gfx9"):
        waves = min(waves, 8, _CDNA_SCALAR_REGISTERS // (-(-note[".sgpr_count"] // 16) * 16))
    else:
        assert note[".workgroup_processor_mode"]
    threads = simds * min(waves, 16) * note[".wavefront_size"]
    by_lds = lds_bytes // max(note[".group_segment_fixed_size"], 1)
    return min(threads // note[".reqd_workgroup_size"][0], by_lds)
