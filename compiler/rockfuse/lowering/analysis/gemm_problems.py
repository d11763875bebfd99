"""A `rock.gemm` as the cost model sees it."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace

from mlir import ir

from rockfuse.hardware.memory import ACCESS_BYTES
from rockfuse.lowering.analysis.body import Body
from rockfuse.lowering.analysis.contiguity import contiguity
from rockfuse.tiling.configs import GemmProblem
from rockfuse_dialects import attributes, rock
from rockfuse_dialects.attributes import element_of, shape_of
from rockfuse_dialects.elements import element_bytes
from rockfuse_dialects.sizes import Point, ceil_div, typical, typical_shape, typical_volume

# Measured on an H100: under a heavy epilogue, two workgroups on a unit beat one larger tile. With a
# short K it is most of the time, and a tile of half that size lets all its loads be in flight.
LEAN_ACCUMULATORS, _SHORT_K = 64, 256
# Beside a longer main loop, no epilogue counts.
_LONG_K = 5000


def problem_of(op: ir.OpView, *, swapped: bool = False, at: Point | None = None) -> GemmProblem:
    """At the typical sizes, unless others are given."""
    return problems_of(op, [at or {}], swapped=swapped)[0]


def problems_of(op: ir.OpView, points: Iterable[Point], *, swapped: bool) -> list[GemmProblem]:
    a, b = list(op.operands)[:: -1 if swapped else 1]
    sizes = (*shape_of(a), shape_of(b)[1])
    k_limits, precision = attributes.get(op, "k_limits"), attributes.get(op, "precision")
    result_bytes, operand_bytes = (element_bytes(element_of(value)) for value in (op.result, a))
    loads = [contiguity(operand) for operand in (a, b)]
    along_k = (loads[0].k_contiguous, loads[1].k_contiguous)
    plain = all(one.vector_width * operand_bytes == ACCESS_BYTES for one in loads)
    if "fused" in op.parent.attributes:  # until then, an operand's producer may yet be stored
        plain &= not any(rock.producer(rock.split_view(operand)[0]) for operand in (a, b))
    # A view covers no more memory than it shows at any link of its chain.
    covered = [rock.split_view(view)[1].shapes for view in (a, b)]

    heavy = has_heavy_epilogue(op)

    def at(point: Point) -> GemmProblem:
        batches, m, k, n = typical_shape(sizes, point)
        k = max(ceil_div(sum(k_limits), batches), 1) if k_limits else k
        elements = sum(min(typical_volume(shape, point) for shape in own) for own in covered)
        nbytes = elements * operand_bytes
        problem = GemmProblem(batches, m, n, k, precision, result_bytes, nbytes, *along_k, plain)
        most = LEAN_ACCUMULATORS // (2 if k <= _SHORT_K else 1)
        return replace(problem, max_accumulators=most) if heavy else problem

    return list(map(at, points))


def has_heavy_epilogue(op: ir.OpView) -> bool:
    """Whether its kernel reads two more tensors as large as the result, or one and forms sums."""
    if "fused" not in op.parent.attributes or typical(shape_of(op.operands[0])[2]) > _LONG_K:
        return False
    body, results = Body.of(op.parent), typical_volume(shape_of(op.result))
    pending, seen, streams = [store.operands[0] for store in body.stores], {op.result}, 0
    while pending:
        if (value := pending.pop()) not in seen:
            seen.add(value)
            if rock.producer(value):
                pending += value.owner.operands
            else:
                streams += 2 * typical_volume(shape_of(value)) > results
    return streams + any(not rock.is_moment(one) for one in body.reductions) >= 2
