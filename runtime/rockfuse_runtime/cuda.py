"""NVIDIA GPUs, through the driver API of cuda-bindings.

A kernel starts before the last one's writes have landed, and waits for them itself: programmatic
dependent launch. A cooperative kernel starts in the plain way.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

from rockfuse_runtime import dlpack
from rockfuse_runtime.device import Dispatch
from rockfuse_runtime.errors import NoDeviceError, RunError
from rockfuse_runtime.gpu import GpuDevice, KernelArguments
from rockfuse_runtime.program import Kernel


class CudaDevice(GpuDevice):
    kind, prefix = "cuda", "cu"
    loading_threads = 16  # the driver compiles a kernel as it loads it
    create_stream_call = "StreamCreate"
    create_event_call = "EventCreate"
    cooperative_launch_call = "LaunchCooperativeKernel"
    occupancy_call = "OccupancyMaxActiveBlocksPerMultiprocessor"
    instantiate_call = "GraphInstantiate"
    has_cooperative_nodes = captures_cooperative_launches = True

    def __init__(self, ordinal: int = 0) -> None:
        super().__init__()
        try:
            from cuda.bindings import driver
        except ImportError:
            raise NoDeviceError("cuda-bindings is missing: pip install cuda-bindings") from None
        self.api, self.ordinal = driver, ordinal
        try:
            self.call_anywhere("Init", 0)
            self._handle = self.call_anywhere("DeviceGet", ordinal)
        except RuntimeError:
            raise NoDeviceError(
                "the NVIDIA driver (libcuda.so.1) was not found: install it"
            ) from None
        except RunError as error:
            raise NoDeviceError(f"CUDA sees no GPU number {ordinal} ({error})") from None
        major, minor = (self._attribute(f"COMPUTE_CAPABILITY_{end}") for end in ("MAJOR", "MINOR"))
        self.target = f"sm_{major}{minor}"
        model = self.call_anywhere("DeviceGetName", 128, self._handle).partition(b"\0")[0].decode()
        self.name = f"{model} ({self.target})"
        self.dlpack_device = (dlpack.CUDA, ordinal)
        self.device_count = self.call_anywhere("DeviceGetCount")
        self.total_bytes = self.call_anywhere("DeviceTotalMem", self._handle)
        self.multiprocessors = self._attribute("MULTIPROCESSOR_COUNT")
        self.launches_cooperatively = bool(self._attribute("COOPERATIVE_LAUNCH"))

    def _attribute(self, name: str) -> int:
        attribute = getattr(self.api.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
        return int(self.call_anywhere("DeviceGetAttribute", attribute, self._handle))

    @cached_property
    def _context(self) -> Any:
        """It takes memory, so a GPU that is only looked at gets none."""
        return self.call_anywhere("DevicePrimaryCtxRetain", self._handle)

    @cached_property
    def _early_start(self) -> Any:
        attribute, names = self.api.CUlaunchAttribute(), self.api.CUlaunchAttributeID
        attribute.id = names.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
        attribute.value.programmaticStreamSerializationAllowed = 1
        return attribute

    def make_current(self) -> None:
        self.call_anywhere("CtxPushCurrent", self._context)

    def restore_current(self, previous: None) -> None:
        self.api.cuCtxPopCurrent()

    def exchange_capture_mode(self, mode: int) -> int:
        wanted = self.api.CUstreamCaptureMode(mode)
        return int(self.call_anywhere("ThreadExchangeStreamCaptureMode", wanted))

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
        config = self.api.CUlaunchConfig()
        function, config.gridDimX, config.gridDimY, config.gridDimZ = arguments[:4]
        config.blockDimX, config.blockDimY, config.blockDimZ = arguments[4:7]
        config.sharedMemBytes, config.hStream, pointers = arguments[7:]
        config.attrs, config.numAttrs = [self._early_start], 1
        self.enqueue("LaunchKernelEx", config, function, pointers, 0)

    def add_nodes(self, graph: Any, dispatches: Sequence[Dispatch]) -> None:
        nodes = [self._add_node(graph, dispatch) for dispatch in dispatches]
        edges = [self._edge_to(dispatch.kernel) for dispatch in dispatches[1:]]
        if edges:
            self.call("GraphAddDependencies", graph, nodes[:-1], nodes[1:], edges, len(edges))

    def _add_node(self, graph: Any, dispatch: Dispatch) -> Any:
        kernel, arguments = dispatch.kernel, KernelArguments(dispatch)
        launch = self.api.CUDA_KERNEL_NODE_PARAMS()
        launch.func, launch.kernelParams = dispatch.function, arguments.address
        launch.gridDimX, launch.gridDimY, launch.gridDimZ = *dispatch.grid, 1
        launch.blockDimX, launch.blockDimY, launch.blockDimZ = kernel.threads, 1, 1
        launch.sharedMemBytes = kernel.dynamic_lds_bytes
        node = self.call("GraphAddKernelNode", graph, None, 0, launch)
        if kernel.cooperative:
            value = self.api.CUkernelNodeAttrValue()
            value.cooperative = 1
            name = self.api.CUkernelNodeAttrID.CU_LAUNCH_ATTRIBUTE_COOPERATIVE
            self.call("GraphKernelNodeSetAttribute", node, name, value)
        return node

    def _edge_to(self, kernel: Kernel) -> Any:
        edge = self.api.CUgraphEdgeData()
        if not kernel.cooperative:
            edge.type = self.api.CUgraphDependencyType.CU_GRAPH_DEPENDENCY_TYPE_PROGRAMMATIC
            edge.from_port = self.api.CU_GRAPH_KERNEL_NODE_PORT_PROGRAMMATIC
        return edge
