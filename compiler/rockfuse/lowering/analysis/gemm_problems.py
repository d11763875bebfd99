"""A `rock.gemm` as the cost model sees it."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import replace

from mlir import ir

from rockfuse.hardware.memory import ACCESS_BYTES
from rockfuse.lowering.analysis.body import Body
from rockfuse.lowering.analysis.contiguity import contiguity
from rockfuse.tiling.configs import EpilogueCost, GemmProblem
from rockfuse_dialects import attributes, rock
from rockfuse_dialects.attributes import element_of, shape_of
from rockfuse_dialects.elements import element_bytes
from rockfuse_dialects.sizes import Point, ceil_div, typical, typical_shape, typical_volume
from rockfuse_dialects.transforms import View

# Measured on an H100: under a heavy epilogue, two workgroups on a unit beat one larger tile. With a
# short K it is most of the time, and a tile of half that size lets all its loads be in flight.
LEAN_ACCUMULATORS, _SHORT_K = 64, 256
# Beside a longer main loop, no epilogue counts.
_LONG_K = 5000
# What an epilogue has that takes no instruction, and what takes about so many.
_FREE = ("", "rock.copy", "arith.constant")
_LONG, _LONG_OPERATION = ("math.", "arith.div"), 8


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

    heavy, epilogue = has_heavy_epilogue(op), _cost_of_epilogue(op)

    # On an H200, moments cost a persistent workgroup more than it gained.
    may_persist = not any(attributes.get(op, it) for it in ("blocks", "has_moments"))

    views = [rock.split_view(operand)[1] for operand in (a, b)]

    def at(point: Point) -> GemmProblem:
        batches, m, k, n = typical_shape(sizes, point)
        k = max(ceil_div(sum(k_limits), batches), 1) if k_limits else k
        nbytes = sum(covered_elements(view, point) for view in views) * operand_bytes
        problem = GemmProblem(batches, m, n, k, precision, result_bytes, nbytes, *along_k, plain)
        problem = replace(problem, may_persist=may_persist, epilogue=epilogue)
        most = LEAN_ACCUMULATORS // (2 if k <= _SHORT_K else 1)
        return replace(problem, max_accumulators=most) if heavy else problem

    return list(map(at, points))


def covered_elements(view: View, at: Point | None = None) -> int:
    """A view covers no more memory than it shows at any link of its chain."""
    return min(typical_volume(shape, at or {}) for shape in view.shapes)


def has_heavy_epilogue(op: ir.OpView) -> bool:
    """Whether its kernel reads two more tensors as large as the result, or one and forms sums."""
    if "fused" not in op.parent.attributes or typical(shape_of(op.operands[0])[2]) > _LONG_K:
        return False
    has_sums = any(not rock.is_moment(one) for one in Body.of(op.parent).reductions)
    return len(_streams(op)) + has_sums >= 2


def _cost_of_epilogue(op: ir.OpView) -> EpilogueCost:
    """Nothing is known of it until the GEMM has its kernel."""
    if "fused" not in op.parent.attributes:
        return EpilogueCost()
    body = Body.of(op.parent)
    computed = (value for value in _epilogue(op) if rock.producer(value) not in _FREE)
    names = [rock.name_of(value.owner) for value in computed if rock.is_elementwise(value.owner)]
    return EpilogueCost(
        read_bytes=sum(element_bytes(element_of(stream)) for stream in _streams(op)),
        written_bytes=sum(element_bytes(element_of(it.operands[0])) for it in body.result_stores),
        operations=sum(_LONG_OPERATION if name.startswith(_LONG) else 1 for name in names),
        reductions=len(body.reductions),
    )


def _streams(op: ir.OpView) -> list[ir.Value]:
    """The arguments that its epilogue reads and that are about as large as the result."""
    results = typical_volume(shape_of(op.result))
    arguments = (value for value in _epilogue(op) if not rock.producer(value))
    return [value for value in arguments if 2 * typical_volume(shape_of(value)) > results]


def _epilogue(op: ir.OpView) -> Iterator[ir.Value]:
    """All that goes into the stores of its kernel, but for its result."""
    pending, seen = [store.operands[0] for store in Body.of(op.parent).stores], {op.result}
    while pending:
        if (value := pending.pop()) not in seen:
            seen.add(value)
            pending += value.owner.operands if rock.producer(value) else []
            yield value
