"""AMD GPUs, through hip-python."""

from __future__ import annotations

import ctypes
import os
import platform
from collections.abc import Sequence
from typing import Any

from rockfuse_runtime import dlpack, hip_library
from rockfuse_runtime.device import Dispatch
from rockfuse_runtime.errors import NoDeviceError, RunError
from rockfuse_runtime.gpu import GpuDevice, KernelArguments
from rockfuse_runtime.program import Kernel

# Earlier releases run a module's cooperative launch at once, and leave it out of the capture.
_CAPTURES_COOPERATIVE_LAUNCHES = (6, 4)


class HipDevice(GpuDevice):
    kind = prefix = "hip"
    create_stream_call = "StreamCreateWithFlags"
    create_event_call = "EventCreateWithFlags"
    cooperative_launch_call = "ModuleLaunchCooperativeKernel"
    occupancy_call = "ModuleOccupancyMaxActiveBlocksPerMultiprocessor"
    instantiate_call = "GraphInstantiateWithFlags"
    has_cooperative_nodes = False

    def __init__(self, ordinal: int = 0) -> None:
        super().__init__()
        self.library = hip_library.load()
        self.api, self.ordinal = self.library.api, ordinal
        try:
            self.device_count = self.call_anywhere("GetDeviceCount")
        except RunError as error:
            raise NoDeviceError(f"HIP sees no AMD GPU ({error}): {_driver_advice()}") from None
        if ordinal >= self.device_count:
            raise NoDeviceError(
                f"there is no AMD GPU number {ordinal}: HIP sees {self.device_count}"
            )
        properties = self.call_anywhere("GetDeviceProperties", ordinal)
        self.target = _text(properties.gcnArchName).partition(":")[0]
        self.name = f"{_text(properties.name)} ({self.target})".strip()
        self.dlpack_device = (dlpack.ROCM, ordinal)
        self.total_bytes = properties.totalGlobalMem
        self.multiprocessors = properties.multiProcessorCount
        self.launches_cooperatively = bool(properties.cooperativeLaunch)
        self.captures_cooperative_launches = self.library.version >= _CAPTURES_COOPERATIVE_LAUNCHES

    def make_current(self) -> int:
        previous: int = self.call_anywhere("GetDevice")
        if previous != self.ordinal:
            self.call_anywhere("SetDevice", self.ordinal)
        return previous

    def restore_current(self, previous: int) -> None:
        if previous != self.ordinal:
            self.call_anywhere("SetDevice", previous)

    def exchange_capture_mode(self, mode: int) -> int:
        # hip-python takes the mode for a result alone, and would pass an undefined one.
        slot = ctypes.c_int(mode)
        self.library.symbols.hipThreadExchangeStreamCaptureMode(ctypes.byref(slot))
        return slot.value

    def forget_error(self) -> None:
        self.api.hipGetLastError()

    def allocate(self, nbytes: int) -> int:
        return int(self.call("Malloc", nbytes))

    def free(self, address: int) -> None:
        self.call("Free", address)

    def occupancy(self, kernel: Kernel, function: Any) -> int:
        """A card that passes for another chip may have fewer registers than HIP believes."""
        if os.environ.get("HSA_OVERRIDE_GFX_VERSION"):
            return 1
        return super().occupancy(kernel, function)

    def launch_function(self, *arguments: Any) -> None:
        self.enqueue("ModuleLaunchKernel", *arguments, None)

    def add_nodes(self, graph: Any, dispatches: Sequence[Dispatch]) -> None:
        node, last = self.api.hipKernelNodeParams(), ctypes.c_void_p()
        grid, workgroup = node.gridDim, node.blockDim
        for dispatch in dispatches:
            kernel, arguments = dispatch.kernel, KernelArguments(dispatch)
            node.func, node.kernelParams = int(dispatch.function), arguments.address
            grid.x, grid.y, grid.z = *dispatch.grid, 1
            workgroup.x, workgroup.y, workgroup.z = kernel.threads, 1, 1
            node.sharedMemBytes = kernel.dynamic_lds_bytes
            after = (ctypes.addressof(last), 1) if last else (None, 0)
            last.value = int(self.call("GraphAddKernelNode", graph, *after, node))


def _driver_advice() -> str:
    if "microsoft" in platform.release().lower():
        return (
            "under WSL, install AMD's Adrenalin driver in Windows, and ROCm with librocdxg here; "
            "check that /dev/dxg exists, and set HSA_ENABLE_DXG_DETECTION=1"
        )
    return "check that the amdgpu driver is loaded and that you may open /dev/kfd"


def _text(field: bytes | str) -> str:
    text = field.decode(errors="replace") if isinstance(field, bytes) else field
    return text.partition("\0")[0]
