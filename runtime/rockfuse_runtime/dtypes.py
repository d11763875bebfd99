"""The element types of tensors."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from rockfuse_runtime.errors import unknown

Array = NDArray[Any]
DType = np.dtype[Any]


@dataclass(frozen=True)
class Spelling:
    """What other systems call a type."""

    mlir: str
    safetensors: str
    dlpack_code: int


SPELLINGS: dict[DType, Spelling] = {
    np.dtype(np.float32): Spelling("f32", "F32", 2),
    np.dtype(np.float16): Spelling("f16", "F16", 2),
    np.dtype(ml_dtypes.bfloat16): Spelling("bf16", "BF16", 4),
    np.dtype(np.int8): Spelling("i8", "I8", 0),
    np.dtype(np.int32): Spelling("i32", "I32", 0),
    np.dtype(np.int64): Spelling("i64", "I64", 0),
    np.dtype(np.bool_): Spelling("i1", "BOOL", 6),
    np.dtype(np.uint8): Spelling("i8", "U8", 1),
    np.dtype(ml_dtypes.float8_e4m3fn): Spelling("f8E4M3FN", "F8_E4M3", 10),
    np.dtype(ml_dtypes.float8_e4m3fnuz): Spelling("f8E4M3FNUZ", "F8_E4M3FNUZ", 11),
    np.dtype(ml_dtypes.float8_e5m2): Spelling("f8E5M2", "F8_E5M2", 12),
    np.dtype(ml_dtypes.float8_e5m2fnuz): Spelling("f8E5M2FNUZ", "F8_E5M2FNUZ", 13),
}
FLOAT32, FLOAT16, BFLOAT16, INT8, INT32, INT64, BOOL, UINT8, *FLOAT8 = SPELLINGS
BY_MLIR_NAME = {spelling.mlir: dtype for dtype, spelling in SPELLINGS.items() if dtype != UINT8}


def as_dtype(name: Any) -> DType:
    """A supported type, from its name, or from NumPy's or PyTorch's object for it."""
    try:
        text = np.dtype(name).name if name is not None else ""
    except (TypeError, ValueError):
        text = str(name).removeprefix("torch.")
    for dtype in SPELLINGS:
        if dtype.name == text:
            return dtype
    raise unknown("element type", text or name, (dtype.name for dtype in SPELLINGS))


def for_array(array: Array) -> DType:
    """float64 is NumPy's default, and seldom a choice, so it becomes float32."""
    return FLOAT32 if array.dtype.name == "float64" else as_dtype(array.dtype)


def is_float(dtype: DType) -> bool:
    """Of those that arithmetic takes: 8-bit floats are only stored and multiplied."""
    return (dtype.kind == "f" and dtype.itemsize > 1) or dtype == BFLOAT16
