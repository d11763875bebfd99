"""A driver line, and what a command must supply to read one."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import pairwise

from rockfuse.miopen.flags import Flag, Values
from rockfuse.miopen.tasks import Problem
from rockfuse_runtime import dtypes
from rockfuse_runtime.dtypes import DType

FLOAT_SUFFIXES = {
    "": dtypes.FLOAT32,
    "fp32": dtypes.FLOAT32,
    "fp16": dtypes.FLOAT16,
    "bfp16": dtypes.BFLOAT16,
}


@dataclass(frozen=True)
class Line:
    """`number` counts from 1. `variables` are those set in front of the command.

    A line is `logged` if it has the prefix of MIOpen's log, whose flags do not all mean what they
    mean to the driver.
    """

    number: int
    command: str
    arguments: tuple[str, ...]
    variables: dict[str, str]
    logged: bool = False

    def __str__(self) -> str:
        return " ".join([self.command, *self.arguments])

    def value_after(self, *spellings: str) -> str:
        """The last value of a flag, before it is known which flags the line may have."""
        words = [part for word in self.arguments for part in word.split("=", 1)]
        return ["", *(value for flag, value in pairwise(words) if flag in spellings)][-1]


@dataclass(frozen=True)
class Command:
    """`flags` is a function where one letter has meant several things."""

    names: tuple[str, ...]
    flags: Sequence[Flag] | Callable[[Line], Sequence[Flag]]
    read: Callable[[Line, Values, DType], Problem]
    suffixes: Mapping[str, DType] = field(default_factory=lambda: FLOAT_SUFFIXES)

    def values(self, line: Line) -> Values:
        return Values(self.flags(line) if callable(self.flags) else self.flags, line.arguments)
