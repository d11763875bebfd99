"""Moves each fused group into a function of its own. `main` is left with buffers and calls.

The calls stand where their groups began, which `order_launches` turns into an order that can run.
"""

from __future__ import annotations

import hashlib
import re
from dataclasses import dataclass

from mlir import ir
from mlir.dialects import func

from rockfuse.lowering.analysis import fusion
from rockfuse.lowering.analysis.fusion import Group
from rockfuse.lowering.rewriting import label_of, main_of, ops_named, top_level
from rockfuse_dialects import attributes, rock
from rockfuse_dialects.attributes import element_of, shape_of
from rockfuse_dialects.sizes import volume

_NAME_LABELS = 4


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
    contents = {group: _contents(group, writers, positions) for group in groups}

    buffers: dict[ir.Value, ir.Value] = {}
    names: dict[str, str] = {}
    (end,) = ops_named(main, "func.return")
    with ir.InsertionPoint(end):
        for value in writers:
            buffers[value] = rock.create("rock.alloc", [], shape_of(value), element_of(value))
        for group in sorted(groups, key=lambda group: positions[group.first]):
            if any(volume(shape_of(value)) for value in group.stores):
                arguments = [buffers.get(it, it) for it in (*contents[group].reads, *group.stores)]
                func.CallOp([], _outline(module, group, contents[group], names), arguments)
    for sink in ops_named(main, *rock.SINKS):
        sink.operands[0] = buffers[sink.operands[0]]
        sink.move_before(end)
    for op in reversed(tensor_ops):
        op.erase()


def _contents(
    group: Group, writers: dict[ir.Value, Group], positions: dict[ir.Value, int]
) -> _Contents:
    """All that lies between the group's stores and the memory that it reads."""
    computed, pending = set(group.stores), list(group.stores)
    while pending:
        for operand in pending.pop().owner.operands:
            if operand in positions and operand not in writers and operand not in computed:
                computed.add(operand)
                pending.append(operand)
    ops = [op for _, op in sorted({positions[it]: it.owner for it in computed}.items())]
    reads = dict.fromkeys(it for op in ops for it in op.operands if it not in computed)
    return _Contents(ops, list(reads))


def _outline(module: ir.Operation, group: Group, contents: _Contents, names: dict[str, str]) -> str:
    """The name of a function for the group. Groups that compute alike share one."""
    signature = [value.type for value in (*contents.reads, *group.stores)]
    with ir.InsertionPoint(top_level(module)):
        function = func.FuncOp("kernel", (signature, []), visibility="private")
    entry = function.add_entry_block()
    local = dict(zip(contents.reads, entry.arguments, strict=False))
    with ir.InsertionPoint(entry):
        for op in contents.ops:
            twin = rock.clone(op, [local[it] for it in op.operands])
            local.update(zip(op.results, twin.results, strict=True))
        destinations = list(entry.arguments)[len(contents.reads) :]
        for (value, frame), destination in zip(group.stores.items(), destinations, strict=True):
            space = frame.inverse()
            assert space is not None
            rock.store(local[value], destination, space.chain)
        func.ReturnOp([])

    working = (op for op in contents.ops if fusion.computes(op))
    labels = list(dict.fromkeys(filter(None, map(label_of, working)))) or ["copy"]
    attributes.put(function, fused=labels)
    text = function.operation.get_asm(use_local_scope=True, assume_verified=True)
    if text in names:
        function.erase()
    else:
        stem = re.sub(r"\W|^(?=\d)", "_", "_".join(labels[:_NAME_LABELS]), flags=re.ASCII)[:80]
        names[text] = f"{stem}_{hashlib.sha256(text.encode()).hexdigest()[:8]}"
        attributes.put(function, sym_name=names[text])
    return names[text]
