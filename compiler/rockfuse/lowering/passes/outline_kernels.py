"""Moves each fused group into a function of its own. `main` is left with buffers and calls.

The calls stand where their groups began, unless that is ahead of one that they read from. The parts
of a concat have no buffers of their own: kernels read and write them as slices of the whole.
"""

from __future__ import annotations

from dataclasses import dataclass

import networkx
from mlir import ir
from mlir.dialects import func

from rockfuse.lowering.analysis import concats, fusion
from rockfuse.lowering.analysis.concats import Homes
from rockfuse.lowering.analysis.fusion import Group
from rockfuse.lowering.joining import Kernels
from rockfuse.lowering.rewriting import body_of, label_of, main_of, ops_named
from rockfuse_dialects import rock
from rockfuse_dialects.attributes import element_of, shape_of
from rockfuse_dialects.sizes import volume


@dataclass(frozen=True)
class _Contents:
    ops: list[ir.OpView]
    reads: list[ir.Value]


def outline_kernels(module: ir.Operation) -> None:
    main = main_of(module)
    tensor_ops = [op for op in main if op.results and rock.name_of(op) not in rock.SOURCES]
    positions = {it: number for number, op in enumerate(tensor_ops) for it in op.results}
    groups = fusion.fuse(main)
    writers = {value: group for group in groups for value in group.stores}
    homes = concats.homes(main)
    stored = {*writers, *homes}
    contents = {group: _contents(group, stored, positions) for group in groups}

    buffers: dict[ir.Value, ir.Value] = {}
    kernels = Kernels(module)
    (end,) = ops_named(main, "func.return")
    with ir.InsertionPoint(end):
        for value in dict.fromkeys(homes[it].whole for it in writers):
            buffers[value] = rock.create("rock.alloc", [], shape_of(value), element_of(value))
        for group in _in_order(contents, ops_named(main, "rock.concat"), positions):
            if any(volume(shape_of(value)) for value in group.stores):
                name, arguments = _outline(group, contents[group], homes, kernels)
                func.CallOp([], name, [buffers.get(it, it) for it in arguments])
    for sink in ops_named(main, *rock.SINKS):
        sink.operands[0] = buffers[sink.operands[0]]
        sink.move_before(end)
    for op in reversed(tensor_ops):
        op.erase()


def _in_order(
    contents: dict[Group, _Contents], joins: list[ir.OpView], positions: dict[ir.Value, int]
) -> list[Group]:
    flow = networkx.DiGraph((part, op.result) for op in joins for part in op.operands)
    for group, own in contents.items():
        flow.add_edges_from((value, group) for value in own.reads)
        flow.add_edges_from((group, value) for value in group.stores)
    ranks = {group: positions[group.first] for group in contents}
    nodes = networkx.lexicographical_topological_sort(flow, lambda node: ranks.get(node, -1))
    return [node for node in nodes if node in ranks]


def _contents(group: Group, stored: set[ir.Value], positions: dict[ir.Value, int]) -> _Contents:
    """All that lies between the group's stores and the memory that it reads."""
    computed, pending = set(group.stores), list(group.stores)
    while pending:
        for operand in pending.pop().owner.operands:
            if operand in positions and operand not in stored and operand not in computed:
                computed.add(operand)
                pending.append(operand)
    ops = [op for _, op in sorted({positions[it]: it.owner for it in computed}.items())]
    reads = dict.fromkeys(it for op in ops for it in op.operands if it not in computed)
    return _Contents(ops, list(reads))


def _outline(
    group: Group, contents: _Contents, homes: Homes, kernels: Kernels
) -> tuple[str, list[ir.Value]]:
    """A function for the group, and what to pass it."""
    sources = list(dict.fromkeys(homes[value].whole for value in contents.reads))
    arguments = [*sources, *(homes[value].whole for value in group.stores)]
    function = kernels.begin([value.type for value in arguments])
    entry = body_of(function)
    wholes = dict(zip(sources, entry.arguments, strict=False))
    with ir.InsertionPoint(entry):
        local = {
            it: rock.transform(wholes[homes[it].whole], *homes[it].slices) for it in contents.reads
        }
        for op in contents.ops:
            twin = rock.clone(op, [local[it] for it in op.operands])
            local.update(zip(op.results, twin.results, strict=True))
        destinations = list(entry.arguments)[len(sources) :]
        for (value, frame), destination in zip(group.stores.items(), destinations, strict=True):
            space = frame.inverse()
            assert space is not None
            home = homes[value]
            padded = rock.transform(local[value], *home.pads)
            rock.store(padded, destination, (*home.slices, *space.chain))
        func.ReturnOp([])

    working = (op for op in contents.ops if fusion.computes(op))
    labels = list(dict.fromkeys(filter(None, map(label_of, working)))) or ["copy"]
    return kernels.finish(function, labels), arguments
