"""What tests share: running a function in rockfuse and in PyTorch, and comparing the two."""

import ml_dtypes
import numpy as np
import pytest
import torch
import torch.nn.functional

import rockfuse as rf
from rockfuse.build import compilation
from rockfuse.build.options import Options
from rockfuse.verification.accuracy import relative_error
from rockfuse_runtime import binding, dtypes, loader
from rockfuse_runtime.errors import NoDeviceError
from rockfuse_runtime.program import resolve

# MFMA, gfx11's WMMA, gfx12's WMMA, and FMA with dot products.
FAMILIES = ["gfx942", "gfx1100", "gfx1201", "gfx1030"]
# Vega and RDNA1, which have no matrix unit.
OLDER_TARGETS = ["gfx900", "gfx906", "gfx90c", "gfx1010", "gfx1011", "gfx1012"]
# The chips that all others are siblings of.
AMD_TARGETS = "gfx900 gfx906 gfx908 gfx90a gfx942 gfx950".split()
AMD_TARGETS += "gfx1010 gfx1012 gfx1030 gfx1100 gfx1151 gfx1201".split()


def slow_except(quick, targets):
    """Parameters for a test that runs by default on one target alone."""
    return [pytest.param(name, marks=[pytest.mark.slow] * (name != quick)) for name in targets]


class _Torch:
    """`torch.nn.functional` and `torch` as one namespace, which is what `rockfuse` is."""

    def __getattr__(self, name):
        return getattr(torch.nn.functional, name, None) or getattr(torch, name)


TORCH = _Torch()


def random(shape, dtype="float32", seed=0):
    rng, dtype = np.random.default_rng(seed), dtypes.as_dtype(dtype)
    if dtype.kind in "ib":
        return rng.integers(*((-128, 128) if dtype.kind == "i" else (0, 2)), shape).astype(dtype)
    return np.asarray(rng.normal(size=shape)).astype(dtype)


def to_torch(array):
    """Floats become float64."""
    return torch.tensor(array.astype(np.float64) if dtypes.is_float(array.dtype) else array)


def compile_with(graph, target, **options):
    """Also takes the options that `rf.compile` keeps to itself."""
    return compilation.build(compilation.Source.of(graph), Options(target, **options))


def load(program, **options):
    """On the GPU if the program is for it, else in the simulator."""
    try:
        on_gpu = loader.open_gpu().target == program.target
    except NoDeviceError:
        on_gpu = False
    return rf.load(program, "auto" if on_gpu else "sim", **options)


def run(program, inputs, **options):
    """Outputs start as NaNs or -1, so an element that no kernel writes cannot pass."""
    model = load(program, **options)
    if program.steps:  # their shapes are not known yet; the simulator poisons all fresh memory
        return model.run(inputs)
    shapes = [np.shape(inputs[port.name]) for port in program.inputs]
    sizes = binding.told_sizes(program, shapes)
    out = {}
    for port in program.outputs:
        shape, dtype = resolve(port.shape, sizes), np.dtype(port.dtype)
        poison = np.full(shape, np.nan if dtypes.is_float(dtype) else -1).astype(dtype)
        out[port.name] = model.device.empty(shape, dtype, port.layout).write(poison)
    return {name: array.numpy() for name, array in model.run(inputs, out=out).items()}


def graph_of(function, *arrays, layout=None):
    """The graph of `function(rf, *inputs)`, which returns a tensor or several, and its inputs."""
    g, inputs = rf.Graph(), {f"x{i}": array for i, array in enumerate(arrays)}
    tensors = [
        g.input(name, it.shape, it.dtype, layout if it.ndim == len(layout or "") else None)
        for name, it in inputs.items()
    ]
    for i, result in enumerate(as_list(function(rf, *tensors))):
        g.output(f"y{i}", result)
    return g, inputs


def as_list(results):
    return list(results) if isinstance(results, tuple | list) else [results]


def assert_close(actual, expected, tolerance=None):
    expected = expected.detach().numpy() if isinstance(expected, torch.Tensor) else expected
    assert actual.shape == expected.shape
    if not dtypes.is_float(actual.dtype):
        np.testing.assert_array_equal(actual, expected)
        return
    if tolerance is None:
        tolerance = (
            1e-12 if actual.dtype == np.float64 else float(ml_dtypes.finfo(actual.dtype).eps)
        )
        tolerance *= 16 if actual.dtype == np.float32 else 1
    assert relative_error(actual, expected) <= tolerance


def check(function, *arrays, target, layout=None, tolerance=None, **options):
    """The compiled `function(ops, *inputs)` and the reference must both match PyTorch's."""
    graph, inputs = graph_of(function, *arrays, layout=layout)
    expected = as_list(function(TORCH, *map(to_torch, arrays)))
    program = compile_with(graph, target, **options)
    actual, reference = run(program, inputs), rf.reference(graph, inputs)
    for i, wanted in enumerate(expected):
        # A Python number is an f32 in a graph, and an f64 in this PyTorch.
        assert_close(reference[f"y{i}"], wanted, 1e-6)
        assert_close(actual[f"y{i}"], wanted, tolerance)
    return program


def with_gradients(function):
    """`function`'s results, and then the gradients of a seeded weighting of them."""

    def extended(ops, *xs):
        if ops is TORCH:
            xs = [x.requires_grad_(x.is_floating_point()) for x in xs]
        ys = as_list(function(ops, *xs))
        real_xs, real_ys = ([it for it in group if "float" in str(it.dtype)] for group in (xs, ys))
        if not real_ys:
            return ys
        seeds = [random(y.shape, "float16", seed) for seed, y in enumerate(real_ys, 100)]
        if ops is rf:
            return ys + rf.grad(real_ys, real_xs, seeds)
        total = sum((y * to_torch(seed)).sum() for y, seed in zip(real_ys, seeds, strict=True))
        return ys + list(torch.autograd.grad(total, real_xs, materialize_grads=True))

    return extended
