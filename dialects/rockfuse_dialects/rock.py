"""Registration of the `rock` dialect, and typed builders and readers for its ops."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib import resources
from typing import Any

from mlir import ir
from mlir.dialects import arith, irdl
from mlir.dialects._ods_common import _cext
from numpy.typing import NDArray

from rockfuse_dialects import attributes
from rockfuse_dialects.attention import Attention, Operands, in_slots
from rockfuse_dialects.attributes import element_of, shape_of, tensor_type
from rockfuse_dialects.convolution import Geometry
from rockfuse_dialects.elements import is_float
from rockfuse_dialects.sizes import Shape
from rockfuse_dialects.transforms import Transform, View

# Where x, w and y are among each direction's two operands and its result.
CONVOLUTIONS = {
    "rock.conv": (0, 1, 2),
    "rock.conv_bwd_data": (2, 1, 0),
    "rock.conv_bwd_weight": (1, 2, 0),
}
# The ops whose results lie in memory from the start, and those that need their operand there.
SOURCES = ("rock.input", "rock.parameter", "rock.constant", "rock.alloc")
SINKS = ("rock.output", "rock.update")
# The ops that read rows which other tensors pick, and those that write where their data says.
LOOKUPS = ("rock.gather", "rock.segment_reduce", "rock.search")
SCATTERS = ("rock.scatter", "rock.histogram", "rock.distribute", "rock.suppress")
# Their kernels store the result as it is, with no epilogue.
SELF_STORING = (*SCATTERS, "rock.trellis")
# A digit of the radix sort.
DIGIT_BITS = 8
RADIX = 1 << DIGIT_BITS
# The kinds of `rock.reduce` that one pass gives together. The mean is pivot + offset.
MOMENTS = ("count", "pivot", "offset", "squared_distance")


@contextmanager
def context() -> Iterator[None]:
    """Enters a new MLIR context that knows the dialect."""
    # Until MLIR has found a Python module for a dialect, it searches again for each op it wraps.
    _cext.globals.append_dialect_search_prefix(__package__)
    with ir.Context() as current, ir.Location.unknown():
        current.enable_multithreading(False)  # Python passes hold the GIL
        definition = resources.files(__package__).joinpath("rock.irdl.mlir").read_text("utf-8")
        irdl.load_dialects(ir.Module.parse(definition))
        yield


def create(
    name: str, operands: Sequence[ir.Value], shape: Shape, element: str, /, **settings: Any
) -> ir.Value:
    """An op with one tensor result. Settings that are None are left out."""
    encoded = {key: attributes.encode(item) for key, item in settings.items() if item is not None}
    return ir.Operation.create(name, [tensor_type(shape, element)], operands, encoded).result


def output(value: ir.Value, name: str, interface: dict[str, Any]) -> None:
    encoded = {"name": attributes.encode(name), "interface": attributes.encode(interface)}
    ir.Operation.create("rock.output", [], [value], encoded)


def update(value: ir.Value, parameter: ir.Value) -> None:
    ir.Operation.create("rock.update", [], [value, parameter])


def splat(number: float, shape: Shape, element: str) -> ir.Value:
    """One number everywhere."""
    tensor = tensor_type(shape, element)
    if is_float(element):
        scalar: ir.Attribute = ir.FloatAttr.get(tensor.element_type, float(number))
    else:
        scalar = ir.IntegerAttr.get(tensor.element_type, int(number))
    result: ir.Value = arith.ConstantOp(
        tensor, ir.DenseElementsAttr.get_splat(tensor, scalar)
    ).result
    return result


def table(values: NDArray[Any]) -> ir.Value:
    """An f32 constant that is small enough to lie in the IR."""
    numbers = [float(it) for it in values.flat]
    return create("rock.constant", [], values.shape, "f32", name="", packing=(), values=numbers)


def transform(value: ir.Value, *chain: Transform) -> ir.Value:
    """A view of `value`. A view of a view becomes one view of what lies under both."""
    base, view = split_view(value)
    view = view.then(*chain)
    if not view.chain:
        return base
    return create("rock.transform", [base], view.shape, element_of(base), chain=view.chain)


def copy(value: ir.Value) -> ir.Value:
    return create("rock.copy", [value], shape_of(value), element_of(value))


def concat(first: ir.Value, second: ir.Value, axis: int) -> ir.Value:
    shape = list(shape_of(first))
    shape[axis] += shape_of(second)[axis]
    return create("rock.concat", [first, second], tuple(shape), element_of(first), axis=axis)


def gemm(a: ir.Value, b: ir.Value, element: str, **settings: Any) -> ir.Value:
    return create("rock.gemm", [a, b], (*shape_of(a)[:2], shape_of(b)[1]), element, **settings)


def attention(
    operands: Operands[ir.Value], results: Sequence[ir.Type], **settings: Any
) -> list[ir.Value]:
    encoded = {key: attributes.encode(item) for key, item in settings.items() if item is not None}
    encoded["operandSegmentSizes"] = ir.DenseI32ArrayAttr.get(list(map(int, operands.slots)))
    encoded["resultSegmentSizes"] = ir.DenseI32ArrayAttr.get(
        [1] * len(results) + [0] * (3 - len(results))
    )
    return list(ir.Operation.create("rock.attention", results, operands.given, encoded).results)


def reduce(source: ir.Value, kind: str, axes: int, element: str, **settings: Any) -> ir.Value:
    kept = shape_of(source)[: len(shape_of(source)) - axes]
    return create("rock.reduce", [source], kept, element, kind=kind, axes=axes, **settings)


def moment(operands: Sequence[ir.Value], kind: str, axes: int) -> ir.Value:
    """One of MOMENTS. The operands are terms, and may go on with the rest of partial moments."""
    shape = shape_of(operands[0])
    return create("rock.reduce", operands, shape[: len(shape) - axes], "f32", kind=kind, axes=axes)


def is_moment(op: ir.OpView) -> bool:
    return name_of(op) == "rock.reduce" and attributes.get(op, "kind") in MOMENTS


def store(value: ir.Value, destination: ir.Value, space: Sequence[Transform]) -> None:
    ir.Operation.create("rock.store", [], [value, destination], {"space": attributes.encode(space)})


def like(op: ir.OpView, operands: Sequence[ir.Value], result: ir.Type) -> ir.Value:
    """The same operation on other operands."""
    settings = {name: op.attributes[name] for name in op.attributes}
    return ir.Operation.create(name_of(op), [result], operands, settings, loc=op.location).result


def clone(op: ir.OpView, operands: Sequence[ir.Value]) -> ir.OpView:
    """The same operation, with its regions, on other operands of the same types."""
    twin = op.operation.clone(ir.InsertionPoint.current)
    for number, operand in enumerate(operands):
        twin.operands[number] = operand
    return twin


def name_of(op: ir.OpView) -> str:
    return op.operation.name


def producer(value: ir.Value) -> str:
    """The name of the op that defines `value`, or "" for a block argument."""
    return "" if isinstance(value.owner, ir.Block) else name_of(value.owner)


def is_elementwise(op: ir.OpView) -> bool:
    name = name_of(op)
    upstream = name.startswith(("arith.", "math.")) and name != "arith.constant"
    return upstream or name in ("rock.copy", "rock.erfinv")


def is_output(value: ir.Value) -> bool:
    return any(name_of(use.owner) in SINKS and not use.operand_number for use in value.uses)


def split_view(value: ir.Value) -> tuple[ir.Value, View]:
    """The tensor under `value`, and `value` as a view of it."""
    chain: tuple[Transform, ...] = ()
    while producer(value) == "rock.transform":
        chain = attributes.get(value.owner, "chain") + chain
        value = value.owner.operands[0]
    return value, View(shape_of(value), chain)


def geometry_of(op: ir.OpView) -> Geometry:
    return Geometry(**attributes.get(op, "geometry"))


def attention_of(op: ir.OpView) -> tuple[Attention, Operands[ir.Value]]:
    operands = in_slots(op.operands, op.attributes["operandSegmentSizes"])
    return Attention(**attributes.get(op, "attention")), operands


def space_of(store: ir.OpView) -> View:
    return View(shape_of(store.operands[0]), attributes.get(store, "space"))
