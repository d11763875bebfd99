"""NVIDIA GPUs, through the driver API of cuda-bindings."""

from __future__ import annotations

from collections.abc import Callable
from functools import cached_property
from typing import Any

from rockfuse_runtime import dlpack
from rockfuse_runtime.errors import NoDeviceError, RunError
from rockfuse_runtime.gpu import GpuDevice
from rockfuse_runtime.program import Kernel


class CudaDevice(GpuDevice):
    kind, prefix = "cuda", "cu"
    loading_threads = 16  # the driver compiles a kernel as it loads it
    create_stream_call = "StreamCreate"
    create_event_call = "EventCreate"
    cooperative_launch_call = "LaunchCooperativeKernel"

    def __init__(self, ordinal: int = 0) -> None:
        super().__init__()
        try:
            from cuda.bindings import driver
        except ImportError:
            raise NoDeviceError("cuda-bindings is missing: pip install cuda-bindings") from None
        self.api = driver
        try:
            self.call_anywhere("Init", 0)
            handle = self.call_anywhere("DeviceGet", ordinal)
        except RuntimeError:
            raise NoDeviceError(
                "the NVIDIA driver (libcuda.so.1) was not found: install it"
            ) from None
        except RunError as error:
            raise NoDeviceError(f"CUDA sees no GPU number {ordinal} ({error})") from None
        self._context = self.call_anywhere("DevicePrimaryCtxRetain", handle)
        attributes = driver.CUdevice_attribute
        major, minor = (
            self.call("DeviceGetAttribute", attribute, handle)
            for attribute in (
                attributes.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR,
                attributes.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR,
            )
        )
        self.target = f"sm_{major}{minor}"
        model = self.call("DeviceGetName", 128, handle).partition(b"\0")[0].decode()
        self.name = f"{model} ({self.target})"
        self.dlpack_device = (dlpack.CUDA, ordinal)
        self.capture_mode = driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED

    @cached_property
    def _early_start(self) -> Any:
        attribute, names = self.api.CUlaunchAttribute(), self.api.CUlaunchAttributeID
        attribute.id = names.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
        attribute.value.programmaticStreamSerializationAllowed = 1
        return attribute

    def activate(self) -> None:
        self.call_anywhere("CtxSetCurrent", self._context)

    def allocate(self, nbytes: int) -> int:
        return int(self.call("MemAlloc", nbytes))

    def free(self, address: int) -> None:
        self.call("MemFree", address)

    def load(self, kernel: Kernel) -> tuple[Any, Callable[[], None]]:
        function, unload = super().load(kernel)
        limit = self.api.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        self.call("FuncSetAttribute", function, limit, kernel.dynamic_lds_bytes)
        return function, unload

    def launch_function(self, *arguments: Any) -> None:
        """Starts the kernel before the last one's writes have landed: it waits for them itself."""
        config = self.api.CUlaunchConfig()
        function, config.gridDimX, config.gridDimY, config.gridDimZ = arguments[:4]
        config.blockDimX, config.blockDimY, config.blockDimZ = arguments[4:7]
        config.sharedMemBytes, config.hStream, pointers = arguments[7:]
        config.attrs, config.numAttrs = [self._early_start], 1
        self.call("LaunchKernelEx", config, function, pointers, 0)

    def instantiate(self, graph: Any) -> Any:
        return self.call("GraphInstantiate", graph, 0)
