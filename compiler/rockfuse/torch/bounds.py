"""The range that a program allows for each of PyTorch's open sizes, and why one did not suffice."""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx
from torch._guards import detect_fake_mode
from torch.utils._sympy.functions import Mod

from rockfuse.graph.graph import Dim
from rockfuse.torch.fakes import USUAL_COUNT
from rockfuse.torch.symbols import Term
from rockfuse_dialects.sizes import Size

# A quarter of an hour of audio at 16 kHz. Memory and speed follow the call, not the bound.
_DEFAULT_BOUND = 1 << 24
# A size that starts within this factor of the default bound gets the largest.
_HEADROOM = 16
# With its negative, it spans what a `Dim` can.
_LARGEST_BOUND = (1 << 30) - 1


@dataclass(frozen=True)
class Range:
    """The multiples of `step` from `low` to `high`."""

    low: int
    high: int
    step: int = 1

    def __contains__(self, value: int) -> bool:
        return self.low <= value <= self.high and not value % self.step

    @property
    def shift(self) -> int:
        """A `Dim` cannot be negative, so it is larger than the size by this."""
        return max(-self.low, 0)

    def size(self, name: str, typical: int) -> Size:
        if self.low == self.high:
            return self.low
        low, high, usual = (value + self.shift for value in (self.low, self.high, typical))
        return Dim(name, high, min=low, multiple_of=self.step, typical=usual) - self.shift


def any_count(name: str) -> Size:
    return Range(0, _DEFAULT_BOUND).size(name, USUAL_COUNT)


class Bounds:
    """Serves the forward and the backward graph of one trace.

    It ignores the ranges that PyTorch's guards narrow, so that a new trace finds its old program.
    """

    def __init__(self, module: fx.GraphModule, inputs: Sequence[Any], max_size: int | None) -> None:
        self._max_size = max_size
        self._environment: Any = getattr(detect_fake_mode(inputs), "shape_env", None)
        self._said: set[object] = set()
        # Each size that `mark_dynamic` was given, with its `min` and `max`.
        self._marked = [
            (size, marked.min, marked.max)
            for node, tensor in zip(module.graph.find_nodes(op="placeholder"), inputs, strict=True)
            for marked in getattr(tensor, "_dynamo_dynamic_range", ())
            if isinstance(size := node.meta["example_value"].shape[marked.dim], torch.SymInt)
        ]

    def range_of(self, term: Term, value: int, earlier: Range | None) -> Range:
        """One that holds the value, and all of an `earlier` one."""
        if earlier is not None and value in earlier:
            return earlier
        if abs(value) > _LARGEST_BOUND:
            return Range(value, value)
        low, high = self._least(term, value), self._most(value)
        for size, least, most in self._marked:
            if size.node.expr == term:
                low, high = max(low, least or 0), min(most or high, _LARGEST_BOUND)
        if earlier is not None and earlier.low != earlier.high:
            low, high = min(low, earlier.low), max(high, earlier.high)
        step = self._multiple(term) if low >= 0 else 1
        return Range(min(low, value), max(high, value), 1 if value % step else step)

    def name_of(self, term: Term) -> str:
        """As the user's code has it, such as `x.size()[2]`."""
        text = str(term)
        for symbol in sorted(term.free_symbols, key=lambda symbol: -len(symbol.name)):
            for source in self._environment.var_to_sources.get(symbol, [])[:1]:
                text = text.replace(symbol.name, source.name)
        return text

    def say_once(self, cause: object, reason: str) -> None:
        if cause not in self._said:
            self._said.add(cause)
            warnings.warn(f"rockfuse compiles again: {reason}", stacklevel=2)

    def _least(self, term: Term, value: int) -> int:
        """PyTorch traces axes of 0 and 1 apart, but not other integers."""
        if value < 0:
            return -_LARGEST_BOUND
        if not term.is_Symbol:
            is_count = any(map(self._environment.is_unbacked_symint, term.free_symbols))
            return 0 if is_count else min(value, 1)
        return int(max(min(self._environment.var_to_range[term].lower, 2), 0))

    def _most(self, value: int) -> int:
        if self._max_size is None:
            return _DEFAULT_BOUND if value * _HEADROOM <= _DEFAULT_BOUND else _LARGEST_BOUND
        return min(max(self._max_size, 1 << (value - 1).bit_length()), _LARGEST_BOUND)

    def _multiple(self, term: Term) -> int:
        known = (mod.args for mod in self._environment.divisible if isinstance(mod, Mod))
        return max((int(by) for size, by in known if size == term and by.is_Integer), default=1)
