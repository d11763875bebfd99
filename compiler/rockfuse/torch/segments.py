"""A run of PyTorch's nodes as a program, compiled when it is first called."""

from __future__ import annotations

import threading
import warnings
from collections import ChainMap
from collections.abc import Collection, MutableMapping, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any

import torch
from torch import fx

from rockfuse.torch import fakes
from rockfuse.torch.aten.windows import PLACES_OF_MAXIMA
from rockfuse.torch.bounds import Bounds
from rockfuse.torch.placement import Group
from rockfuse.torch.runner import Call, Runner, Settings, Strides, is_capturing, random_state
from rockfuse.torch.symbols import Term, evaluator
from rockfuse.torch.variants import Numbers, Refusal, Variant, Variants
from rockfuse_runtime import Program, forking

Values = MutableMapping[fx.Node, Any]

_REMEMBERED_SIZES = 1024


@dataclass(frozen=True)
class _Plan:
    """All that follows from a call's sizes."""

    runner: Runner
    call: Call
    scalars: list[torch.Tensor]


class Segment:
    def __init__(
        self,
        group: Group,
        outputs: list[fx.Node],
        symbols: Sequence[Term],
        settings: Settings,
        bounds: Bounds,
        frozen: Collection[fx.Node],
    ) -> None:
        self._nodes, self._outputs = group.nodes, outputs
        self._place: torch.device = group.place
        self._variants = Variants(group, outputs, symbols, settings, bounds, frozen)
        # Eager's strides. A result that it would not have dense is read only by programs.
        self._dense = [node for node in outputs if fakes.fills_storage(node.meta["val"])]
        strides = (stride for node in self._dense for stride in node.meta["val"].stride())
        self._strides = evaluator(symbols, strides)
        # None where PyTorch runs the nodes.
        self._plans: dict[Numbers, _Plan | None] = {}
        self._planning = forking.freed_in_child(threading.Lock())

    def __call__(self, values: Values, numbers: Numbers) -> None:
        if not self._outputs:
            return
        # A capture allows no copies of CPU tensors.
        if (self._place.type == "cpu" and is_capturing()) or not (
            plan := self._plans.get(numbers) or self._plan(numbers, values)
        ):
            own = ChainMap({}, values)
            run_in_pytorch(self._nodes, own)
            values.update((node, own[node]) for node in self._outputs)
            return
        inputs = [values[node] for node in self._variants.inputs]
        inputs += [random_state(self._place)] if self._variants.draws else []
        outputs = plan.runner(inputs + plan.scalars, plan.call)
        values.update(zip(self._outputs, outputs, strict=True))

    def preview(self, numbers: Numbers, weights: Values) -> tuple[Program, int] | None:
        return self._variants.preview(numbers, weights) if self._outputs else None

    def _plan(self, numbers: Numbers, weights: Values) -> _Plan | None:
        with self._planning:
            if numbers in self._plans:
                return self._plans[numbers]
            if len(self._plans) >= _REMEMBERED_SIZES:
                del self._plans[next(iter(self._plans))]
            if (variant := self._variants.find(numbers)) is None:
                if is_capturing():
                    _warn("these sizes need a new program during a capture; call once before it")
                    return None
                self._plans.clear()  # or they would keep an outgrown program loaded
                try:
                    variant = self._variants.build(numbers, weights)
                except Refusal as error:  # each op was tried alone, and at the traced sizes
                    _warn(str(error))
            self._plans[numbers] = self._plan_with(variant, numbers) if variant else None
            return self._plans[numbers]

    def _plan_with(self, variant: Variant, numbers: Numbers) -> _Plan:
        traced = iter(self._strides(*numbers))
        strides: dict[fx.Node, Strides] = {
            node: tuple(islice(traced, node.meta["val"].ndim)) for node in self._dense
        }
        call = variant.runner.prepare(variant.sizes(numbers), list(map(strides.get, self._outputs)))
        return _Plan(variant.runner, call, list(map(_as_tensor, variant.scalars(*numbers))))


def _as_tensor(scalar: float) -> torch.Tensor:
    dtype = torch.bool if isinstance(scalar, bool) else torch.float32
    return torch.tensor(scalar, dtype=dtype, device="cpu")


def run_in_pytorch(nodes: list[fx.Node], values: Values) -> None:
    for node in nodes:
        arguments, keywords = fx.map_arg((node.args, node.kwargs), values.__getitem__)
        if node.target in PLACES_OF_MAXIMA and arguments[-1] is None:
            arguments = (*arguments[:-1], PLACES_OF_MAXIMA[node.target](*arguments[1:-1])[1])
        values[node] = node.target(*arguments, **keywords)


def _warn(reason: str) -> None:
    warnings.warn(f"rockfuse leaves a part of the graph to PyTorch: {reason}", stacklevel=2)
