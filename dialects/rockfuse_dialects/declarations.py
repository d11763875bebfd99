"""Every attribute of every op: what it may hold, and what it means. No other is accepted.

IRDL says which attributes an op must have, but it has no optional ones, and cannot look inside
an array or a dictionary. The compiler declares those of kernels and modules in the same way.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, NotRequired, TypedDict

from rockfuse_dialects.attention import Attention, Direction
from rockfuse_dialects.convolution import Geometry
from rockfuse_dialects.hints import Count, Positive
from rockfuse_dialects.sizes import Condition, Shape, Size
from rockfuse_dialects.transforms import Transform


class Declared(NamedTuple):
    """`holds` is a type hint for the decoded value. `Any` leaves the check to MLIR."""

    holds: Any
    meaning: str


# By the op's name, then by the attribute's.
Declarations = Mapping[str, Mapping[str, Declared]]
Chain = tuple[Transform, ...]
Counts = tuple[Count, ...]
Pairs = tuple[tuple[Count, Count], ...]


@dataclass(frozen=True)
class _Layout:
    order: Counts
    block: Count


class _Interface(TypedDict):
    shape: Shape
    layout: _Layout
    largest: NotRequired[Size]
    unsigned: NotRequired[bool]


_PORT = {
    "name": Declared(str, "what a caller knows it by"),
    "interface": Declared(_Interface, "its logical shape and its layout, as a caller sees them"),
}
_UNSIGNED = {"unsigned": Declared(bool, "a caller's uint8, since MLIR's integers have no sign")}
_SOLVER = {"solver": Declared(str, "the solver that made it, or that tuning chose for it")}
_ALT = {"fp16_alt": Declared(bool, "takes its FP16 ALT twin, unless the user overrides that")}
_TUNABLE = _SOLVER | _ALT
_TUNABLE |= {
    "tiles": Declared(dict[str, Any], "a config from the tuning database, ignored if it is unfit")
}
_SLOTS = {
    "operandSegmentSizes": Declared(Any, "which operand slots are filled"),
    "resultSegmentSizes": Declared(Any, "which result slots are filled"),
}
_PRECISION = {"precision": Declared(str, "which of the chip's instructions multiplies")}
_PRODUCT = _TUNABLE | {"gradient": Declared(bool, "its epilogue is no reason to avoid split-K")}
_CONVOLUTION = _PRODUCT | {"geometry": Declared(Geometry, "strides, dilations, pads and groups")}
_COMBINING = {"kind": Declared(Literal["sum", "prod", "max", "min"], "how terms combine")}
_RADIX_PASS = {
    "shift": Declared(Count, "the lowest bit of the digit"),
    "tile": Declared(Size, "how many words a workgroup takes, a multiple of the radix"),
}

OPS: Declarations = {
    "rock.input": _PORT | _UNSIGNED,
    "rock.output": _PORT,
    "rock.parameter": {
        **_PORT,
        **_UNSIGNED,
        "start": Declared(str, "the name of its first value among the weights"),
        "packing": Declared(Chain, "takes that value to its order in memory"),
    },
    "rock.constant": {
        "name": Declared(str, "its name among the weights"),
        "packing": Declared(Chain, "is applied to its data at compile time"),
        "values": Declared(tuple[float, ...], "the data of a solver's table, which has no name"),
    },
    "rock.transform": {"chain": Declared(Chain, "from the source to the view")},
    "rock.concat": {"axis": Declared(Count, "along which the second follows the first")},
    "rock.size": {"size": Declared(Size, "its value in each call")},
    "rock.gather": {"fill": Declared(float, "the value of a row that is out of range")},
    "rock.scatter": _COMBINING,
    "rock.segment_reduce": _COMBINING,
    "rock.histogram": _RADIX_PASS,
    "rock.distribute": _RADIX_PASS,
    "rock.conv": _CONVOLUTION,
    "rock.conv_bwd_data": _CONVOLUTION,
    "rock.conv_bwd_weight": _CONVOLUTION,
    "rock.gemm": {
        **_PRODUCT,
        **_PRECISION,
        "k_limits": Declared(Counts, "for each g, the k at which the sum stops"),
        "partial": Declared(bool, "it gives the parts of a sum, for the next kernel to add up"),
        "has_moments": Declared(bool, "a norm's statistics will come from its epilogue"),
        "blocks": Declared(
            tuple[Positive, Positive, Positive], "the count, rows and terms of b's diagonal blocks"
        ),
    },
    "rock.reduce": {
        **_SOLVER,
        "kind": Declared(str, "how terms combine; IRDL lists the kinds"),
        "axes": Declared(Count, "how many of the last axes are combined"),
        "sparse": Declared(bool, "the source is a selection that mostly gives zero"),
        "is_split": Declared(bool, "belongs to a split that follows the call, so is not split"),
        "regroups": Declared(
            Count,
            "it sums parts of a GEMM's rows, and terms may move within each run of so many parts; "
            "within all of them if 0",
        ),
        "untiled": Declared(bool, "one thread forms each result, a term at a time"),
    },
    "rock.rnn": {
        **_TUNABLE,
        **_PRECISION,
        "reverse": Declared(tuple[bool, ...], "for each direction, whether time runs backwards"),
        "strategy": Declared(Literal["auto", "batch", "grid", "step"], "the user's choice"),
        "reuses": Declared(Pairs, "a sequence, and an output that may be written over it"),
        "config": Declared(dict[str, Any], "the planned strategy, and its tiles"),
        "input_added_to": Declared(Count, "the sequence that gets the last times the last weights"),
        "may_step": Declared(bool, "gets a `step` kernel, for devices that lack room for its grid"),
        **_SLOTS,
    },
    "rock.attention": {
        **_ALT,
        **_PRECISION,
        **_SLOTS,
        "direction": Declared(Direction, "the output, or which gradients"),
        "attention": Declared(Attention, "the scale, the causal mask and dropout"),
        "parts": Declared(Size, "how many workgroups share each sum"),
    },
    "rock.product": {"weights": Declared(Count, "the number of the rnn's weights")},
    "rock.alloc": {
        "offset": Declared(Count, "its first byte in the arena, or among the signals"),
        "block": Declared(Count, "the number of its block, in an arena that follows the call"),
        "only_if": Declared(Condition, "it takes no memory in the calls that fail this"),
        "signals": Declared(bool, "counters that start at zero, which nothing else overwrites"),
    },
    "rock.alternative": {"when": Declared(tuple[dict[str, Any], ...], "conditions, all to hold")},
    "rock.store": {
        "space": Declared(Chain, "views the value as the kernel iterates over it"),
        "terms": Declared(bool, "its space is that of the reductions' terms, not of their results"),
    },
}
