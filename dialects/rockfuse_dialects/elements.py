"""The element types. Code asks this table about a type, and never reads its name."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Element:
    """`storage` is the MLIR type that holds it. `accumulator` is what its sums are formed in."""

    kind: Literal["float", "signed", "unsigned"]
    nbytes: int
    storage: str
    accumulator: str


ELEMENTS = {
    "f64": Element("float", 8, "f64", "f64"),
    "f32": Element("float", 4, "f32", "f32"),
    "tf32": Element("float", 4, "f32", "f32"),
    "f16": Element("float", 2, "f16", "f32"),
    "bf16": Element("float", 2, "bf16", "f32"),
    **{
        name: Element("float", 1, name, "f32")
        for name in ("f8E4M3FN", "f8E4M3FNUZ", "f8E5M2", "f8E5M2FNUZ")
    },
    "i64": Element("signed", 8, "i64", "i64"),
    "i32": Element("signed", 4, "i32", "i32"),
    "i16": Element("signed", 2, "i16", "i32"),
    "i8": Element("signed", 1, "i8", "i32"),
    "i1": Element("unsigned", 1, "i1", "i32"),  # a byte in memory
}


def element_bytes(element: str) -> int:
    return ELEMENTS[element].nbytes


def is_float(element: str) -> bool:
    return ELEMENTS[element].kind == "float"


def is_float8(element: str) -> bool:
    return is_float(element) and element_bytes(element) == 1


def is_unsigned(element: str) -> bool:
    return ELEMENTS[element].kind == "unsigned"


def accumulator_of(element: str) -> str:
    return ELEMENTS[element].accumulator
