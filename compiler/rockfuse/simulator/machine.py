"""Builds machine.c for this CPU, and runs a kernel's workgroups on it."""

from __future__ import annotations

import ctypes
import mmap
import platform
import tempfile
import threading
from collections.abc import Sequence
from functools import cache
from importlib import resources
from pathlib import Path
from typing import NamedTuple

import llvmlite.binding as llvm
import numpy as np

from rockfuse.build import cache as disk_cache
from rockfuse.hardware.chips import Chip
from rockfuse.simulator import abi
from rockfuse.toolchain import zig
from rockfuse_runtime import forking
from rockfuse_runtime.device import Dispatch
from rockfuse_runtime.errors import RunError
from rockfuse_runtime.program import Kernel

# By machine.c's numbers.
_FAULTS = (
    "",
    "{access} {place}, outside its buffers",
    "{access} LDS offset {address}, outside its LDS",
    "{access} LDS offset {address}, which nothing wrote",
    "{access} an address that is no multiple of that size",
    "is not at the barrier that others in its workgroup are at",
    "is not at the matrix or cross-lane instruction that others in its wave are at",
    "holds other operands than its twin in the lower half-wave",
    "{access} LDS offset {address}, where a load that was not waited for may land",
)
_MAP_NORESERVE = 0x4000
# These convert to bf16 with vcvtneps2bf16, which flushes subnormals. A GPU keeps them.
_UNUSED_FEATURES = "-avx512bf16,-avxneconvert"
_llvm_lock = forking.awaited_by_fork(threading.Lock())
_per_thread = threading.local()


class _Launch(ctypes.Structure):
    _fields_ = tuple(
        (name, ctypes.c_uint64)
        for name in (
            *("entry", "arguments", "buffers", "workgroups", "scratch", "lane_groups"),
            *("buffer_count", "workgroup_count", "resident"),
            *("grid_x", "threads", "wave_size", "lds_bytes", "banks", "flushes_subnormals"),
            *("max_pauses", "lds_cycles", "conflict_cycles"),
            *("fault", "fault_workgroup", "fault_thread"),
            *("fault_address", "fault_bytes", "fault_is_write"),
        )
    )


class LdsCycles(NamedTuple):
    total: int
    in_conflict: int


class NativeKernel:
    """A kernel's simulator bitcode, compiled for this CPU."""

    def __init__(self, kernel: Kernel) -> None:
        with _llvm_lock:
            _library()
            code = disk_cache.remembered(
                ["simulated kernel", _host(), kernel.simulator_bitcode], lambda: _native(kernel)
            )
            self._engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), _target_machine())
            self._engine.add_object_file(llvm.ObjectFileRef.from_data(code))
            self._engine.finalize_object()
            self.entry: int = self._engine.get_function_address(abi.ENTRY)


def run(
    dispatch: Dispatch,
    chip: Chip,
    workgroups: Sequence[int],
    resident: int = 1,
    max_pauses: int = 0,
) -> LdsCycles:
    """Runs these workgroups on the calling thread, with `resident` of them alive at once.

    With `max_pauses`, it stops each after so many barriers, and counts the cycles of LDS.
    """
    kernel, library = dispatch.kernel, _library()
    arguments = np.array([*(start for start, _ in dispatch.buffers), *dispatch.scalars], np.uint64)
    buffers, numbers = np.array(dispatch.buffers, np.uint64), np.array(workgroups, np.uint64)
    lane_groups = np.array(chip.banks.groups, np.uint8)
    each = library.sim_scratch_bytes(kernel.threads, kernel.resources.lds_bytes)
    launch = _Launch(
        entry=dispatch.function.entry,
        arguments=arguments.ctypes.data,
        buffers=buffers.ctypes.data,
        workgroups=numbers.ctypes.data,
        scratch=_scratch(each * resident),
        lane_groups=lane_groups.ctypes.data,
        banks=chip.banks.count,
        buffer_count=len(buffers),
        workgroup_count=len(numbers),
        resident=resident,
        max_pauses=max_pauses,
        grid_x=dispatch.grid[0],
        threads=kernel.threads,
        wave_size=chip.wave_size,
        lds_bytes=kernel.resources.lds_bytes,
        flushes_subnormals=chip.flushes_f16_subnormals,
    )
    library.sim_run(ctypes.byref(launch))
    if launch.fault:
        raise RunError(_describe(launch, dispatch))
    return LdsCycles(launch.lds_cycles, launch.conflict_cycles)


def _describe(launch: _Launch, dispatch: Dispatch) -> str:
    address, starts = launch.fault_address, [start for start, _ in dispatch.buffers]
    nearest = max((start for start in starts if start <= address), default=min(starts))
    what = _FAULTS[launch.fault].format(
        access=f"{'writes' if launch.fault_is_write else 'reads'} {launch.fault_bytes} bytes at",
        place=f"offset {address - nearest} of argument {starts.index(nearest)}",
        address=address,
    )
    who = f"thread {launch.fault_thread} of workgroup {launch.fault_workgroup}"
    return f"kernel {dispatch.kernel.name}: {who} {what}"


def reserve(nbytes: int) -> mmap.mmap:
    """Memory that takes no room until it is touched."""
    return mmap.mmap(-1, max(nbytes, 1), mmap.MAP_PRIVATE | _MAP_NORESERVE)


def _scratch(nbytes: int) -> int:
    """The address of this thread's stacks and LDS."""
    if len(getattr(_per_thread, "scratch", b"")) < nbytes:
        _per_thread.scratch = reserve(nbytes)
    return ctypes.addressof(ctypes.c_char.from_buffer(_per_thread.scratch))


@cache
def _host() -> str:
    if (platform.system(), platform.machine()) != ("Linux", "x86_64"):
        raise RunError("the simulator needs Linux on x86-64")
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    return llvm.get_host_cpu_features().flatten()


def _target_machine() -> llvm.TargetMachine:
    target = llvm.Target.from_default_triple()
    features = f"{_host()},{_UNUSED_FEATURES}"
    return target.create_target_machine(features=features, opt=1, jit=True)


def _native(kernel: Kernel) -> bytes:
    machine = _target_machine()
    with (
        llvm.create_context() as context,
        llvm.parse_bitcode(kernel.simulator_bitcode, context) as module,
    ):
        module.triple, module.data_layout = machine.triple, str(machine.target_data)
        return machine.emit_object(module)


@cache
def _library() -> ctypes.CDLL:
    source = resources.files(__package__).joinpath("machine.c").read_bytes()
    with tempfile.TemporaryDirectory() as folder:

        def build() -> bytes:
            Path(folder, "machine.c").write_bytes(source)
            flags = ["-O2", "-march=native", "-fPIC", "-ffreestanding", "-fno-strict-aliasing"]
            zig.run(["clang", *flags, "-fvisibility=hidden", "-c", "machine.c"], folder)
            zig.run(["ld.lld", "-shared", "machine.o", "-o", "built.so"], folder)
            return Path(folder, "built.so").read_bytes()

        path = Path(folder, "machine.so")
        path.write_bytes(disk_cache.remembered(["simulator", _host(), source], build))
        llvm.load_library_permanently(str(path))
        library = ctypes.CDLL(str(path))
    for name in ("__extendhfsf2", "__truncsfhf2", "__truncsfbf2"):
        llvm.add_symbol(name, ctypes.cast(library[name], ctypes.c_void_p).value)
    library.sim_scratch_bytes.restype = ctypes.c_uint64
    library.sim_scratch_bytes.argtypes = (ctypes.c_uint64, ctypes.c_uint64)
    return library
