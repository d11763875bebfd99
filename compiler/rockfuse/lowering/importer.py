"""A network's nodes as `rock` ops on tensors, with elementwise work in upstream dialects."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from mlir import ir
from mlir.dialects import arith, func

from rockfuse.graph.nodes import Network, Node, Terminal
from rockfuse.lowering.kernels.tensors import contract
from rockfuse.lowering.rewriting import MAIN
from rockfuse.lowering.solvers.named import Named
from rockfuse_dialects import rock
from rockfuse_dialects.attributes import element_bytes, element_of, is_float, shape_of, tensor_type
from rockfuse_dialects.sizes import Shape, bound, round_up, volume
from rockfuse_dialects.transforms import Merge, Pad, Permute, Slice, Transform, Unmerge, View
from rockfuse_runtime.dtypes import SPELLINGS
from rockfuse_runtime.layout import Layout

# A function's op on floats, on integers, and on booleans. Any other is the `math` op of its name.
_OPS = {
    "add": ("arith.addf", "arith.addi", "arith.ori"),
    "sub": ("arith.subf", "arith.subi", ""),
    "mul": ("arith.mulf", "arith.muli", "arith.andi"),
    "div": ("arith.divf", "", ""),
    "neg": ("arith.negf", "", ""),
    "abs": ("math.absf", "math.absi", ""),
    "maximum": ("arith.maximumf", "arith.maxsi", "arith.ori"),
    "minimum": ("arith.minimumf", "arith.minsi", "arith.andi"),
    "round": ("math.roundeven", "", ""),
    "pow": ("math.powf", "", ""),
    "erfinv": ("rock.erfinv", "", ""),
    "shift_left": ("", "arith.shli", ""),
    "shift_right": ("", "arith.shrsi", ""),
    "and": ("", "arith.andi", "arith.andi"),
    "or": ("", "arith.ori", "arith.ori"),
    "xor": ("", "arith.xori", "arith.xori"),
    "where": ("arith.select", "arith.select", "arith.select"),
}
_PREDICATES = {
    "eq": ("OEQ", "eq", "eq"),
    "ne": ("UNE", "ne", "ne"),
    "lt": ("OLT", "slt", "ult"),
    "le": ("OLE", "sle", "ule"),
}


def import_network(network: Network) -> ir.Module:
    module = ir.Module.create()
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
            shape = network.nodes[terminal.node].shape
            rock.output(in_memory(terminal), terminal.name, _interface(shape, terminal))
        parameters = {it.name: rock.split_view(values[it.node])[0] for it in network.parameters}
        for terminal in network.updates:
            rock.update(in_memory(terminal), parameters[terminal.name])
        func.ReturnOp([])
    return module


def _interface(shape: Shape, terminal: Terminal) -> dict[str, Any]:
    return {"shape": shape, "layout": terminal.layout}


def _to_memory(shape: Shape, layout: Layout) -> list[Transform]:
    if layout.block == 1:
        return [Permute(layout.order)]
    channels = round_up(bound(shape[1]), layout.block)
    order = (*(axis + (axis > 1) for axis in layout.order), 2)
    split = Unmerge(1, (channels // layout.block, layout.block))
    return [Pad(1, 0, channels - bound(shape[1])), split, Permute(order)]


def _source(node: Node, terminal: Terminal) -> ir.Value:
    chain = _to_memory(node.shape, terminal.layout)
    stored, interface = View(node.shape, tuple(chain)).shape, _interface(node.shape, terminal)
    element = SPELLINGS[node.dtype].mlir
    settings = {**node.settings, "interface": interface}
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
        case "iota" | "gather":
            return rock.create(f"rock.{node.kind}", operands, node.shape, element, **settings)
        case "scatter":
            return _scatter(operands[0], operands[1], node.shape)
        case "view":
            return rock.transform(operands[0], *settings["chain"])
        case "convert":
            return _convert(operands[0], element, settings["rounds"])
        case "elementwise":
            return _elementwise(settings["function"], *operands)
        case "reduce":
            return rock.reduce(operands[0], settings["combine"], settings["axes"], element)
    alt = settings["backward"] if settings["fp16_alt"] == -1 else bool(settings["fp16_alt"])
    own = {"geometry": settings.get("geometry"), "gradient": settings["backward"] or None}
    return rock.create(f"rock.{node.kind}", operands, node.shape, element, fp16_alt=alt, **own)


def _scatter(values: ir.Value, rows: ir.Value, shape: Shape) -> ir.Value:
    """Each result looks through all rows for its own, so sums need no atomics and repeat exactly."""
    sizes = dict(zip("bvdn", (*shape, shape_of(rows)[1]), strict=True))
    numbers = rock.create("rock.iota", [], shape[1:2], element_of(rows))
    wanted, own, terms = (
        Named.of(value, names).spread(sizes).value
        for value, names in ((rows, "bn"), (numbers, "v"), (values, "bnd"))
    )
    nothing = rock.splat(0, shape_of(terms), element_of(terms))
    chosen = _elementwise("where", _elementwise("eq", wanted, own), terms, nothing)
    return rock.reduce(chosen, "sum", 1, element_of(values), sparse=True)


def _elementwise(function: str, *operands: ir.Value) -> ir.Value:
    x = operands[-1]
    shape, element = shape_of(x), element_of(x)
    category = 0 if is_float(element) else 2 if element == "i1" else 1

    def number(value: float) -> ir.Value:
        return rock.splat(value, shape, element)

    if function == "relu":
        return _elementwise("maximum", x, number(0))
    if function == "sigmoid":
        decay = _elementwise("exp", _elementwise("neg", _elementwise("abs", x)))
        top = _elementwise("where", _elementwise("lt", x, number(0)), decay, number(1))
        return _elementwise("div", top, _elementwise("add", decay, number(1)))
    if function == "ordinal":
        return _ordinal(x)
    if function == "neg" and category:
        return _elementwise("sub", number(0), x)
    if function in _PREDICATES:
        op, kinds = (
            (arith.CmpIOp, arith.CmpIPredicate) if category else (arith.CmpFOp, arith.CmpFPredicate)
        )
        results = [tensor_type(shape, "i1")]
        return op(kinds[_PREDICATES[function][category]], *operands, results=results).result
    name = _OPS[function][category] if function in _OPS else f"math.{function}"
    return rock.create(name, operands, shape, element)


def _ordinal(x: ir.Value) -> ir.Value:
    """Adding zero makes -0.0 and 0.0 equal. Negative floats count downwards."""
    shape = shape_of(x)
    plain = _elementwise("add", x, rock.splat(0, shape, "f32"))
    bits, top = (
        rock.create("arith.bitcast", [plain], shape, "i32"),
        rock.splat(2**31 - 1, shape, "i32"),
    )
    negative = _elementwise("lt", bits, rock.splat(0, shape, "i32"))
    ordered = _elementwise("where", negative, _elementwise("xor", bits, top), bits)
    return _elementwise("where", _elementwise("ne", x, x), top, ordered)


def _convert(x: ir.Value, element: str, rounds: bool) -> ir.Value:
    source, shape = element_of(x), shape_of(x)
    if element == "i1":
        return _elementwise("ne", x, rock.splat(0, shape, source))
    if is_float(source) and is_float(element):
        wide = x if source == "f32" else rock.create("arith.extf", [x], shape, "f32")
        if element == "f32":
            return wide
        narrow = rock.create("arith.truncf", [wide], shape, element)
        if not rounds:
            narrow.owner.attributes["fastmath"] = contract()
        return narrow
    sign = "ui" if source == "i1" else "si"
    if is_float(source) or is_float(element):
        name = "fptosi" if is_float(source) else f"{sign}tofp"
    else:
        name = (
            f"ext{sign}"
            if source == "i1" or element_bytes(element) > element_bytes(source)
            else "trunci"
        )
    return rock.create(f"arith.{name}", [x], shape, element)
