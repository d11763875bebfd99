"""Gives each scatter an algorithm whose time is linear in its operands and its result.

With few terms or few results, each result looks through all terms. Atomics serve where their order
cannot matter, or the user does not mind it. Otherwise the terms are sorted by their rows, and each
result combines its own segment of them, in an order that never changes.
"""

from __future__ import annotations

from dataclasses import dataclass

from mlir import ir
from mlir.dialects import arith

from rockfuse.build.options import Options
from rockfuse.graph.pointwise import neutral
from rockfuse.graph.primitives import FEW_ROWS, MAX_SORTED_ROWS
from rockfuse.lowering import sorting
from rockfuse.lowering.analysis import access
from rockfuse.lowering.emit.tensors import contract
from rockfuse.lowering.named import Named
from rockfuse.lowering.rewriting import (
    before,
    canonicalize,
    main_of,
    ops_named,
    options_of,
    replace,
)
from rockfuse_dialects import attributes, rock
from rockfuse_dialects.attributes import element_of, shape_of, tensor_type
from rockfuse_dialects.elements import accumulator_of, is_float
from rockfuse_dialects.sizes import Shape, Size, bound, ceil_div, minimum, typical, volume
from rockfuse_runtime.dtypes import BY_MLIR_NAME

# So many comparisons take less time than the launches of a sort.
_FEW_COMPARISONS = 1 << 22
# A word of the sort holds a term's row above its position.
_POSITION_BITS = 31
# At each level, so many terms of a long segment make one partial result of the next.
_RUNS = (32, 32, 64)
# Filling and reading a mostly empty result costs more than a sort, if its rows are so wide.
_WIDE_ROW = 32
# Atomics on fewer results take turns for longer than a sort takes, on an H100.
_MIN_ATOMIC_RESULTS = 512
# Each kind's op on integers, and on floats.
_COMBINE = {
    "sum": ("addi", "addf"),
    "prod": ("muli", "mulf"),
    "max": ("maxsi", "maximumf"),
    "min": ("minsi", "minimumf"),
}


@dataclass(frozen=True)
class _Scatter:
    values: ir.Value
    rows: ir.Value
    kind: str
    shape: Shape

    @property
    def length(self) -> Size:
        return shape_of(self.rows)[1]

    @property
    def wide(self) -> str:
        """The type in which terms combine."""
        return accumulator_of(element_of(self.values))


def expand_scatters(module: ir.Operation) -> None:
    main, options = main_of(module), options_of(module)
    for op in ops_named(main, "rock.scatter"):
        values, rows = op.operands
        scatter = _Scatter(values, rows, attributes.get(op, "kind"), shape_of(op.result))
        with before(op):
            if _is_small(scatter):
                result = _by_comparing(scatter)
            elif _may_use_atomics(scatter, options):
                result = rock.like(op, op.operands, tensor_type(scatter.shape, scatter.wide))
            else:
                result = _by_sorting(scatter)
            replace(op, _narrowed(result, element_of(op.result)))
    canonicalize(main)


def _is_small(scatter: _Scatter) -> bool:
    few_rows = min(bound(scatter.length), bound(scatter.shape[1])) <= FEW_ROWS
    return few_rows or volume((*scatter.shape, scatter.length)) <= _FEW_COMPARISONS


def _may_use_atomics(scatter: _Scatter, options: Options) -> bool:
    """Even sums of integers are sorted by default: equal rows would have to take turns."""
    if scatter.kind != "sum":
        return scatter.kind != "prod" and not is_float(scatter.wide)
    if options.deterministic or (is_float(scatter.wide) and not options.chip.has_float_atomics):
        return False
    batch, count, width = map(typical, scatter.shape)
    if batch * count * width < _MIN_ATOMIC_RESULTS:
        return False
    return width < _WIDE_ROW or count <= 2 * typical(scatter.length)


def _by_comparing(scatter: _Scatter) -> ir.Value:
    sizes = dict(zip("bvdn", (*scatter.shape, scatter.length), strict=True))
    numbers = rock.create("rock.iota", [], scatter.shape[1:2], element_of(scatter.rows))
    wanted, own, terms = (
        Named.of(value, names).spread(sizes).value
        for value, names in ((scatter.rows, "bn"), (numbers, "v"), (scatter.values, "bnd"))
    )
    element = element_of(terms)
    nothing = neutral(scatter.kind, BY_MLIR_NAME[element])
    chosen = _apply("select", _compare("eq", wanted, own), terms, nothing)
    return rock.reduce(chosen, scatter.kind, 1, element, sparse=True)


def _by_sorting(scatter: _Scatter) -> ir.Value:
    """No thread takes more than a short run of a segment, however many rows are equal.

    A result takes its segment up to the next multiple of the run. The rest of it is runs that start
    at such multiples, and their partial results are a shorter segment of the next level's terms.
    """
    batch, count, width = scatter.shape
    words = _sorted_words(scatter)
    firsts = _apply("shli", _numbers(shape_of(words)[0], count + 1, "i64"), _POSITION_BITS)
    edges = rock.copy(sorting.search(words, firsts))
    words, edges = (Named.of(it, "bn") for it in (words, edges))
    if words.size("b") != batch:
        words, edges = (it.repeat("b", batch) for it in (words, edges))
    all_stops = edges.crop("n", count, 1)
    starts, stops = edges.crop("n", count).value, all_stops.value

    def combined(terms: list[ir.Value], starts: ir.Value, stops: ir.Value) -> ir.Value:
        shape, operands = (*shape_of(starts), width), [terms[0], starts, stops, *terms[1:]]
        return rock.create("rock.segment_reduce", operands, shape, scatter.wide, kind=scatter.kind)

    order = _apply("andi", _cast("trunci", words.value, "i32"), (1 << _POSITION_BITS) - 1)
    terms, covered, parts = [scatter.values, order], 1, []
    for run in _RUNS:
        if bound(words.size("n")) <= 2 * run:
            break
        next_starts = _ceil_div(starts, run)
        parts.append(
            combined(terms, starts, _apply("minui", stops, _apply("muli", next_starts, run)))
        )
        runs = ceil_div(words.size("n"), run)
        words = words.extend("n", runs * run).split("n", n=runs, step=run).crop("step", 1)
        words = words.group(b=["b"], n=["n", "step"])
        run_starts = _apply("muli", _numbers(batch, runs, "i32"), run)
        own_stops = _ceil_div(_stops_of(words.value, all_stops), covered)
        run_stops = _apply("minui", own_stops, _apply("addi", run_starts, run))
        terms = [rock.copy(combined(terms, run_starts, run_stops))]
        starts, stops, covered = next_starts, _ceil_div(stops, run), covered * run
    total = combined(terms, starts, stops)
    for part in parts:
        total = _apply(_COMBINE[scatter.kind][is_float(scatter.wide)], total, part)
    return total


def _sorted_words(scatter: _Scatter) -> ir.Value:
    """Rows out of range come last. A batch that shares its rows is sorted once."""
    at, count = access.axes(shape_of(scatter.rows)), scatter.shape[1]
    rows = Named.of(scatter.rows, "bn")
    if at[0].variables.isdisjoint(access.stored_access(scatter.rows, at).variables):
        rows = rows.crop("b", minimum(rows.size("b"), 1)).extend("b", 1)
    wide = _cast("extsi", rows.value, "i64")
    limit = Named.of(rock.create("rock.size", [], (), "i64", size=count), [])
    keys = _apply("minui", wide, limit.spread(dict(zip("bn", shape_of(wide), strict=True))).value)
    positions = _numbers(rows.size("b"), scatter.length, "i64")
    words = _apply("ori", _apply("shli", keys, _POSITION_BITS), positions)
    key_bits = min(bound(count), MAX_SORTED_ROWS).bit_length()
    return sorting.sort(words, range(_POSITION_BITS, _POSITION_BITS + key_bits))


def _stops_of(words: ir.Value, stops: Named) -> ir.Value:
    """Where each word's segment stops. For a row out of range that is 0, so it has no terms."""
    rows, shape = _apply("shrui", words, _POSITION_BITS), shape_of(words)
    source = stops.group(b=["b"], n=["n"], d=[]).value
    taken = rock.create("rock.gather", [source, rows], (*shape, 1), "i32", fill=0.0)
    return Named.of(taken, "bnd").group(b=["b"], n=["n", "d"]).value


def _numbers(batch: Size, count: Size, element: str) -> ir.Value:
    numbers = Named.of(rock.create("rock.iota", [], (count,), element), "n")
    return numbers.spread({"b": batch, "n": count}).value


def _ceil_div(x: ir.Value, divisor: int) -> ir.Value:
    return x if divisor == 1 else _apply("divui", _apply("addi", x, divisor - 1), divisor)


def _apply(name: str, *operands: ir.Value | float) -> ir.Value:
    """An op of `arith`, whose result is like its last tensor."""
    like = next(it for it in reversed(operands) if isinstance(it, ir.Value))
    shape, element = shape_of(like), element_of(like)
    tensors = [
        it if isinstance(it, ir.Value) else rock.splat(it, shape, element) for it in operands
    ]
    return rock.create(f"arith.{name}", tensors, shape, element)


def _compare(predicate: str, left: ir.Value, right: ir.Value) -> ir.Value:
    results = [tensor_type(shape_of(left), "i1")]
    return arith.CmpIOp(arith.CmpIPredicate[predicate], left, right, results=results).result


def _cast(name: str, x: ir.Value, element: str) -> ir.Value:
    return (
        x if element_of(x) == element else rock.create(f"arith.{name}", [x], shape_of(x), element)
    )


def _narrowed(x: ir.Value, element: str) -> ir.Value:
    """As after any sum, what follows in the kernel may keep a float's precision."""
    narrow = _cast("truncf" if is_float(element) else "trunci", x, element)
    if is_float(element) and narrow != x:
        narrow.owner.attributes["fastmath"] = contract()
    return narrow
