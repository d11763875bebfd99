"""Turns a call that does not fit a public function into an Error that names the argument."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from numbers import Integral, Real
from typing import Any

from rockfuse.graph.tensor import Tensor
from rockfuse_dialects.sizes import ShapeError
from rockfuse_runtime import Error
from rockfuse_runtime.errors import unknown

# Other names that PyTorch takes for a parameter.
_ALIASES = {
    "axis": "dim",
    "keepdims": "keepdim",
    "size": "shape",
    "train": "training",
    "input": "tensor",
}
# What the first type in an annotation asks for.
_KINDS: dict[str, tuple[str, Any]] = {
    "Tensor": ("a tensor", Tensor),
    "Bias": ("a tensor", Tensor | None),
    "Operand": ("a tensor or a number", Tensor | Real),
    "int": ("an integer", Integral),
    "Ints": ("an integer, or a list of them", Integral | tuple | list),
    "float": ("a number", Real),
    "bool": ("True or False", Integral),
    "str": ("a string", str),
    "Sequence": ("a list", tuple | list),
}

_signature = functools.cache(inspect.signature)


def own_keywords(function: Callable[..., Any], keywords: Mapping[str, Any]) -> dict[str, Any]:
    """`keywords` under the names that `function` has for them."""
    parameters, renamed = _signature(function).parameters, {}
    for name, value in keywords.items():
        if name == "out":
            if value is not None:
                raise Error("out is not offered, as a tensor never changes: use the result")
            continue
        own = _ALIASES.get(name, name)
        aliased = name not in parameters and own in parameters and own not in keywords
        renamed[own if aliased else name] = value
    return renamed


@contextmanager
def blamed(
    function: Callable[..., Any], arguments: Sequence[Any], keywords: Mapping[str, Any]
) -> Iterator[None]:
    """Looks for the argument at fault only once the call has failed.

    Many ops take more than their annotations say, such as a number for a tensor.
    """
    try:
        yield
    except ShapeError as error:
        raise Error(str(error)) from None
    except MemoryError:
        raise Error("its sizes need more memory than the host has") from None
    except (TypeError, ValueError, AttributeError, LookupError, ArithmeticError) as error:
        if misfit := _misfit(_signature(function), arguments, keywords):
            raise misfit from None
        given = [*map(repr, arguments), *(f"{name}={value!r}" for name, value in keywords.items())]
        raise Error(f"cannot take the arguments ({', '.join(given):.300}): {error}") from error


def _misfit(
    signature: inspect.Signature, arguments: Sequence[Any], keywords: Mapping[str, Any]
) -> Error | None:
    parameters = signature.parameters
    try:
        given = signature.bind(*arguments, **keywords).arguments
    except TypeError as error:
        if "unexpected keyword" in str(error):
            stray = next(name for name in keywords if name not in parameters)
            return unknown("argument", stray, parameters)
        return Error(f"{error}; it takes ({', '.join(parameters)})")
    for name, value in given.items():
        parameter = parameters[name]
        types = [text.partition("[")[0] for text in str(parameter.annotation).split(" | ")]
        kinds = [_KINDS.get(text, ("", type(None) if text == "None" else object)) for text in types]
        items = value if parameter.kind is parameter.VAR_POSITIONAL else [value]
        if (
            types == ["Sequence"]
            and "Tensor" in parameter.annotation
            and type(value) in (tuple, list)
        ):
            name, items, kinds = f"each of {name}", value, [_KINDS["Tensor"]]
        for item in items:
            if not isinstance(item, tuple(kind for _, kind in kinds)):
                return Error(f"{name} must be {kinds[0][0]}, not {item!r:.60}")
    return None
