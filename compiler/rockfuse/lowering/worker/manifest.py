"""Reads a program's launch list and its kernels' descriptions off the IR."""

from __future__ import annotations

from typing import Any, get_args

from mlir import ir

from rockfuse.build.workers.protocol import Packing, Plan
from rockfuse.graph.ports import extent_of, open_sizes_in, requirement_of
from rockfuse.hardware.chips import Chip
from rockfuse.lowering.analysis.body import Body, kernels_in
from rockfuse.lowering.rewriting import (
    CONDITIONS,
    MAIN,
    OPTIONS,
    main_of,
    ops_named,
    options_of,
)
from rockfuse.simulator import abi
from rockfuse_dialects import attributes
from rockfuse_dialects.alternatives import Step, steps, steps_of
from rockfuse_dialects.attributes import element_of, exact_bytes, shape_of
from rockfuse_dialects.sizes import Condition, bounds, resolve
from rockfuse_runtime import program
from rockfuse_runtime.dtypes import BY_MLIR_NAME, UINT8
from rockfuse_runtime.layout import Layout
from rockfuse_runtime.program import (
    Alternative,
    Argument,
    Block,
    Launch,
    Multiprocessor,
    Port,
    Program,
)

_CONDITIONS = {kind.name: kind for kind in get_args(program.Condition)}


def plan_of(module: ir.Operation) -> Plan:
    main = main_of(module)
    functions = {attributes.get(op, "sym_name"): op for op in kernels_in(module)}
    del functions[MAIN]
    numbers = {name: number for number, name in enumerate(functions)}
    inputs, outputs = ops_named(main, "rock.input"), ops_named(main, "rock.output")

    places: dict[ir.Value, tuple[str, str]] = {}
    places |= {op.result: ("input", attributes.get(op, "name")) for op in inputs}
    places |= {op.operands[0]: ("output", attributes.get(op, "name")) for op in outputs}
    parameters = ops_named(main, "rock.parameter")
    places |= {op.result: ("parameter", attributes.get(op, "name")) for op in parameters}
    for number, op in enumerate(ops_named(main, "rock.alloc")):
        space = "signals" if attributes.get(op, "signals") else "workspace"
        places.setdefault(op.result, (space, f"t{number}"))
    packings = {f"p{number}": _packing(op, "start") for number, op in enumerate(parameters)}
    for number, op in enumerate(ops_named(main, "rock.constant")):
        places[op.result] = ("constant", f"w{number}")
        packings[f"w{number}"] = _packing(op, "name")

    sizes = (size for op in inputs for size in attributes.get(op, "interface")["shape"])
    open_sizes = open_sizes_in(sizes)
    at_bounds = {size.name: size.max for size in open_sizes}
    blocks = tuple(
        Block(extent_of(fields["nbytes"]), fields["below"])
        for fields in attributes.get(module, "rock.blocks", ())
    )
    spans, arena_bytes = program.lay_out(blocks, at_bounds)

    def argument(buffer: ir.Value) -> Argument:
        space, name = places[buffer]
        offset, block = (attributes.get(buffer.owner, key) for key in ("offset", "block"))
        fixed = (offset or 0, max(resolve(exact_bytes(buffer), at_bounds), 0))
        offset, nbytes = fixed if block is None else spans[block]
        return Argument(space, name, offset, nbytes, block)  # type: ignore[arg-type]

    def launch(step: Step) -> Launch:
        kernel, buffers = numbers[attributes.get(step.call, "callee")], step.call.operands
        others = tuple(map(alternative, step.alternatives))
        return Launch(kernel, tuple(map(argument, buffers)), others)

    def alternative(op: ir.OpView) -> Alternative:
        when = map(_condition, attributes.get(op, "when"))
        return Alternative(tuple(when), tuple(map(launch, steps_of(op))))

    chip = options_of(module).chip
    conditions = (Condition(**fields) for fields in attributes.get(module, CONDITIONS, ()))
    skeleton = Program(
        target=chip.name,
        multiprocessor=_multiprocessor(chip),
        open_sizes=open_sizes,
        requirements=tuple(map(requirement_of, conditions)),
        inputs=tuple(_port(op, op.result) for op in inputs),
        outputs=tuple(_port(op, op.operands[0]) for op in outputs),
        parameters=tuple(_port(op, op.result) for op in parameters),
        kernels=(),
        launches=tuple(map(launch, steps(main))),
        blocks=blocks,
        workspace_bytes=attributes.get(module, "rock.workspace_bytes", arena_bytes),
        signal_bytes=attributes.get(module, "rock.signal_bytes"),
        simulator_abi=abi.VERSION,
        weights={},
    )
    return Plan(
        skeleton, tuple(alone(function, module) for function in functions.values()), packings
    )


def _condition(fields: dict[str, Any]) -> program.Condition:
    own = {key: extent_of(value) if key == "size" else value for key, value in fields.items()}
    return _CONDITIONS[fields["name"]](**own)


def _multiprocessor(chip: Chip) -> Multiprocessor:
    return Multiprocessor(
        wave_size=chip.wave_size,
        simds=chip.simds_per_unit * chip.units_per_multiprocessor,
        max_waves_per_simd=chip.max_waves_per_simd,
        registers_per_lane=chip.registers_per_simd_lane,
        register_granule=chip.register_granule,
        lds_bytes=chip.lds_per_unit * chip.units_per_multiprocessor,
    )


def _packing(op: ir.OpView, source: str) -> Packing:
    shape, dtype = bounds(shape_of(op.result)), BY_MLIR_NAME[element_of(op.result)]
    return Packing(
        attributes.get(op, source),
        attributes.get(op, "packing"),
        shape,
        dtype,
        attributes.get(op, "values"),
    )


def _port(op: ir.OpView, value: ir.Value) -> Port:
    interface, dtype = attributes.get(op, "interface"), BY_MLIR_NAME[element_of(value)]
    dtype = UINT8 if attributes.get(op, "unsigned") or interface.get("unsigned") else dtype
    shape = tuple(map(extent_of, interface["shape"]))
    largest = extent_of(interface["largest"]) if "largest" in interface else None
    return Port(
        attributes.get(op, "name"), dtype.name, shape, Layout(**interface["layout"]), largest
    )


def alone(function: ir.OpView, program: ir.Operation) -> str:
    """A module with this one kernel: all that compiling it depends on."""
    module = ir.Module.create()
    module.operation.attributes[OPTIONS] = program.attributes[OPTIONS]
    for own in dict.fromkeys([function, *(link.body.function for link in Body.of(function).links)]):
        own.operation.clone(ir.InsertionPoint(module.body))
    return str(module)
