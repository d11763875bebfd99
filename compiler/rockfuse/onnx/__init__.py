"""ONNX models as graphs. `rf.from_onnx` imports one, and `backend` is an ONNX backend."""

from rockfuse.onnx import backend

__all__ = ["backend"]
