"""Splits a long reduction with few results in two, so that the first fills the chip."""

from __future__ import annotations

from mlir import ir

from rockfuse.graph.pointwise import neutral
from rockfuse.lowering.rewriting import (
    before,
    canonicalize,
    main_of,
    ops_named,
    options_of,
    replace,
)
from rockfuse_dialects import attributes, rock
from rockfuse_dialects.attributes import element_of, shape_of
from rockfuse_dialects.elements import is_float
from rockfuse_dialects.sizes import ceil_div, round_up, volume
from rockfuse_dialects.transforms import Merge, Pad, Permute, Unmerge
from rockfuse_runtime.dtypes import BY_MLIR_NAME

_WORKGROUPS_PER_UNIT = 6
_MIN_TERMS_PER_WORKGROUP = 1 << 14
_MIN_WAYS = 4
# Results that lie side by side in the source are shared out by this many to a workgroup.
_COLUMNS_PER_WORKGROUP = 64


def split_reductions(module: ir.Operation) -> None:
    main, chip = main_of(module), options_of(module).chip
    for op in ops_named(main, "rock.reduce"):
        results = volume(shape_of(op.result))
        terms = volume(shape_of(op.operands[0])) // results
        by_rows = rock.split_view(op.operands[0])[1].strides[-1:] == (1,)
        workgroups = results if by_rows else ceil_div(results, _COLUMNS_PER_WORKGROUP)
        ways = min(
            chip.compute_units * _WORKGROUPS_PER_UNIT // workgroups,
            results * terms // (workgroups * _MIN_TERMS_PER_WORKGROUP),
        )
        if ways >= _MIN_WAYS and not attributes.get(op, "untiled"):
            with before(op):
                replace(op, _split(op, terms, ways))
    canonicalize(main)


def _split(op: ir.OpView, terms: int, ways: int) -> ir.Value:
    kind = attributes.get(op, "kind")
    count = attributes.get(op, "axes")
    element = element_of(op.result)
    source, kept = op.operands[0], len(shape_of(op.result))
    fill = neutral(kind, BY_MLIR_NAME[element_of(source)])
    length = round_up(ceil_div(terms, ways), 32)
    ways = ceil_div(terms, length)
    parts = rock.transform(
        source,
        *(Pad(kept + axis, 0, 0, fill) for axis in range(count)),
        Merge(kept, count),
        Pad(kept, 0, ways * length - terms, fill),
        Unmerge(kept, (ways, length)),
        Permute((kept, *range(kept), kept + 1)),
    )
    partial = rock.reduce(
        parts,
        kind,
        1,
        "f32" if is_float(element) else element,
        **{key: attributes.get(op, key) for key in ("sparse", "solver")},
    )
    return rock.reduce(rock.transform(partial, Permute((*range(1, kept + 1), 0))), kind, 1, element)
