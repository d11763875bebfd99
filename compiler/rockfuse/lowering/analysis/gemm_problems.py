"""A `rock.gemm` as the cost model sees it."""

from __future__ import annotations

from collections.abc import Iterable

from mlir import ir

from rockfuse.lowering.analysis.contiguity import contiguity
from rockfuse.tiling.configs import GemmProblem
from rockfuse_dialects import attributes, rock
from rockfuse_dialects.attributes import element_of, shape_of
from rockfuse_dialects.elements import element_bytes
from rockfuse_dialects.sizes import Point, ceil_div, typical_shape, typical_volume


def problem_of(op: ir.OpView, *, swapped: bool = False, at: Point | None = None) -> GemmProblem:
    """At the typical sizes, unless others are given."""
    return problems_of(op, [at or {}], swapped=swapped)[0]


def problems_of(op: ir.OpView, points: Iterable[Point], *, swapped: bool) -> list[GemmProblem]:
    a, b = list(op.operands)[:: -1 if swapped else 1]
    sizes = (*shape_of(a), shape_of(b)[1])
    k_limits, precision = attributes.get(op, "k_limits"), attributes.get(op, "precision")
    result_bytes, operand_bytes = (element_bytes(element_of(value)) for value in (op.result, a))
    along_k = [contiguity(operand).k_contiguous for operand in (a, b)]
    # A view covers no more memory than it shows at any link of its chain.
    covered = [rock.split_view(view)[1].shapes for view in (a, b)]

    def at(point: Point) -> GemmProblem:
        batches, m, k, n = typical_shape(sizes, point)
        k = max(ceil_div(sum(k_limits), batches), 1) if k_limits else k
        elements = sum(min(typical_volume(shape, point) for shape in own) for own in covered)
        nbytes = elements * operand_bytes
        return GemmProblem(batches, m, n, k, precision, result_bytes, nbytes, *along_k)

    return list(map(at, points))
