"""Runs compiled rockfuse programs. Needs neither the compiler nor MLIR."""

from rockfuse_runtime.arrays import DeviceArray
from rockfuse_runtime.device import Device
from rockfuse_runtime.errors import Error
from rockfuse_runtime.loader import load
from rockfuse_runtime.model import Model
from rockfuse_runtime.program import Program

__all__ = ["Device", "DeviceArray", "Error", "Model", "Program", "load"]
