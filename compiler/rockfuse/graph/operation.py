"""What makes a function a user's op, and the checks that ops share."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from numbers import Integral
from typing import Any, TypeVar, cast

import numpy as np

from rockfuse.graph.arguments import blamed, own_keywords
from rockfuse.graph.tensor import Tensor
from rockfuse_dialects.sizes import Condition, Expression, ShapeError, Size
from rockfuse_runtime import Error

F = TypeVar("F", bound=Callable[..., Any])
Ints = int | Sequence[int]
Sizes = Size | Sequence[Size]

# The op that the user called. Nodes carry it, so that a kernel can say what it fused.
current_label: ContextVar[str] = ContextVar("current_label", default="")


# What autocast does to the arguments of the op that the user called, given its name.
adapter: ContextVar[Callable[[str, Any], Any] | None] = ContextVar("adapter", default=None)


@contextmanager
def labelled(name: str) -> Iterator[None]:
    """The nodes built in the block, and its errors, belong to the op `name`."""
    token = current_label.set(name)
    try:
        yield
    except (Error, ShapeError) as error:
        raise Error(f"{name}: {error}") from None
    finally:
        current_label.reset(token)


def guarded(function: F) -> F:
    """The function's nodes and errors carry its name, and a bad argument gives an Error."""

    @functools.wraps(function)
    def called(*arguments: Any, **keywords: Any) -> Any:
        with labelled(function.__name__), blamed(function, arguments, keywords):
            return function(*arguments, **keywords)

    return cast(F, called)


def operation(function: F) -> F:
    """A `guarded` function of tensors, which is also their method and takes arrays as constants."""
    name, guarded_function = function.__name__, guarded(function)

    @functools.wraps(function)
    def called(*arguments: Any, **keywords: Any) -> Any:
        if current_label.get():
            return function(*arguments, **keywords)
        with labelled(name):
            given = [arguments, own_keywords(function, keywords)]
            positional, named = adapted(name, _lifter(given)(given))
        return guarded_function(*positional, **named)

    Tensor.ops[name] = called
    return cast(F, called)


def adapted(name: str, arguments: Any) -> Any:
    adapt = adapter.get()
    return arguments if adapt is None else adapt(name, arguments)


def _lifter(arguments: Any) -> Callable[[Any], Any]:
    """What turns the arrays among `arguments` into constants of the one graph that they name."""
    graphs = {id(tensor.graph): tensor.graph for tensor in tensors_in(arguments)}
    if not graphs:
        raise Error("needs a tensor; make one with graph.input or graph.constant")
    if len(graphs) > 1:
        raise Error("its tensors belong to different graphs")
    (graph,) = graphs.values()

    def lift(value: Any) -> Any:
        if isinstance(value, np.generic):
            return value.item()
        is_array = hasattr(value, "__array__") and not isinstance(value, type)
        return graph.constant(value) if is_array else value

    return functools.partial(map_tensors, lift)


def map_tensors(function: Callable[[Any], Any], value: Any) -> Any:
    """Applies `function` to all that `value` holds, in lists, tuples and dictionaries."""
    if type(value) in (tuple, list):
        return type(value)(map_tensors(function, item) for item in value)
    if isinstance(value, Mapping):
        return {key: map_tensors(function, item) for key, item in value.items()}
    return function(value)


def tensors_in(value: Any) -> list[Tensor]:
    found: list[Any] = []
    map_tensors(found.append, value)
    return [item for item in found if isinstance(item, Tensor)]


def tensor(name: str, value: Any) -> Tensor:
    if not isinstance(value, Tensor):
        raise Error(f"{name} must be a tensor, not {value!r:.60}")
    return value


def is_integer(value: object) -> bool:
    return isinstance(value, Integral)


def is_size(value: object) -> bool:
    return isinstance(value, Integral | Expression)


def as_size(name: str, value: Any) -> Size:
    if not is_size(value):
        raise Error(f"{name} must be an integer, not {value!r:.60}")
    return value if isinstance(value, Expression) else int(value)


def require_at_most(beside: Tensor, lesser: Size, greater: Size, complaint: str) -> None:
    """Complains now if no call could meet that, and else at each call that does not."""
    _require(beside, Condition(lesser, "<=", greater, complaint))


def require_equal(beside: Tensor, first: Size, second: Size, complaint: str) -> None:
    if first != second:
        _require(beside, Condition(first, "==", second, complaint))


def _require(beside: Tensor, condition: Condition) -> None:
    if condition.never_holds:
        raise Error(condition.reason)
    beside.graph.require(condition)


def fixed(size: Size, what: str) -> int:
    """`size` as a number, for an op whose values or shape depend on it. A bound would not do."""
    if isinstance(size, Expression):
        raise Error(f"{what} must have a fixed size, but {size} is open: give it a number")
    return size


def axis_of(dim: Any, rank: int) -> int:
    """A possibly negative `dim`, counted from the front."""
    if not isinstance(dim, Integral) or not -max(rank, 1) <= int(dim) < max(rank, 1):
        raise Error(f"dim {dim!r} is out of range for a tensor with {rank} axes")
    return int(dim) % max(rank, 1)


def axes_of(dim: Ints | None, rank: int) -> tuple[int, ...]:
    """Sorted axes. None, or an empty list, means all."""
    dims = list(dim) if isinstance(dim, tuple | list) else [] if dim is None else [dim]
    axes = sorted(axis_of(item, rank) for item in dims)
    if len(set(axes)) < len(axes):
        raise Error(f"dim {dim} names an axis twice")
    return tuple(axes) if axes and rank else tuple(range(rank))


def listed_axes(dim: Ints | None, rank: int) -> tuple[int, ...]:
    """As `axes_of`, for the ops to which an empty list means no axis."""
    return () if isinstance(dim, tuple | list) and not dim else axes_of(dim, rank)


def per_axis(name: str, value: Any, count: int, minimum: int) -> tuple[int, ...]:
    """One integer for each of `count` axes, from one for all or one for each."""
    return tuple(fixed(size, name) for size in listed_sizes(name, value, count, minimum))


def sizes_per_axis(
    beside: Tensor, name: str, value: Any, count: int, minimum: int
) -> tuple[Size, ...]:
    """As `per_axis`, for what may be open."""
    sizes = listed_sizes(name, value, count, minimum)
    for size in sizes:
        require_at_most(beside, minimum, size, f"{name} must be at least {minimum}, not {size}")
    return sizes


def listed_sizes(name: str, value: Any, count: int, minimum: int) -> tuple[Size, ...]:
    items = list(value) if isinstance(value, tuple | list) else [value]
    items *= count if len(items) == 1 else 1
    valid = (isinstance(n, Expression) or (is_integer(n) and n >= minimum) for n in items)
    if len(items) != count or not all(valid):
        several = f", or {count} of them" if count > 1 else ""
        raise Error(f"{name} must be an integer of at least {minimum}{several}, not {value!r}")
    return tuple(as_size(name, item) for item in items)
