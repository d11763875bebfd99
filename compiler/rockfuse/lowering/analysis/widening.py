"""Values that are little more than 8-bit tensors, and so are computed wherever they are read."""

from __future__ import annotations

from mlir import ir

from rockfuse_dialects import rock
from rockfuse_dialects.attributes import element_of
from rockfuse_dialects.elements import element_bytes

_WIDENING = tuple(f"arith.{name}" for name in "extf extsi extui sitofp uitofp".split())
# A zero point and a scale. Each gives 0 where all its operands are 0, so padding may go first.
_AFFINE = (*_WIDENING, *(f"arith.{name}" for name in "truncf addi subi subf mulf".split()))
_STORED = (*rock.SOURCES, "arith.constant")


def narrower(value: ir.Value) -> ir.Value | None:
    """The operand that leads to the bytes, if `value` only widens, shifts and scales them."""
    if rock.producer(value) not in _AFFINE:
        return None
    bases = [rock.split_view(operand)[0] for operand in value.owner.operands]
    if rock.producer(value) in _WIDENING and _is_bytes(bases[0]):
        return bases[0]
    computed = [base for base in bases if rock.producer(base) not in _STORED]
    if not computed or narrower(computed[0]) is None:
        return None
    # Zero points may be bytes themselves.
    return computed[0] if all(stored_bytes(other) is not None for other in computed[1:]) else None


def stored_bytes(value: ir.Value) -> ir.Value | None:
    """The input, parameter or constant in 8 bits from which such a value comes."""
    if (below := narrower(value)) is None:
        return None
    return below if rock.producer(below) in rock.SOURCES else stored_bytes(below)


def _is_bytes(value: ir.Value) -> bool:
    return element_of(value) != "i1" and element_bytes(element_of(value)) == 1
