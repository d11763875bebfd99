"""Moves launches behind the readers of a parameter that they update, so as to update it in place.

A kernel writes straight to a parameter if every other reader of the old value can run before it.
Otherwise it writes to the workspace, and a copy follows at the end.
"""

from __future__ import annotations

from collections import defaultdict

import networkx
from mlir import ir
from mlir.dialects import func

from rockfuse.lowering.analysis.body import Body, mark_aliased
from rockfuse.lowering.rewriting import body_of, main_of, ops_named, top_level
from rockfuse_dialects import attributes, rock
from rockfuse_dialects.attributes import nbytes_of


def order_launches(module: ir.Operation) -> None:
    main, functions = main_of(module), ir.SymbolTable(module)
    calls = ops_named(main, "func.call")
    bodies = [Body.of(functions[attributes.get(call, "callee")]) for call in calls]
    # Only a concat's buffer has several writers. A reader waits for those that stand ahead of it.
    writers: defaultdict[ir.Value, list[int]] = defaultdict(list)
    readers: defaultdict[ir.Value, list[int]] = defaultdict(list)
    order = networkx.DiGraph()
    order.add_nodes_from(range(len(calls)))
    for number, (call, body) in enumerate(zip(calls, bodies, strict=True)):
        for place, buffer in enumerate(call.operands):
            if place < len(call.operands) - len(body.stores):
                readers[buffer].append(number)
                order.add_edges_from((writer, number) for writer in writers[buffer])
            else:
                writers[buffer].append(number)

    delayed = []
    for update in ops_named(main, "rock.update"):
        value, parameter = update.operands
        update.erase()
        if not nbytes_of(parameter):
            continue
        (writer,) = writers[value]
        others = [reader for reader in readers[parameter] if reader != writer]
        blocked = any(networkx.has_path(order, writer, reader) for reader in others)
        if blocked or not _allow_overwriting(bodies[writer], calls[writer], value, parameter):
            delayed.append((value, parameter))
            continue
        order.add_edges_from((reader, writer) for reader in others)
        value.replace_all_uses_with(parameter)
        value.owner.erase()

    (end,) = ops_named(main, "func.return")
    for number in networkx.lexicographical_topological_sort(order):
        calls[number].move_before(end)
    for number, (value, parameter) in enumerate(delayed):
        with ir.InsertionPoint(end):
            func.CallOp(
                [], _copy_kernel(module, f"update_{number}", value.type), [value, parameter]
            )


def _allow_overwriting(body: Body, call: ir.OpView, value: ir.Value, parameter: ir.Value) -> bool:
    """Marks the two arguments as aliased, if a thread reads only the elements that it writes."""
    operands, arguments = list(call.operands), list(body_of(body.function).arguments)
    if parameter not in operands:
        return True
    places = [operands.index(parameter), operands.index(value)]
    if not body.reads_only_where_it_writes(*(arguments[place] for place in places)):
        return False
    mark_aliased(body.function, places)
    return True


def _copy_kernel(module: ir.Operation, name: str, tensor: ir.Type) -> str:
    with ir.InsertionPoint(top_level(module)):
        function = func.FuncOp(name, ([tensor, tensor], []), visibility="private")
    with ir.InsertionPoint(entry := function.add_entry_block()):
        rock.store(rock.copy(entry.arguments[0]), entry.arguments[1], ())
        func.ReturnOp([])
    attributes.put(function, fused=["update"])
    return name
