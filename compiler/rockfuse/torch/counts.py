"""Sizes that depend on data, as numbers that the host has before the op that needs them runs.

PyTorch learns such a size from the op's result. A program's outputs are allocated first, so we
compute the count apart and read it back. From then on it is an open size like any other.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import fx
from torch._guards import detect_fake_mode
from torch.fx.experimental.symbolic_shapes import statically_known_true, sym_eq

from rockfuse.torch import conversion, fakes
from rockfuse.torch.symbols import term_of
from rockfuse_runtime import Error

_aten = torch.ops.aten
_READ_BACK = _aten._local_scalar_dense.default
# Stands for a negative repeat, and outweighs any sum of the others that fits in memory.
_POISON = -(1 << 40)


def expose(graph: fx.Graph) -> None:
    """Puts a node that gives the size ahead of each op of ours that would reveal it."""
    read: set[object] = set()
    for node in list(graph.nodes):
        if node.op != "call_function":
            continue
        with graph.inserting_before(node):
            if node.target in (_aten.slice.Tensor, *_RANGES) and node.meta.get("unbacked_bindings"):
                _add_length(node)
            elif fakes.counts(node.target, *_traced((node.args, node.kwargs))):
                _add_count(node, read)
    _check_assumptions(graph)


def _add_count(node: fx.Node, read: set[object]) -> None:
    if conversion.obstacle(node):
        return
    axis, counted = 0, node.args[0]
    if node.target is _aten.repeat_interleave.Tensor:
        wide = _call(_aten._to_copy.default, counted, dtype=torch.int64)
        poison = _call(_aten.full_like.default, wide, _POISON)
        counted = _call(_aten.where.self, _call(_aten.lt.Scalar, wide, 0), poison, wide)
    elif node.target is _aten.masked_select.default:
        x, counted = node.args
        if not statically_known_true(sym_eq(*(tuple(it.shape) for it in _traced(node.args)))):
            everywhere = _call(_aten.full_like.default, x, True, dtype=torch.bool)
            counted = _call(_aten.logical_and.default, counted, everywhere)
    elif node.target is not _aten.nonzero.default:
        axis, counted = next(pair for pair in enumerate(node.args[1]) if pair[1] is not None)
    elif counted.meta["val"].dtype != torch.bool:
        counted = _call(_aten.ne.Scalar, counted, 0)
    size = node.meta["val"].shape[axis]
    if (key := (counted, term_of(size))) not in read:
        read.add(key)
        count = _number(node.graph, size, _READ_BACK, _call(_aten.sum.default, counted))
        if node.target is _aten.repeat_interleave.Tensor:
            _number(node.graph, None, _check_repeats, count)


def _add_length(node: fx.Node) -> None:
    """PyTorch gives a new symbol to a length that follows from limits of unknown sign."""
    shape, graph = node.meta["val"].shape, node.graph
    if node.target in _RANGES:
        _number(graph, shape[0], _range_length, *node.args)
        return
    defaults: list[Any] = [None, 0, None, None, 1]
    x, axis, start, end, step = list(node.args) + defaults[len(node.args) :]
    whole = _number(graph, x.meta["val"].shape[axis], _aten.sym_size.int, x, axis)
    _number(graph, shape[axis], _slice_length, whole, start, end, step)


def _check_assumptions(graph: fx.Graph) -> None:
    """Where PyTorch equates a number with another, its own assertion reads only the other."""
    seen = set().union(*map(fakes.symbols_of, graph.find_nodes(op="placeholder")))
    for node in list(graph.nodes):
        traced = node.meta.get("val")
        if is_learned(node) and (not term_of(traced).is_Symbol or term_of(traced) in seen):
            with graph.inserting_before(graph.output_node()):
                assumed = _number(graph, traced, torch.sym_int, node)
                _number(graph, None, _check_equal, node, assumed)
        if is_learned(node):
            seen |= term_of(traced).free_symbols


def is_learned(node: fx.Node) -> bool:
    """Whether it gives an integer that must be found anew, whatever PyTorch traced for it."""
    is_integer = type(node.meta.get("val")) in (int, torch.SymInt)
    return is_integer and node.target in (_READ_BACK, *LENGTHS)


def _range_length(*limits: float) -> int:
    return len(torch.arange(*limits, device="meta"))


def _slice_length(whole: int, *limits: int | None) -> int:
    return len(range(whole)[slice(*limits)])


def _check_repeats(count: int) -> None:
    if count < 0:
        raise Error("repeat_interleave: repeats must not be negative")


def _check_equal(found: int, assumed: int) -> None:
    if found != assumed:
        raise Error(f"a size that depends on the data is {found}, but the graph needs {assumed}")


_RANGES = (_aten.arange.default, _aten.arange.start, _aten.arange.start_step)
LENGTHS = (_range_length, _slice_length)
# These take only numbers, so they can run as soon as those are known, and cut no program.
ON_NUMBERS = (
    *LENGTHS,
    _check_repeats,
    _check_equal,
    _aten._assert_scalar.default,
    _aten.sym_constrain_range.default,
    _aten.sym_constrain_range_for_size.default,
)


def _traced(arguments: Any) -> Any:
    return fx.map_arg(arguments, lambda node: node.meta.get("val"))


def _call(op: Any, x: fx.Node, *arguments: Any, **keywords: Any) -> fx.Node:
    node = x.graph.call_function(op, (x, *arguments), keywords)
    with detect_fake_mode([x.meta["val"]]):
        node.meta["val"] = op(*_traced(node.args), **keywords)
    return node


def _number(graph: fx.Graph, traced: Any, function: Callable[..., Any], *arguments: Any) -> fx.Node:
    node = graph.call_function(function, arguments)
    node.meta["val"] = traced
    return node
