"""Splits a long reduction with few results in two, so that the first fills the chip."""

from __future__ import annotations

from mlir import ir

from rockfuse.hardware.chips import Chip
from rockfuse.lowering.analysis.rows import COLUMNS_PER_WORKGROUP, runs_along_rows
from rockfuse.lowering.named import Named, spatial
from rockfuse.lowering.rewriting import (
    before,
    canonicalize,
    main_of,
    ops_named,
    options_of,
    replace,
)
from rockfuse.lowering.splitting import Split, in_parts
from rockfuse_dialects import attributes, rock
from rockfuse_dialects.attributes import shape_of
from rockfuse_dialects.sizes import (
    bound,
    ceil_div,
    is_open,
    maximum,
    minimum,
    narrowest,
    product,
    typical,
)

_WORKGROUPS_PER_UNIT = 6
_MIN_TERMS_PER_WORKGROUP = 1 << 14
_MIN_PARTS = 4
# Chunks start where a vector load can.
_CHUNK_MULTIPLE = 32
# A run of terms that is shorter than this fills no cache line.
_MIN_RUN = 64


def split_reductions(module: ir.Operation) -> None:
    main, chip = main_of(module), options_of(module).chip
    for op in ops_named(main, "rock.reduce"):
        if split := split_for(op, chip):
            with before(op):
                replace(op, _split(op, split))
    canonicalize(main)


def split_for(op: ir.OpView, chip: Chip) -> Split | None:
    if any(name in op.attributes for name in ("untiled", "is_split", "regroups")):
        return None
    source, rank = shape_of(op.operands[0]), len(shape_of(op.result))
    results, terms, by_rows = product(source[:rank]), product(source[rank:]), runs_along_rows(op)
    if _keeps_runs(op):
        results, terms, by_rows = results * source[-1], product(source[rank:-1]), False
    workgroups = maximum(results if by_rows else ceil_div(results, COLUMNS_PER_WORKGROUP), 1)
    parts = minimum(
        chip.compute_units * _WORKGROUPS_PER_UNIT // workgroups,
        results * terms * len(op.operands) // (workgroups * _MIN_TERMS_PER_WORKGROUP),
    )
    if max(typical(parts), typical(parts, narrowest(results, terms))) < _MIN_PARTS:
        return None
    return Split.of(terms, maximum(parts, 1), _CHUNK_MULTIPLE)


def _keeps_runs(op: ir.OpView) -> bool:
    """Whether short runs of terms alternate among the results, as a group norm's channels do.

    The first step then keeps each place in a run apart, so that it reads whole cache lines.
    """
    view, rank = rock.split_view(op.operands[0])[1], len(shape_of(op.result))
    if not 0 < rank < len(view.shape) - 1 or not runs_along_rows(op) or is_open(view.shape[-1]):
        return False
    is_long = typical(product(view.shape[rank:])) > _MIN_TERMS_PER_WORKGROUP
    return is_long and view.strides[rank - 1] == bound(view.shape[-1]) < _MIN_RUN


def _split(op: ir.OpView, split: Split) -> ir.Value:
    kept = spatial("kept", len(shape_of(op.result)))
    apart = ["run"] * _keeps_runs(op)
    reduced = spatial("reduced", attributes.get(op, "axes") - len(apart))

    def cut(terms: ir.Value, fill: float) -> Named:
        named = Named.of(terms, kept + reduced + apart)
        flat = named.group(**{name: [name] for name in kept + apart}, terms=reduced)
        return split.cut(flat, "terms", fill=fill).order("part", *kept, *apart, "terms")

    return in_parts(op, cut, lambda partials: partials.order(*kept, "part", *apart))
