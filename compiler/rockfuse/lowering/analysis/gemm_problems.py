"""A `rock.gemm` as the cost model sees it."""

from __future__ import annotations

from mlir import ir

from rockfuse.lowering.analysis.contiguity import contiguity
from rockfuse.tiling.configs import GemmProblem
from rockfuse_dialects import attributes, rock
from rockfuse_dialects.attributes import element_of, shape_of
from rockfuse_dialects.elements import element_bytes
from rockfuse_dialects.sizes import Point, ceil_div, typical_shape, typical_volume


def problem_of(op: ir.OpView, *, swapped: bool = False, at: Point | None = None) -> GemmProblem:
    """At the typical sizes, unless others are given."""
    a, b = list(op.operands)[:: -1 if swapped else 1]
    (batches, m, k), n = typical_shape(shape_of(a), at), typical_shape(shape_of(b), at)[1]
    k_limits = attributes.get(op, "k_limits")
    return GemmProblem(
        batches,
        m,
        n,
        max(ceil_div(sum(k_limits), batches), 1) if k_limits else k,
        attributes.get(op, "precision"),
        result_bytes=element_bytes(element_of(op.result)),
        operand_bytes=bytes_read(a, at) + bytes_read(b, at),
        a_k_contiguous=contiguity(a).k_contiguous,
        b_k_contiguous=contiguity(b).k_contiguous,
    )


def bytes_read(value: ir.Value, at: Point | None) -> int:
    """The memory that a view covers: no more than it shows, and no more than lies under it."""
    elements = min(typical_volume(shape_of(it), at) for it in (value, rock.split_view(value)[0]))
    return elements * element_bytes(element_of(value))
