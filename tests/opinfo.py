"""The samples of PyTorch's own operator tests (OpInfo), as calls of rockfuse's ops."""

import warnings
from dataclasses import dataclass, field, replace

import numpy as np
import torch
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils import _pytree as pytree

import rockfuse as rf
from rockfuse_dialects.sizes import resolve, symbols_in
from support import TORCH

TYPES = [torch.float32, torch.int64, torch.int32, torch.bool]
# Relative to an element and to the tensor's root mean square, since sums cancel.
TOLERANCE = 3e-5
# Each op's entries. Variants with a name of their own stand for PyTorch's back ends.
OPS = [
    op
    for op in op_db
    if op.name.removeprefix("nn.functional.") in rf.__all__
    and op.variant_test_name not in ("complex", "triton_optimized", "without_cudnn", "decomposed")
]
# The samples of these list their first two arguments in the other order.
_SWAPPED = ("where", "embedding")


def _stable_sort(x, dim=-1, descending=False, stable=True):
    return torch.sort(x, dim=dim, descending=descending, stable=True)


def _stable_topk(x, k, dim=-1, largest=True, sorted=True):
    return [part.narrow(dim, 0, k) if x.ndim else part for part in _stable_sort(x, dim, largest)]


# PyTorch leaves the order of equal elements open, where ours is the stable one.
_STABLE = {"sort": _stable_sort, "topk": _stable_topk}


@dataclass
class Sample:
    op: object
    arguments: tuple
    keywords: dict
    # Axes of this size share an `rf.Dim`. With "all", each axis has one of its own, except those
    # of size 1, which may broadcast, and a filter's taps.
    open_size: int | str | None = None
    leaves: list = field(init=False, repr=False)

    def __post_init__(self):
        self.leaves, self._structure = pytree.tree_flatten((self.arguments, self.keywords))

    @property
    def name(self):
        return self.op.name.removeprefix("nn.functional.")

    @property
    def tensors(self):
        return [leaf for leaf in self.leaves if isinstance(leaf, torch.Tensor)]

    def __str__(self):
        def brief(tensor):
            return f"{tensor.dtype}{list(tensor.shape)}".removeprefix("torch.")

        shown = pytree.tree_map_only(torch.Tensor, brief, (self.arguments, self.keywords))
        return f"{self.name}{shown}" + (f", {self.open_size} open" if self.open_size else "")

    def with_open_sizes(self):
        sizes = sorted({size for tensor in self.tensors for size in tensor.shape if size > 1})
        return [replace(self, open_size=size) for size in (*sizes, "all")]

    def call(self, function, tensors):
        supply = iter(tensors)
        leaves = [next(supply) if isinstance(leaf, torch.Tensor) else leaf for leaf in self.leaves]
        arguments, keywords = pytree.tree_unflatten(leaves, self._structure)
        return pytree.tree_leaves(function(*arguments, **keywords))

    def expected(self, real=torch.float32):
        """PyTorch's results, and then the gradients of a seeded weighting of them."""
        tensors = [
            tensor.detach()
            .to(real if tensor.dtype == torch.float32 else tensor.dtype, copy=True)
            .requires_grad_(tensor.requires_grad)
            for tensor in self.tensors
        ]
        function = getattr(TORCH, self.name) if self.name in _SWAPPED else self.op.op
        function = _STABLE.get(self.name, function)
        with warnings.catch_warnings(action="ignore"):
            results = [torch.as_tensor(result) for result in self.call(function, tensors)]
            sources = [tensor for tensor in tensors if tensor.requires_grad]
            total = sum(
                (result * torch.tensor(_weighting(result.shape, number))).sum()
                for number, result in enumerate(results)
                if result.requires_grad
            )
            if sources and torch.is_tensor(total):
                results += torch.autograd.grad(total, sources, materialize_grads=True)
        return [result.detach().numpy() for result in results]

    def build(self, graph, inputs, prefix=""):
        """Adds the call to `graph`, and its arrays to `inputs`. Gives the outputs' names."""
        self._point = {}
        tensors = [
            self._declare(graph, inputs, prefix, number) for number in range(len(self.tensors))
        ]
        results = self.call(getattr(rf, self.name), tensors)
        sources = [
            own for own, given in zip(tensors, self.tensors, strict=True) if given.requires_grad
        ]
        real = {n: result for n, result in enumerate(results) if result.dtype.kind == "f"}
        if sources and real:
            seeds = [self._seed(graph, inputs, f"{prefix}dy{n}", y, n) for n, y in real.items()]
            results += rf.grad(list(real.values()), sources, seeds)
        names = [f"{prefix}y{number}" for number in range(len(results))]
        for name, result in zip(names, results, strict=True):
            graph.output(name, result)
        return names

    def _declare(self, graph, inputs, prefix, number):
        name, given = f"{prefix}x{number}", self.tensors[number]
        array = given.detach().numpy()
        if self.name == "batch_norm" and any(given is running for running in self.arguments[1:3]):
            return graph.parameter(name, array)
        shape = list(array.shape)
        is_filter = self.name.startswith("conv") and number == 1
        for axis, size in enumerate(array.shape):
            if size == 1 or (is_filter and (axis > 1 if self.name != "conv_tbc" else axis == 0)):
                continue
            if self.open_size == "all":
                shape[axis] = rf.Dim(f"{name}_{axis}", 2**20, min=0, typical=64)
            elif self.open_size == size:
                shape[axis] = rf.Dim(f"{prefix}n", 2 * size)
            if isinstance(shape[axis], rf.Dim):
                self._point[shape[axis].name] = size
        inputs[name] = array
        return graph.input(name, shape, array.dtype)

    def _seed(self, graph, inputs, name, result, number):
        if any(symbol.name not in self._point for symbol in symbols_in(result.shape)):
            # The data decides its length. A longer draw starts with the same numbers.
            return graph.constant(_weighting([1 << 16], number))[: result.shape[0]]
        inputs[name] = _weighting([resolve(size, self._point) for size in result.shape], number)
        return graph.input(name, result.shape, "float32")

    def fault(self, actual):
        """Why `actual` is not PyTorch's answer, or None.

        Where terms cancel, PyTorch's float32 is itself off from its float64. Then ours may be
        off from the float64 by a few times as much.
        """
        expected = self.expected()
        if len(actual) < len(expected):
            return f"{len(actual)} results for {len(expected)}"
        for number, (ours, theirs) in enumerate(zip(actual, expected, strict=False)):
            if ours.shape != theirs.shape or theirs.dtype not in (
                ours.dtype,
                _narrowed(ours.dtype),
            ):
                return (
                    f"result {number} is {ours.dtype}{ours.shape}, not {theirs.dtype}{theirs.shape}"
                )
            wrong = ~_close(ours, theirs)
            if wrong.any() and theirs.dtype.kind == "f":
                precise = self.expected(torch.float64)[number]
                wrong &= ~_close(ours, precise, 4 * _largest_difference(theirs, precise))
            if wrong.any():
                return f"result {number} has {ours[wrong][:4]} for {theirs[wrong][:4]}"
        return None


def _weighting(shape, seed):
    return np.random.default_rng(seed).uniform(0.5, 1.5, tuple(shape)).astype(np.float32)


def _narrowed(dtype):
    """The reference gives float64."""
    return np.dtype(np.float32) if dtype == np.float64 else dtype


def _largest_difference(first, second):
    finite = np.isfinite(first) & np.isfinite(second)
    return np.abs(first[finite] - second[finite]).max(initial=0)


def _close(actual, expected, slack=0):
    if expected.dtype.kind != "f":
        return np.asarray(actual == expected)
    with np.errstate(all="ignore"):
        actual, expected = (
            array.astype(np.float32).astype(np.float64) for array in (actual, expected)
        )
        finite = expected[np.isfinite(expected)]
        typical = max(np.sqrt(np.mean(finite**2)) if finite.size else 0, 0.1)
        return np.asarray(
            np.isclose(actual, expected, TOLERANCE, TOLERANCE * typical + slack, equal_nan=True)
        )


def sample_of(op, given):
    arguments = (given.input, *given.args)
    if op.name.removeprefix("nn.functional.") in _SWAPPED:
        arguments = (*arguments[1::-1], *arguments[2:])
    return Sample(op, arguments, given.kwargs)


def samples(op, dtype):
    if dtype not in op.supported_dtypes("cpu"):
        return []
    differentiable = dtype.is_floating_point and op.supports_autograd
    torch.manual_seed(0)
    found = op.sample_inputs_func(op, "cpu", dtype, differentiable)
    found = [sample_of(op, sample) for sample in found]
    return [sample for sample in found if _is_deterministic(sample)]


def _is_deterministic(sample):
    drops = sample.keywords.get("training", True) and 0 < sample.keywords.get("p", 0.5) < 1
    drops = (sample.name.startswith("dropout") and drops) or sample.keywords.get("dropout_p")
    return not drops


def mistakes(op):
    """Calls that PyTorch refuses."""
    found = (
        [error.sample_input for error in op.error_inputs_func(op, "cpu")]
        if op.error_inputs_func
        else []
    )
    found = [sample_of(op, sample) for sample in found]
    return [
        sample for sample in found if all(x.ndim <= 64 for x in sample.tensors)
    ]  # NumPy's limit
