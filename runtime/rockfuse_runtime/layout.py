"""The order in memory of a program's inputs and outputs."""

from __future__ import annotations

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from rockfuse_runtime.dtypes import Array
from rockfuse_runtime.errors import Error

_AXIS_LETTERS = {2: "nc", 3: "ncw", 4: "nchw", 5: "ncdhw"}


@dataclass(frozen=True)
class Layout:
    """Logical axes from outermost to innermost, then `block` channels side by side (NCHWc)."""

    order: tuple[int, ...]
    block: int = 1

    @staticmethod
    def row_major(rank: int) -> Layout:
        return Layout(tuple(range(rank)))

    @staticmethod
    def parse(text: str | None, rank: int) -> Layout:
        """Reads "nhwc", "ndhwc", "nchw4c" and the like."""
        if text is None:
            return Layout.row_major(rank)
        letters = _AXIS_LETTERS.get(rank)
        if letters is None:
            raise Error(f"layout {text!r} needs a tensor with 2 to 5 axes, and this one has {rank}")
        match = re.fullmatch(r"([a-z]+)(?:([1-9]\d*)c)?", str(text).lower().replace("l", "w"))
        if not match or sorted(match[1]) != sorted(letters):
            raise Error(
                f"layout {text!r} does not fit a tensor with {rank} axes: give an order of the "
                f"letters {letters!r}, such as 'n{letters[2:]}c', or '{letters}4c' for channel "
                "blocks"
            )
        return Layout(tuple(map(letters.index, match[1])), int(match[2] or 1))

    @staticmethod
    def of_strides(shape: Sequence[int], strides: Sequence[int]) -> Layout | None:
        """The layout of a dense array whose strides count elements; None if it is not dense."""
        order = sorted(range(len(shape)), key=lambda axis: -strides[axis])
        expected = 1
        for axis in reversed(order):
            if shape[axis] > 1 and strides[axis] != expected and 0 not in shape:
                return None
            expected *= shape[axis]
        return Layout(tuple(order))

    def stored_shape(self, shape: Sequence[int]) -> tuple[int, ...]:
        if self.block == 1:
            return tuple(shape[axis] for axis in self.order)
        blocked = (shape[0], -(-shape[1] // self.block), *shape[2:])
        return (*(blocked[axis] for axis in self.order), self.block)

    def elements(self, shape: Sequence[int]) -> int:
        return math.prod(shape if self.block == 1 else self.stored_shape(shape))

    def strides(self, shape: Sequence[int]) -> tuple[int, ...]:
        """In elements. A layout with channel blocks has none."""
        stored = self.stored_shape(shape)
        return tuple(math.prod(stored[self.order.index(it) + 1 :]) for it in range(len(shape)))

    def matches(self, other: Layout, shape: Sequence[int]) -> bool:
        """Whether both put every element of `shape` in the same place."""
        if self.order == other.order or self.block != 1 or other.block != 1:
            return (self.order, self.block) == (other.order, other.block)
        mine, theirs = ([axis for axis in it.order if shape[axis] > 1] for it in (self, other))
        return mine == theirs

    def pack(self, array: Array) -> Array:
        """The logical `array` as it lies in memory."""
        return np.asarray(self.arrange(array), order="C")

    def arrange(self, array: Array) -> Array:
        """Like `pack`, but with any strides."""
        if self.block == 1:
            return array.transpose(self.order)
        batch, channels, *image = array.shape
        blocks = -(-channels // self.block)
        padded = np.zeros((batch, blocks * self.block, *image), array.dtype)
        padded[:, :channels] = array
        split = np.moveaxis(padded.reshape(batch, blocks, self.block, *image), 2, -1)
        return split.transpose(*self.order, array.ndim)

    def unpack(self, stored: Array, shape: Sequence[int]) -> Array:
        """Undoes `pack`, without a copy where strides can express the layout."""
        undo = [self.order.index(axis) for axis in range(len(shape))]
        if self.block == 1:
            return stored.transpose(undo)
        split = np.moveaxis(stored.transpose(*undo, len(shape)), -1, 2)
        return split.reshape(shape[0], split.shape[1] * self.block, *shape[2:])[:, : shape[1]]
