"""Holds a compiled function against eager PyTorch: values, gradients, strides and aliasing."""

import warnings
from contextlib import contextmanager
from unittest import mock

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from rockfuse import api

# Relative to a tensor's largest finite value.
TOLERANCES = {torch.float16: 4e-3, torch.bfloat16: 3e-2}
FLOAT32_TOLERANCE = 1e-4


def tensors_in(value):
    return [leaf for leaf in tree_leaves(value) if isinstance(leaf, torch.Tensor)]


def copied(value):
    """Its tensors keep their strides and offsets, and share storage as they did."""
    storages = {}

    def copy(tensor):
        if tensor.layout != torch.strided or tensor.is_conj() or tensor.is_neg():
            return tensor.detach().clone().requires_grad_(tensor.requires_grad)
        old = tensor.untyped_storage()
        storage = storages.setdefault(old._cdata, old.clone())
        new = tensor.new_empty(0).set_(
            storage, tensor.storage_offset(), tensor.shape, tensor.stride()
        )
        return new.requires_grad_(tensor.requires_grad)

    return tree_map_only(torch.Tensor, copy, value)


def observe(function, arguments, keywords=None):
    """The results, the inputs afterwards, and the inputs' gradients. It works on copies."""
    arguments, keywords = copied((arguments, keywords or {}))
    inputs = tensors_in((arguments, keywords))
    results = tree_leaves(function(*arguments, **keywords))
    ends = [y for y in tensors_in(results) if y.requires_grad and y.layout == torch.strided]
    starts = [x for x in inputs if x.requires_grad]
    gradients = []
    if ends and starts:
        generator = torch.Generator().manual_seed(0)
        seeds = [torch.randint(-8, 9, y.shape, generator=generator).to(y) / 8 for y in ends]
        gradients = torch.autograd.grad(ends, starts, seeds, materialize_grads=True)
    return {"result": results, "input": inputs, "gradient": list(gradients)}


def storage_of(observed):
    """For each input and result: the first one that shares its storage, its offset and strides."""
    firsts, found = {}, []
    for number, tensor in enumerate(tensors_in((observed["input"], observed["result"]))):
        if tensor.layout == torch.strided and tensor.numel():
            first = firsts.setdefault(tensor.untyped_storage()._cdata, number)
            axes = zip(tensor.shape, tensor.stride(), strict=True)
            strides = [stride for size, stride in axes if size > 1]
            found.append((first, tensor.storage_offset(), strides))
    return found


def assert_same_values(actual, expected, tolerance=None, exact=None):
    """An element may instead agree with `exact`, the result of working in a wider type."""
    if not isinstance(expected, torch.Tensor) or not expected.is_floating_point():
        close = isinstance(expected, float | complex) or torch.is_tensor(expected)
        if close:
            return torch.testing.assert_close(actual, expected, equal_nan=True)
        assert actual == expected
        return None
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    tolerance = tolerance or TOLERANCES.get(expected.dtype, FLOAT32_TOLERANCE)
    actual, right = actual.detach().to_dense().double(), False
    for reference in [expected] if exact is None else [expected, exact.to(expected.dtype)]:
        reference = reference.detach().to_dense().double()
        scale = max(
            [0.1, *reference[reference.isfinite()].abs().topk(1).values.tolist()]
            if reference.isfinite().any()
            else [0.1]
        )
        right |= torch.isclose(actual, reference, 0, tolerance * scale, equal_nan=True)
    if exact is not None:  # where eager has overflowed, its order of rounding picks NaN or infinity
        overflowed = expected.to_dense().isnan() & exact.to_dense().isfinite()
        right |= overflowed & actual.isinf()
    assert right.all(), f"{actual[~right][:4]} should be {expected.to_dense()[~right][:4]}"
    return None


def assert_same(actual, expected, tolerance=None, exact=None, values=True):
    for kind, wanted in expected.items():
        assert len(actual[kind]) == len(wanted), f"the number of {kind}s"
        for number, (ours, theirs) in enumerate(zip(actual[kind], wanted, strict=True)):
            try:
                if values:
                    assert_same_values(ours, theirs, tolerance, exact and exact[kind][number])
                elif isinstance(theirs, torch.Tensor):
                    assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
            except AssertionError as error:
                raise AssertionError(f"{kind} {number}: {error}") from None
    ours, theirs = storage_of(actual), storage_of(expected)
    assert ours == theirs, f"storage, offset and strides are {ours}, not {theirs}"


def compiled(function, backend="rockfuse", **keywords):
    torch.compiler.reset()
    return torch.compile(function, backend=backend, **keywords)


def check(function, *arguments, **keywords):
    """Returns the warnings about ops that were left to PyTorch."""
    with warnings.catch_warnings(record=True, action="always") as caught:
        actual = observe(compiled(function, fullgraph=True, **keywords), arguments)
    assert_same(actual, observe(function, arguments))
    return [str(each.message) for each in caught if "rockfuse leaves" in str(each.message)]


@contextmanager
def builds():
    """Lists the programs that are built in the block."""
    programs, build = [], api.build

    def listed(*arguments):
        programs.append(build(*arguments))
        return programs[-1]

    with mock.patch.object(api, "build", listed):
        yield programs
