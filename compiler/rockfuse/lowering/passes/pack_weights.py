"""Applies views of constants at compile time, so that weights lie as kernels read them."""

from __future__ import annotations

from mlir import ir

from rockfuse.hardware.memory import ACCESS_BYTES
from rockfuse.lowering.analysis import widening
from rockfuse.lowering.analysis.contiguity import contiguity
from rockfuse.lowering.rewriting import before, canonicalize, main_of, ops_named, replace
from rockfuse_dialects import attributes, rock
from rockfuse_dialects.attributes import element_of, shape_of
from rockfuse_dialects.elements import element_bytes
from rockfuse_dialects.sizes import is_open, volume
from rockfuse_dialects.transforms import Broadcast, Embed, Pad

# A view that shows a constant more often than this, as a convolution of it does, stays a view.
_MAX_GROWTH = 8
# Zeros may grow one further, as they do block-diagonal weights.
_MAX_PADDED_GROWTH = 64


def pack_weights(module: ir.Operation) -> None:
    main = main_of(module)
    for op in ops_named(main, "rock.copy", "rock.gemm"):
        with before(op):
            if rock.name_of(op) == "rock.gemm":
                for number, operand in enumerate(op.operands):
                    if _is_widened(operand) or not _loads_whole_vectors_along_k(operand):
                        op.operands[number] = _packed(operand) or operand
            elif not rock.is_output(op.result) and (packed := _packed(op.operands[0])):
                replace(op, packed)
    canonicalize(main)


def _loads_whole_vectors_along_k(operand: ir.Value) -> bool:
    access = contiguity(operand)
    load_bytes = access.vector_width * element_bytes(element_of(operand))
    return access.k_contiguous and load_bytes >= ACCESS_BYTES


def _is_widened(value: ir.Value) -> bool:
    base, view = rock.split_view(value)
    source = widening.stored_bytes(base)
    has_fill = any(isinstance(link, Pad) and link.fill for link in view.chain)
    return source is not None and rock.producer(source) == "rock.constant" and not has_fill


def _widened_last(value: ir.Value) -> ir.Value:
    """The view moves below the dequantization, where it packs the bytes."""
    base, view = rock.split_view(value)
    narrower, operands = widening.narrower(base), []
    for operand in base.owner.operands:
        seen = rock.transform(operand, *view.chain)
        operands.append(_packed(seen) or seen if rock.split_view(operand)[0] == narrower else seen)
    return rock.like(base.owner, operands, value.type)


def _packed(value: ir.Value) -> ir.Value | None:
    base, view = rock.split_view(value)
    if _is_widened(value) and not is_open(*view.sizes):
        return _widened_last(value)
    if rock.producer(base) != "rock.constant" or "values" in base.owner.attributes:
        return None
    if is_open(*view.sizes):
        return None
    repeats = any(isinstance(link, Broadcast | Embed) for link in view.chain)
    if volume(view.shape) > (_MAX_GROWTH if repeats else _MAX_PADDED_GROWTH) * volume(view.source):
        return None
    name, packing = (attributes.get(base.owner, key) for key in ("name", "packing"))
    shape, element = shape_of(value), element_of(value)
    return rock.create("rock.constant", [], shape, element, name=name, packing=packing + view.chain)
