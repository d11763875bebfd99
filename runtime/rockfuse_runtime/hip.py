"""AMD GPUs, through hip-python."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from rockfuse_runtime import dlpack
from rockfuse_runtime.device import Dispatch
from rockfuse_runtime.errors import NoDeviceError, RunError
from rockfuse_runtime.gpu import GpuDevice


class HipDevice(GpuDevice):
    kind = prefix = "hip"
    create_stream_call = "StreamCreateWithFlags"
    create_event_call = "EventCreateWithFlags"
    cooperative_launch_call = "ModuleLaunchCooperativeKernel"

    def __init__(self, ordinal: int = 0) -> None:
        super().__init__()
        try:
            from hip import hip
        except ImportError:
            raise NoDeviceError("hip-python is missing: pip install hip-python") from None
        self.api, self.ordinal = hip, ordinal
        try:
            count = self.call_anywhere("GetDeviceCount")
        except RuntimeError:
            raise NoDeviceError(
                "the HIP runtime (libamdhip64.so) was not found: install it, or set ROCM_PATH to "
                "the folder that holds lib/libamdhip64.so"
            ) from None
        except RunError as error:
            raise NoDeviceError(
                f"HIP sees no AMD GPU ({error}): check that the amdgpu driver is loaded and that "
                "you may open /dev/kfd"
            ) from None
        if ordinal >= count:
            raise NoDeviceError(f"there is no AMD GPU number {ordinal}: HIP sees {count}")
        properties = self.call("GetDeviceProperties", ordinal)
        self.target = _text(properties.gcnArchName).partition(":")[0]
        self.name = f"{_text(properties.name)} ({self.target})".strip()
        self.dlpack_device = (dlpack.ROCM, ordinal)
        self.capture_mode = hip.hipStreamCaptureMode.hipStreamCaptureModeRelaxed

    def activate(self) -> None:
        self.call_anywhere("SetDevice", self.ordinal)

    def allocate(self, nbytes: int) -> int:
        return int(self.call("Malloc", nbytes))

    def free(self, address: int) -> None:
        self.call("Free", address)

    def launch_function(self, *arguments: Any) -> None:
        self.call("ModuleLaunchKernel", *arguments, None)

    def can_record(self, dispatches: Sequence[Dispatch]) -> bool:
        """Not every release of HIP can capture a module's cooperative launch."""
        return not any(dispatch.kernel.cooperative for dispatch in dispatches)

    def instantiate(self, graph: Any) -> Any:
        return self.call("GraphInstantiateWithFlags", graph, 0)


def _text(field: bytes | str) -> str:
    text = field.decode(errors="replace") if isinstance(field, bytes) else field
    return text.partition("\0")[0]
