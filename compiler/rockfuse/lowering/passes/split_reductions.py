"""Splits a long reduction with few results in two, so that the first fills the chip."""

from __future__ import annotations

from mlir import ir

from rockfuse.graph.pointwise import neutral
from rockfuse.hardware.chips import Chip
from rockfuse.lowering.named import Named, spatial
from rockfuse.lowering.rewriting import (
    before,
    canonicalize,
    main_of,
    ops_named,
    options_of,
    replace,
)
from rockfuse.lowering.splitting import Split, merge, merge_moments
from rockfuse_dialects import attributes, rock
from rockfuse_dialects.attributes import element_of, shape_of
from rockfuse_dialects.elements import is_float
from rockfuse_dialects.sizes import ceil_div, maximum, minimum, narrowest, product, typical
from rockfuse_runtime.dtypes import BY_MLIR_NAME

_WORKGROUPS_PER_UNIT = 6
_MIN_TERMS_PER_WORKGROUP = 1 << 14
_MIN_PARTS = 4
# Chunks start where a vector load can.
_CHUNK_MULTIPLE = 32
# Results that lie side by side in the source are shared out by this many to a workgroup.
_COLUMNS_PER_WORKGROUP = 64


def split_reductions(module: ir.Operation) -> None:
    main, chip = main_of(module), options_of(module).chip
    for op in ops_named(main, "rock.reduce"):
        if split := _choose(op, chip):
            with before(op):
                replace(op, (_moment_in_parts if rock.is_moment(op) else _in_parts)(op, split))
    canonicalize(main)


def _choose(op: ir.OpView, chip: Chip) -> Split | None:
    if attributes.get(op, "untiled") or attributes.get(op, "is_split") or len(op.operands) > 1:
        return None
    source, rank = shape_of(op.operands[0]), len(shape_of(op.result))
    results, terms = product(source[:rank]), product(source[rank:])
    by_rows = rock.split_view(op.operands[0])[1].strides[-1:] == (1,)
    workgroups = maximum(results if by_rows else ceil_div(results, _COLUMNS_PER_WORKGROUP), 1)
    parts = minimum(
        chip.compute_units * _WORKGROUPS_PER_UNIT // workgroups,
        results * terms // (workgroups * _MIN_TERMS_PER_WORKGROUP),
    )
    if max(typical(parts), typical(parts, narrowest(results, terms))) < _MIN_PARTS:
        return None
    return Split.of(terms, maximum(parts, 1), _CHUNK_MULTIPLE)


def _in_parts(op: ir.OpView, split: Split) -> ir.Value:
    source, kind, element = op.operands[0], attributes.get(op, "kind"), element_of(op.result)
    kept = spatial("kept", len(shape_of(op.result)))
    chunks = _chunks(source, kept, split, neutral(kind, BY_MLIR_NAME[element_of(source)]))
    settings = {key: attributes.get(op, key) for key in ("sparse", "solver")}
    partials = rock.reduce(chunks, kind, 1, "f32" if is_float(element) else element, **settings)
    return merge(Named.of(partials, ["part", *kept]), kept, kind, element).value


def _moment_in_parts(op: ir.OpView, split: Split) -> ir.Value:
    """Each moment needs all the partial ones. CSE then makes its siblings share them."""
    source, kept = op.operands[0], spatial("kept", len(shape_of(op.result)))
    counts = rock.splat(1, shape_of(source), "f32")
    chunks = [_chunks(value, kept, split, 0.0) for value in (source, counts)]
    partials = {
        kind: Named.of(rock.moment(chunks, kind, 1), ["part", *kept]) for kind in rock.MOMENTS
    }
    return merge_moments(partials, kept, attributes.get(op, "kind")).value


def _chunks(source: ir.Value, kept: list[str], split: Split, fill: float) -> ir.Value:
    """(part, kept axes, terms)"""
    reduced = spatial("reduced", len(shape_of(source)) - len(kept))
    flat = Named.of(source, kept + reduced).group(**{name: [name] for name in kept}, terms=reduced)
    return split.cut(flat, "terms", neutral=fill).order("part", *kept, "terms").value
