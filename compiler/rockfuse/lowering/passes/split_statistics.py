"""Splits a long reduction of a GEMM's results at the edges of the GEMM's tiles.

That is a norm's moments after a convolution, the sums of its gradient, or a bias's gradient. Each
part then lies in one workgroup of the GEMM, and `fuse_statistics` moves it into the epilogue.
"""

from __future__ import annotations

import dataclasses
import itertools
from dataclasses import dataclass

from mlir import ir

from rockfuse.build.options import Options
from rockfuse.lowering.analysis import fusion, rows
from rockfuse.lowering.analysis.factors import Factor, factors_of
from rockfuse.lowering.analysis.gemm_problems import problem_of
from rockfuse.lowering.kernels.gemm import statistics
from rockfuse.lowering.kernels.gemm.main_loops import config_space
from rockfuse.lowering.kernels.gemm.schedule import tuned_config
from rockfuse.lowering.named import Named
from rockfuse.lowering.passes.split_reductions import split_for
from rockfuse.lowering.rewriting import before, canonicalize, main_of, options_of, replace
from rockfuse.lowering.splitting import Split, in_parts
from rockfuse_dialects import attributes, rock
from rockfuse_dialects.attributes import element_of, shape_of
from rockfuse_dialects.elements import is_float
from rockfuse_dialects.sizes import Size, ceil_div, is_open, known_divisor, product
from rockfuse_dialects.transforms import View

# With fewer rows in a part, the partial results are too large a share of the GEMM's own.
_MIN_ROWS = 64


@dataclass(frozen=True)
class _Source:
    """How a reduction's terms lie in a GEMM's result. The `run` are its fastest factors of m."""

    gemm: ir.OpView
    onto_terms: View
    axes: list[list[Factor]]
    run: list[Factor]

    def along(self, axis: int) -> list[Factor]:
        factors = (f for own in self.axes for f in own if f.path[0] == axis and f not in self.run)
        return sorted(factors, key=lambda factor: factor.path)

    @property
    def run_rows(self) -> Size:
        return product(factor.extent for factor in self.run)


def split_statistics(module: ir.Operation) -> None:
    main, options = main_of(module), options_of(module)
    # For each value, the last of the products and sums that it depends on.
    latest: dict[ir.Value, tuple[int, ir.OpView | None]] = {}
    planned = []
    for number, op in enumerate(main):
        waits = (latest.get(operand, (-1, None)) for operand in op.operands)
        last = max(waits, key=lambda pair: pair[0], default=(-1, None))
        latest |= dict.fromkeys(op.results, (number, op) if fusion.is_root(op) else last)
        source = _source(op, last[1], options) if rock.name_of(op) == "rock.reduce" else None
        if source and (chunk := _rows_of_a_part(op, source, options)):
            planned.append((op, source, chunk))
    for op, source, chunk in planned:
        if rock.is_moment(op):
            attributes.put(source.gemm, has_moments=True)
        with before(op):
            replace(op, _split(op, source, chunk))
    if planned:
        canonicalize(main)


def _source(op: ir.OpView, gemm: ir.OpView | None, options: Options) -> _Source | None:
    if gemm is None or rock.name_of(gemm) != "rock.gemm" or not rows.is_plain(op):
        return None
    if len(op.operands) > 1 or not is_float(element_of(op.result)):
        return None
    terms = op.operands[0]
    view = dict(rows.paths([(terms, View(shape_of(terms)))])).get(gemm.result)
    if not split_for(op, options.chip) or not view or (axes := factors_of(view)) is None:
        return None
    reduced = [factor for own in axes[len(shape_of(op.result)) :] for factor in own]
    of_m = sorted((f for own in axes for f in own if f.path[0] == 1), key=lambda f: f.path)
    run = list(itertools.takewhile(reduced.__contains__, reversed(of_m)))
    return _Source(gemm, view, axes, run) if run else None


def _rows_of_a_part(op: ir.OpView, source: _Source, options: Options) -> int:
    """Those of the GEMM's tile at the typical sizes, or 0 if no good tile suits."""
    whole = known_divisor(source.run_rows) if source.along(1) else 0

    def suits(block_m: int) -> bool:
        return block_m >= _MIN_ROWS and not whole % block_m

    config = tuned_config(source.gemm, options)
    problem = problem_of(source.gemm)
    problem = dataclasses.replace(
        problem, may_persist=problem.may_persist and not rock.is_moment(op)
    )
    config = config or statistics.best_config(config_space(options.chip), problem, suits)
    block_m = config.block_m if config and suits(config.block_m) else 0
    if rock.is_moment(op) and not is_open(*shape_of(source.gemm.result)):
        return block_m
    # Other sizes, and the heavy epilogues that sums come with, take tiles that are made of these.
    if suits(2 * _MIN_ROWS) and block_m >= 2 * _MIN_ROWS:
        return 2 * _MIN_ROWS
    return _MIN_ROWS if suits(_MIN_ROWS) else 0


def _split(op: ir.OpView, source: _Source, chunk: int) -> ir.Value:
    back = source.onto_terms.inverse()
    assert back is not None
    split = Split(ceil_div(shape_of(source.gemm.result)[1], chunk), chunk)
    in_run = ceil_div(source.run_rows, chunk)
    kept = source.axes[: len(shape_of(op.result))]

    def cut(terms: ir.Value, fill: float) -> Named:
        by_rows = Named.of(rock.transform(terms, *back.chain), ["g", "m", "n"])
        return split.cut(by_rows, "m", fill=fill).order("g", "part", "n", "m")

    def arranged(partials: Named) -> Named:
        for axis, (name, more) in enumerate([("g", {}), ("part", {"run": in_run}), ("n", {})]):
            sizes = {str(factor.path): factor.extent for factor in source.along(axis)} | more
            partials = partials.split(name, **sizes or {name: 1})
        groups = {f"kept{axis}": [str(f.path) for f in own] for axis, own in enumerate(kept)}
        taken = {name for names in groups.values() for name in names}
        return partials.group(**groups, **{it: [it] for it in partials.names if it not in taken})

    return in_parts(op, cut, arranged, regroups=known_divisor(in_run) if source.along(1) else 0)
