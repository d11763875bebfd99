"""Inference with a module's weights as constants of its programs.

Dynamo passes weights as inputs, so that all instances of a class share one graph. Each instance
needs programs of its own here, and only the tensors of a call tell which one it is.
"""

from __future__ import annotations

import math
import operator
import re
import threading
import warnings
import weakref
from collections.abc import Callable, Sequence
from functools import cached_property
from itertools import cycle
from typing import Any

import torch
from torch import fx
from torch._functorch._aot_autograd import descriptors
from torch.utils.weak import WeakIdKeyDictionary

from rockfuse.torch import fakes
from rockfuse.torch.schedule import Schedule
from rockfuse_runtime import forking

# How Dynamo names what it took from a module.
_IN_A_MODULE = re.compile(r"\._(parameters|buffers)\[[^\]]*\]$")
# Enough for the layers of a model that is compiled layer by layer.
_MOST_INSTANCES = 128
_CHECKED_PER_CALL = 32
_VERSION = operator.attrgetter("_version")

Weights = Sequence[torch.Tensor]


def held_by_modules(module: fx.GraphModule) -> set[int]:
    """The positions of parameters and buffers among the inputs of Dynamo's graph."""
    sources = (getattr(node, "_dynamo_source", None) for node in _inputs(module))
    return {at for at, source in enumerate(sources) if source and _IN_A_MODULE.search(source.name)}


def weights_of(traced: fx.GraphModule, held: set[int]) -> dict[fx.Node, int]:
    """The inputs that can be constants, each with its position in Dynamo's graph."""
    results = traced.graph.output_node().meta["desc"]
    written = [getattr(result, "mutated_input", None) for result in results]
    found = {}
    for node in _inputs(traced):
        origin, fake = node.meta["desc"], node.meta.get("val")
        is_held = isinstance(origin, descriptors.PlainAOTInput) and origin.idx in held
        if is_held and origin not in written and node.users and _is_plain(fake):
            found[node] = origin.idx
    return found


def _is_plain(fake: Any) -> bool:
    sizes = fake.shape if isinstance(fake, torch.Tensor) and fakes.is_supported(fake) else [0]
    return all(isinstance(size, int) and size > 0 for size in sizes)


def _inputs(module: fx.GraphModule) -> list[fx.Node]:
    return module.graph.find_nodes(op="placeholder")


class _Instance:
    """It keeps no weight alive. `forget` is called as one dies, before its id can come up again."""

    def __init__(self, schedule: Schedule, weights: Weights, forget: Callable[..., object]) -> None:
        self.schedule = schedule
        self._references = [weakref.ref(weight, forget) for weight in weights]
        # A tensor that was made in inference mode has no version.
        counting = [at for at, weight in enumerate(weights) if not weight.is_inference()]
        turns = max(math.ceil(len(counting) / _CHECKED_PER_CALL), 1)
        pickers = [_picker(counting[turn::turns]) for turn in range(turns)]
        self._turns = cycle([(pick, list(map(_VERSION, pick(weights)))) for pick in pickers])

    def has_changed(self, weights: Weights) -> bool:
        """Asks the weights in turns: asking all would cost more than the rest of our call."""
        pick, versions = next(self._turns)
        return list(map(_VERSION, pick(weights))) != versions


class Frozen:
    """Takes a graph's inputs. `schedule` makes a schedule in which the given ones are constants."""

    def __init__(
        self,
        traced: fx.GraphModule,
        weights: Sequence[fx.Node],
        schedule: Callable[[Sequence[fx.Node]], Schedule],
    ) -> None:
        self._nodes, self._schedule = weights, schedule
        positions = {node: at for at, node in enumerate(_inputs(traced))}
        self._pick = _picker([positions[node] for node in weights])
        self._instances: dict[tuple[int, ...], _Instance] = {}
        self._room, self._seen = _MOST_INSTANCES, WeakIdKeyDictionary()
        self._lock = forking.freed_in_child(threading.Lock())

    def __call__(self, inputs: Sequence[Any]) -> Any:
        weights = self._pick(inputs)
        key = tuple(map(id, weights))
        if instance := self._instances.get(key) or self._admit(key, weights):
            if not instance.has_changed(weights):
                return instance.schedule(inputs)
            self._instances.pop(key, None)
        return self._thawed(inputs)

    def _admit(self, key: tuple[int, ...], weights: Weights) -> _Instance | None:
        """A weight is packed once: if it changed, or its neighbor did, it may well do so again."""
        with self._lock:
            instances = self._instances
            if key in instances or not self._room or any(map(self._seen.__contains__, weights)):
                return instances.get(key)
            self._room -= 1
            for weight in weights:
                self._seen[weight] = None
            schedule = self._schedule(self._nodes)
            instance = _Instance(schedule, weights, lambda _: instances.pop(key, None))
            return instances.setdefault(key, instance)

    @cached_property
    def _thawed(self) -> Schedule:
        cause = "a frozen weight has changed, or is shared with another frozen instance"
        if not self._room:
            cause = f"one graph freezes at most {_MOST_INSTANCES} instances"
        warnings.warn(
            f"rockfuse reads these weights at each call from now on: {cause}. "
            "To pack them anew, call torch.compiler.reset()",
            stacklevel=2,
        )
        return self._schedule(())


def _picker(positions: Sequence[int]) -> Callable[[Sequence[Any]], Sequence[Any]]:
    """An `itemgetter` is quick, but gives a tuple only for two positions or more."""
    if len(positions) > 1:
        return operator.itemgetter(*positions)
    return lambda items: [items[at] for at in positions]
