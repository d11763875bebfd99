"""A network's ports and primitives."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

from mlir import ir
from mlir.dialects import func, gpu

from rockfuse.graph.nodes import Network, Node, Terminal
from rockfuse.graph.recurrence.primitive import Recurrence
from rockfuse.lowering import sorting
from rockfuse.lowering.importing import activations
from rockfuse.lowering.importing.bins import bin_sums
from rockfuse.lowering.importing.elementwise import convert, elementwise
from rockfuse.lowering.rewriting import CONDITIONS, MAIN
from rockfuse_dialects import attributes, rock
from rockfuse_dialects.attention import in_slots
from rockfuse_dialects.attributes import element_of, tensor_type
from rockfuse_dialects.rnn import Rnn
from rockfuse_dialects.sizes import Shape, round_up, volume
from rockfuse_dialects.transforms import Merge, Pad, Permute, Slice, Transform, Unmerge, View
from rockfuse_runtime.dtypes import SPELLINGS, UINT8, DType
from rockfuse_runtime.layout import Layout


def import_network(network: Network) -> ir.Module:
    module = ir.Module.create()
    if network.conditions:
        attributes.put(module.operation, **{CONDITIONS: network.conditions})
    with ir.InsertionPoint(module.body):
        main = func.FuncOp(MAIN, ([], []))
    values: list[ir.Value] = []
    terminals = {terminal.node: terminal for terminal in (*network.inputs, *network.parameters)}
    with ir.InsertionPoint(main.add_entry_block()):
        for position, node in enumerate(network.nodes):
            with ir.Location.name(node.label) if node.label else ir.Location.unknown():
                if position in terminals:
                    values.append(_source(node, terminals[position]))
                else:
                    values.append(_node(node, [values[operand] for operand in node.operands]))

        def in_memory(terminal: Terminal) -> ir.Value:
            chain = _to_memory(network.nodes[terminal.node].shape, terminal.layout)
            return rock.copy(rock.transform(values[terminal.node], *chain))

        for terminal in network.outputs:
            node = network.nodes[terminal.node]
            sign = {"unsigned": True} if node.dtype == UINT8 else {}
            rock.output(in_memory(terminal), terminal.name, _interface(node.shape, terminal) | sign)
        parameters = {it.name: rock.split_view(values[it.node])[0] for it in network.parameters}
        for terminal in network.updates:
            rock.update(in_memory(terminal), parameters[terminal.name])
        func.ReturnOp([])
    return module


def _interface(shape: Shape, terminal: Terminal) -> dict[str, Any]:
    limit = {} if terminal.largest is None else {"largest": terminal.largest}
    return {"shape": shape, "layout": terminal.layout, **limit}


def _to_memory(shape: Shape, layout: Layout) -> list[Transform]:
    if layout.block == 1:
        return [Permute(layout.order)]
    channels = round_up(shape[1], layout.block)
    order = (*(axis + (axis > 1) for axis in layout.order), 2)
    split = Unmerge(1, (channels // layout.block, layout.block))
    return [Pad(1, 0, channels - shape[1]), split, Permute(order)]


def _source(node: Node, terminal: Terminal) -> ir.Value:
    chain = _to_memory(node.shape, terminal.layout)
    stored, interface = View(node.shape, tuple(chain)).shape, _interface(node.shape, terminal)
    element = SPELLINGS[node.dtype].mlir
    settings = {**node.settings, "interface": interface, "unsigned": node.dtype == UINT8 or None}
    if node.kind == "parameter":
        settings["packing"] = chain
    value = rock.create(f"rock.{node.kind}", [], stored, element, **settings)
    order = chain[-1]
    assert isinstance(order, Permute)
    unblock = [Merge(1, 2), Slice(1, 0, node.shape[1])] if terminal.layout.block > 1 else []
    return rock.transform(value, order.undo(), *unblock) if volume(node.shape) else value


def _node(node: Node, operands: Sequence[ir.Value]) -> ir.Value:
    settings, element = node.settings, SPELLINGS[node.dtype].mlir
    match node.kind:
        case "constant":
            return rock.create(
                "rock.constant", [], node.shape, element, name=settings["name"], packing=()
            )
        case "splat":
            return rock.splat(settings["number"], node.shape, element)
        case "rnn":
            return _rnn(settings["recurrence"], settings["results"], operands).op.results
        case "attention":
            return rock.attention(
                in_slots(operands, settings["slots"]),
                [tensor_type(shape, SPELLINGS[dtype].mlir) for shape, dtype in settings["results"]],
                direction=settings["direction"],
                attention=settings["attention"],
                fp16_alt=settings["direction"] != "forward",
            )
        case "result":
            return operands[0][settings["number"]]
        case "iota" | "size" | "gather" | "product":
            return rock.create(f"rock.{node.kind}", operands[:2], node.shape, element, **settings)
        case "scatter" | "suppress":
            return rock.create(f"rock.{node.kind}", operands, node.shape, element, **settings)
        case "sort":
            return sorting.sort(operands[0], settings["bits"])
        case "trellis":  # the copy puts a step's emissions side by side, ready to be loaded
            emissions, *others = operands
            return rock.create("rock.trellis", [rock.copy(emissions), *others], node.shape, element)
        case "bin_sums":
            return bin_sums(operands[0], node.shape, settings["rank"])
        case "view":
            return rock.transform(operands[0], *settings["chain"])
        case "concat":
            return functools.reduce(functools.partial(rock.concat, axis=settings["axis"]), operands)
        case "convert":
            return convert(
                operands[0], element, settings["rounds"], settings.get("unsigned", False)
            )
        case "elementwise":
            if settings["function"] in activations.QUICK_IN_16_BITS and element != "f32":
                return activations.in_16_bits(settings["function"], operands[0])
            return elementwise(settings["function"], *operands)
        case "reduce":
            return rock.reduce(operands[0], settings["combine"], settings["axes"], element)
    alt = settings["backward"] if settings["fp16_alt"] == -1 else bool(settings["fp16_alt"])
    own = {"geometry": settings.get("geometry"), "gradient": settings["backward"] or None}
    return rock.create(f"rock.{node.kind}", operands, node.shape, element, fp16_alt=alt, **own)


def _rnn(
    recurrence: Recurrence, results: Sequence[tuple[Shape, DType]], operands: Sequence[ir.Value]
) -> Rnn:
    def typed(shape: Shape, dtype: DType) -> ir.Type:
        return tensor_type(shape, SPELLINGS[dtype].mlir)

    types, cell = [typed(*it) for it in results], recurrence.cell
    rnn = Rnn.create(
        [*recurrence.split(operands), []],
        [types[: recurrence.states], types[recurrence.states :]],
        reverse=recurrence.reverse,
        strategy=recurrence.strategy,
        reuses=recurrence.reuses,
        fp16_alt=recurrence.backward,
    )
    given = [cell.nodes[terminal.node] for terminal in cell.inputs]
    block = rnn.op.regions[0].blocks.append(*(typed(it.shape, it.dtype) for it in given))
    values = dict(zip((it.node for it in cell.inputs), block.arguments, strict=True))
    with ir.InsertionPoint(block):
        for position, node in enumerate(cell.nodes):
            inner = [values[operand] for operand in node.operands]
            if node.settings.get("function") in ("sigmoid", "tanh"):
                values[position] = activations.gate(
                    node.settings["function"], inner[0], element_of(operands[0]) != "f32"
                )
            elif node.kind != "input":
                values[position] = _node(node, inner)
        gpu.YieldOp([values[terminal.node] for terminal in cell.outputs])
    return rnn
