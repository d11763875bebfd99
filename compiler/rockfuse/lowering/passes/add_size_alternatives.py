"""Gives a GEMM with open sizes other tiles, or split-K, for the calls that these suit better."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import asdict, dataclass

from mlir import ir
from mlir.dialects import func

from rockfuse.build.options import Options
from rockfuse.lowering.analysis.body import Body
from rockfuse.lowering.analysis.gemm_problems import problems_of
from rockfuse.lowering.kernels.gemm.main_loops import config_space
from rockfuse.lowering.kernels.gemm.plan import plan_of
from rockfuse.lowering.kernels.gemm.schedule import tuned_config
from rockfuse.lowering.passes import split_k
from rockfuse.lowering.rewriting import (
    before,
    body_of,
    canonicalize,
    main_of,
    options_of,
    replace,
    top_level,
)
from rockfuse.tiling import size_bands
from rockfuse.tiling.size_bands import Band, Variant
from rockfuse_dialects import alternatives, attributes, rock
from rockfuse_dialects.attributes import element_of, shape_of
from rockfuse_dialects.sizes import (
    Condition,
    Point,
    Shape,
    bound,
    ceil_div,
    is_open,
    maximum,
    product,
    symbols_in,
    typical,
)

# The results of one sampled size over those of the one before: as a rule, and where they are few.
_SAMPLE_RATIO, _SPARSE_RATIO = 1.2, 3
# For each compute unit. With more than many, the same tile is best.
_FEW_RESULTS, _MANY_RESULTS = 64, 1 << 19


@dataclass(frozen=True)
class _Form:
    """A kernel; or one that writes `partials`, and one that adds them up and runs the epilogue."""

    kernels: tuple[str, ...]
    partials: tuple[Shape, str] | None = None


def add_size_alternatives(module: ir.Operation) -> None:
    functions, options = ir.SymbolTable(module), options_of(module)
    planned: dict[str, list[tuple[Condition, _Form]]] = {}
    for step in alternatives.steps(main_of(module)):
        name, buffers = attributes.get(step.call, "callee"), list(step.call.operands)
        if name not in planned:
            planned[name] = _plan(functions[name], module, options)
        for condition, form in reversed(planned[name]):
            scratch = []
            if form.partials:
                with before(step.call):
                    scratch = [rock.create("rock.alloc", [], *form.partials, only_if=condition)]
            with step.add_alternative(
                {"name": "at_most", "size": condition.left, "limit": condition.right}
            ):
                for kernel in form.kernels:
                    _call(functions[name], kernel, buffers, scratch)


def _call(whole: ir.OpView, name: str, buffers: list[ir.Value], scratch: list[ir.Value]) -> None:
    """A kernel takes what it reads, and then what it writes."""
    reads = len(buffers) - len(Body.of(whole).stores)
    writes = [] if name.endswith("_parts") else buffers[reads:]
    func.CallOp([], name, [*buffers[:reads], *scratch, *writes])


def _plan(
    function: ir.OpView, module: ir.Operation, options: Options
) -> list[tuple[Condition, _Form]]:
    """Sets the function's own tiles to those for large sizes, and lists what smaller ones take."""
    op = Body.of(function).gemm
    if op is None or not is_open(*shape_of(op.result)) or tuned_config(op, options):
        return []
    if not is_open(*shape_of(op.result)[1:]) and is_open(shape_of(op.operands[0])[2]):
        return []  # its split-K follows the call already
    bands, results = _bands(Body.of(function), options), product(shape_of(op.result))
    whole = [band.variant for band in bands if not band.variant.fill]
    forms: dict[Variant, _Form] = {}
    if whole:
        forms[whole[-1]] = _Form((attributes.get(function, "sym_name"),))
    for variant in dict.fromkeys(band.variant for band in bands):
        if variant not in forms:
            name = f"{attributes.get(function, 'sym_name')}_v{len(forms)}"
            forms[variant] = _form(function, module, name, variant, options)
    if whole:
        attributes.put(op, tiles=asdict(whole[-1].config))
    return [
        (Condition(results, "<=", int(min(band.limit, bound(results)))), forms[band.variant])
        for band in bands
        if band.limit < math.inf or band.variant.fill
    ]


def _bands(body: Body, options: Options) -> list[Band]:
    points = [{}, *_samples(body.space, options.chip.compute_units)]
    usual, *problems = problems_of(body.gemm, points, swapped=plan_of(body).swapped)
    splits = split_k.may_split(body.gemm, options)
    gain = split_k.needed_gain(body.gemm) if splits else math.inf
    return size_bands.bands(problems, usual, config_space(options.chip), gain)


def _samples(space: Shape, units: int) -> Iterator[Point]:
    """The symbols grow together, from their least values through their typical ones."""
    symbols, results, last = symbols_in(space), product(space), 0
    step, scale = _SAMPLE_RATIO ** (1 / len(symbols)), 1 / max(max(s.typical, 1) for s in symbols)
    while True:
        point = {
            symbol.name: sorted([symbol.min, round(symbol.typical * scale), symbol.max])[1]
            for symbol in symbols
        }
        count, at_end = typical(results, point), all(point[s.name] == s.max for s in symbols)
        spacing = step if count > _FEW_RESULTS * units else _SPARSE_RATIO
        if count >= last * spacing or (at_end and count > last):
            last = count
            yield point
        if at_end or count > _MANY_RESULTS * units or scale > 1 << 31:
            return
        scale *= step


def _form(
    function: ir.OpView, module: ir.Operation, name: str, variant: Variant, options: Options
) -> _Form:
    def twin(suffix: str = "") -> Body:
        clone = function.operation.clone(ir.InsertionPoint(top_level(module)))
        attributes.put(clone, sym_name=name + suffix)
        attributes.put(Body.of(clone).gemm, tiles=asdict(variant.config))
        return Body.of(clone)

    if not variant.fill:
        twin()
        return _Form((name,))
    first, second, config = twin("_parts"), twin("_sum"), variant.config
    assert first.gemm is not None and second.gemm is not None
    sides = zip(
        plan_of(first).oriented(first.space), (1, config.block_m, config.block_n), strict=True
    )
    tiles = maximum(product(ceil_div(size, block) for size, block in sides), 1)
    parts = maximum(options.chip.compute_units * variant.fill // tiles, 1)
    split = split_k.split_of(shape_of(first.gemm.operands[0])[2], parts, config)

    reads = len(body_of(function).arguments) - len(first.stores)
    with before(first.gemm):
        partials = split_k.partial_sums(first.gemm, split)
    with before(first.stores[0]):
        rock.store(partials, _insert_argument(first.function, reads, partials.type), ())
    for store in first.stores:
        store.erase()
    _finish(first.function, reads + 1, aliased=[])

    with before(second.gemm):
        stored = _insert_argument(second.function, reads, partials.type)
        replace(second.gemm, split_k.merged(stored, split, second.gemm.result))
    aliased = [place + (place >= reads) for place in attributes.get(function, "aliased", ())]
    _finish(second.function, len(body_of(second.function).arguments), aliased)
    return _Form((f"{name}_parts", f"{name}_sum"), (shape_of(partials), element_of(partials)))


def _insert_argument(function: ir.OpView, place: int, kind: ir.Type) -> ir.Value:
    block = body_of(function)
    later = list(block.arguments)[place:]
    added = block.add_argument(kind, ir.Location.current)
    for argument in later:
        argument.replace_all_uses_with(block.add_argument(argument.type, ir.Location.current))
    for _ in later:
        block.erase_argument(place)
    return added


def _finish(function: ir.OpView, arguments: int, aliased: list[int]) -> None:
    """Drops the ops that are no longer used, and all but so many arguments."""
    block = body_of(function)
    canonicalize(block)
    while len(block.arguments) > arguments:
        block.erase_argument(arguments)
    types = [argument.type for argument in block.arguments]
    function.attributes["function_type"] = ir.TypeAttr.get(ir.FunctionType.get(types, []))
    attributes.put(function, aliased=aliased)
