"""A value in a graph. Its operators and methods are short for the ops of the same names."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar

from rockfuse.graph.nodes import Node
from rockfuse_dialects.sizes import Shape, Size
from rockfuse_runtime import Error, dtypes
from rockfuse_runtime.dtypes import DType

if TYPE_CHECKING:
    from rockfuse.graph.graph import Graph

Method = Callable[..., "Tensor"]


def _operator(name: str, *, reflected: bool = False, **keywords: Any) -> Method:
    def apply(self: Tensor, *others: Any) -> Tensor:
        return Tensor.ops[name](*((*others, self) if reflected else (self, *others)), **keywords)

    return apply


@dataclass(frozen=True, eq=False)
class Tensor:
    graph: Graph
    position: int

    # Every op by name. `operation` enters them, since ops are built on this class.
    ops: ClassVar[dict[str, Method]] = {}

    # Makes NumPy leave `array + tensor` to the reflected operator.
    __array_ufunc__ = None

    @property
    def node(self) -> Node:
        return self.graph.nodes[self.position]

    @property
    def shape(self) -> Shape:
        return self.node.shape

    @property
    def dtype(self) -> DType:
        return self.node.dtype

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def type(self) -> str:
        return f"{self.dtype}{list(self.shape)}"

    @property
    def fp16_alt(self) -> int:
        """The FP16 ALT attribute of the convolution or matrix product that gave this tensor."""
        nodes, own = self.graph.nodes, {self.position}
        while own:
            own.remove(latest := max(own))
            if "fp16_alt" in nodes[latest].settings:
                return nodes[latest].settings["fp16_alt"]
            own.update(it for it in nodes[latest].operands if nodes[it].label == self.node.label)
        raise Error(f"only a convolution or a matrix product has fp16_alt, and this is {self}")

    @property
    def T(self) -> Tensor:
        return self.permute(*reversed(range(self.ndim)))

    def size(self, dim: int | None = None) -> Shape | Size:
        if dim is not None and dim not in range(-self.ndim, self.ndim):
            raise Error(f"size: dim {dim!r} is out of range for a tensor with {self.ndim} axes")
        return self.shape if dim is None else self.shape[int(dim)]

    def reshape(self, *shape: Any, **keywords: Any) -> Tensor:
        return self._listing("reshape", shape, keywords)

    view = reshape

    def permute(self, *dims: Any, **keywords: Any) -> Tensor:
        return self._listing("permute", dims, keywords)

    def expand(self, *sizes: Any, **keywords: Any) -> Tensor:
        return self._listing("broadcast_to", sizes, keywords)

    def flip(self, *dims: Any, **keywords: Any) -> Tensor:
        return self._listing("flip", dims, keywords)

    def tile(self, *dims: Any, **keywords: Any) -> Tensor:
        return self._listing("tile", dims, keywords)

    def _listing(self, op: str, items: tuple[Any, ...], keywords: dict[str, Any]) -> Tensor:
        """Lets `f(1, 2)`, `f((1, 2))` and `f(shape=(1, 2))` mean the same."""
        nested = len(items) == 1 and isinstance(items[0], tuple | list)
        listed = items if nested or (keywords and not items) else (items,)
        return self.ops[op](self, *listed, **keywords)

    def to(self, *arguments: Any, **keywords: Any) -> Tensor:
        return self.ops["cast"](self, *arguments, **keywords)

    def half(self) -> Tensor:
        return self.to(dtypes.FLOAT16)

    def bfloat16(self) -> Tensor:
        return self.to(dtypes.BFLOAT16)

    def float(self) -> Tensor:
        return self.to(dtypes.FLOAT32)

    def __getattr__(self, name: str) -> Method:
        """`x.relu()` is `rf.relu(x)`."""
        if name not in self.ops:
            raise AttributeError(f"a rockfuse tensor has no attribute {name!r}")
        return lambda *arguments, **keywords: self.ops[name](self, *arguments, **keywords)

    __add__, __radd__ = _operator("add"), _operator("add", reflected=True)
    __sub__, __rsub__ = _operator("sub"), _operator("sub", reflected=True)
    __mul__, __rmul__ = _operator("mul"), _operator("mul", reflected=True)
    __truediv__, __rtruediv__ = _operator("div"), _operator("div", reflected=True)
    __floordiv__ = _operator("div", rounding_mode="floor")
    __rfloordiv__ = _operator("div", reflected=True, rounding_mode="floor")
    __pow__, __rpow__ = _operator("pow"), _operator("pow", reflected=True)
    __matmul__, __rmatmul__ = _operator("matmul"), _operator("matmul", reflected=True)
    __and__ = __rand__ = _operator("bitwise_and")
    __or__ = __ror__ = _operator("bitwise_or")
    __xor__ = __rxor__ = _operator("bitwise_xor")
    __neg__, __abs__, __invert__ = _operator("neg"), _operator("abs"), _operator("bitwise_not")
    __lt__, __le__ = _operator("lt"), _operator("le")
    __gt__, __ge__ = _operator("gt"), _operator("ge")
    __eq__, __ne__ = _operator("eq"), _operator("ne")  # type: ignore[assignment]
    __getitem__ = _operator("index")

    def __hash__(self) -> int:
        return id(self)

    def __iter__(self) -> Any:
        return iter(self.unbind())

    def __bool__(self) -> bool:
        raise Error("a tensor has no value until the program runs; choose with rf.where")

    def __repr__(self) -> str:
        return f"<Tensor {self.type} from {self.node.label or self.node.kind}>"
