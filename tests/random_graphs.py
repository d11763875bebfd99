"""Seeded random graphs, fused and run, against the float64 reference.

python tests/random_graphs.py --count 2000 [--open] [--hard]

Graphs take turns on one chip of each AMD family, in the simulator, unless --gpu is given.
A third of them have open axes, or all with --open. Such a program runs at several sizes.
"""

import argparse
import copy
import math
import random
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np

import open_axes
import rockfuse as rf
import support
from rockfuse import api
from rockfuse.build import settings
from rockfuse.graph import control
from rockfuse.graph.primitives import convert
from rockfuse.verification.accuracy import relative_error
from rockfuse_dialects.sizes import is_open, product, resolve
from rockfuse_runtime.dtypes import as_dtype

SIZES = [1, 2, 3, 4, 5, 7, 8, 12, 16, 17, 24, 32]
MAX_ELEMENTS = 1 << 16
# These amplify an error little, so that the whole graph's stays within a few roundings.
UNARY = [rf.relu, rf.tanh, rf.sigmoid, rf.gelu, rf.hardswish, rf.abs, rf.neg, lambda x: x * 0.7 + 1]
BINARY = [rf.add, rf.sub, rf.maximum, rf.minimum, lambda a, b: a * b.tanh()]
STEPS = {"float32": 2.0**-23 * 16, "float16": 2.0**-10, "bfloat16": 2.0**-7}
HARD_DATA = ["outliers", "large mean", "infinities", "equal values"]


class Builder:
    """Each `op_` method applies one kind of op to a tensor, or raises rf.Error if none fits."""

    LENGTHS = (3, 16)

    def __init__(self, seed, open_odds=1 / 3):
        self.rng, self.graph = np.random.default_rng(seed), rf.Graph()
        self.dtype, self.has_open_axes = self.pick(list(STEPS)), self.chance(open_odds)
        # The graph is drawn for the call `point`, whose data is `inputs`.
        self.dims, self.point, self.inputs, self.declared = [], {}, {}, {}
        self.size_rng = random.Random(seed)
        sizes = [
            self.pick(SIZES[:6]),
            *(self.pick(SIZES) for _ in range(self.pick([1, 2, 3, 3, 3]))),
        ]
        surely = self.rng.integers(len(sizes))
        shape = [
            self.maybe_open(size, 1 if axis == surely else 0.4) for axis, size in enumerate(sizes)
        ]
        self.values = [self.input(tuple(shape))]
        ops = self.ops()
        for _ in range(self.rng.integers(*self.LENGTHS)):
            self.extend(
                self.pick(ops), self.values[-1] if self.chance(0.7) else self.pick(self.values)
            )
        results = [self.values[-1], *([self.pick(self.values)] if self.chance(0.4) else [])]
        # A kink's gradient jumps where rounding moves a value across it; f32 all but never does.
        if self.dtype == "float32" and self.chance(0.5):
            results += rf.grad(results[0], self.values[:1], results[0].tanh())
        for number, y in enumerate(results):
            self.graph.output(f"y{number}", y, self.layout(y.shape))

    def extend(self, op, x):
        """An op that does not fit the drawn call leaves no condition behind."""
        earlier = copy.copy(self.graph._scope.conditions._unproven)
        try:
            y = op(x)
            fits = y.ndim and self.fits(self.point)
            if fits and 0 < math.prod(self.actual(y.shape)) <= MAX_ELEMENTS:
                self.values.append(y)
                return
        except rf.Error as error:
            if error.__cause__:  # no check explains it
                raise
        self.graph._scope.conditions._unproven = earlier
        self.graph._scope.conditions._seen.clear()

    def fits(self, point):
        sizes = (product(x.shape) for x in self.values)
        return open_axes.meets(self.graph._scope.conditions.listed(), point) and all(
            resolve(size, point) <= 2 * MAX_ELEMENTS for size in sizes
        )

    def calls(self):
        """Each call's sizes and inputs."""

        def can_be_made(point):
            sizes = (size for shape, _ in self.declared.values() for size in shape)
            return self.fits(point) and all(resolve(size, point) >= 0 for size in sizes)

        for point in open_axes.calls(self.size_rng, self.dims, self.point, can_be_made):
            yield point, {name: self.data(*given, point) for name, given in self.declared.items()}

    def maybe_open(self, size, odds=0.3):
        if not self.has_open_axes or not self.chance(odds):
            return size
        if self.dims and self.chance(0.15):
            return self.pick(self.dims)
        dim = open_axes.draw_dim(self.size_rng, f"s{len(self.dims)}", size, least=0)
        self.dims.append(dim)
        self.point[dim.name] = size
        self.input((0, dim))  # it tells the size, even if the op that wants it is dropped
        return dim

    def ops(self):
        ops = [getattr(self, name) for name in dir(self) if name.startswith("op_")]
        return [*ops, self.op_unary, self.op_binary, self.op_binary, self.op_conv]

    def pick(self, items):
        return items[self.rng.integers(len(items))]

    def chance(self, odds):
        return self.rng.random() < odds

    def layout(self, shape):
        order = self.rng.permutation(len(shape))
        if len(shape) not in (2, 3, 4, 5):
            return None
        return "".join(["nc", "ncw", "nchw", "ncdhw"][len(shape) - 2][it] for it in order)

    def input(self, shape, depth=1):
        """Sums of `depth` of its elements are of order 1."""
        name = f"x{len(self.inputs)}"
        if min(self.actual(shape), default=0) < 0:
            raise rf.Error("the drawn call has no such shape")
        tensor = self.graph.input(name, shape, self.dtype, self.layout(shape))
        self.declared[name] = shape, depth
        self.inputs[name] = self.data(shape, depth, self.point)
        return tensor

    def data(self, shape, depth, point):
        values = self.rng.normal(size=[resolve(size, point) for size in shape])
        return (values / max(resolve(depth, point), 1) ** 0.5).astype(as_dtype(self.dtype))

    def actual(self, shape):
        return [resolve(size, self.point) for size in shape]

    def weights(self, shape, depth=1):
        if self.chance(0.5) or is_open(*shape):
            return self.input(shape, depth)
        return self.graph.constant(self.data(shape, depth, {}), self.dtype)

    def axis(self, x):
        return int(self.rng.integers(x.ndim))

    def op_unary(self, x):
        return self.pick(UNARY)(x)

    def op_binary(self, x):
        others = [it for it in self.values if it.shape == x.shape and it is not x]
        if others and self.chance(0.6):
            return self.pick(BINARY[:2] + BINARY[4:])(x, self.pick(others) * 0.6)
        shape = [1 if self.chance(0.4) else it for it in x.shape][self.axis(x) :]
        return self.pick(BINARY)(x, self.weights(tuple(shape)))

    def op_conv(self, x):
        if x.ndim not in (3, 4):
            return x.unsqueeze(-1)
        channels = x.shape[1]
        counts = (1, 1, 1, 2) if is_open(channels) else (1, 1, 1, 2, channels)
        groups = self.pick([count for count in counts if channels % count == 0])
        taps = [self.pick([1, 1, 2, 3]) for _ in x.shape[2:]]
        each, transposed = self.pick(SIZES[: 2 if groups > 2 else None]), self.chance(0.2)
        each = self.maybe_open(each, 0.1)
        front = (channels, each) if transposed else (each * groups, channels // groups)
        w = self.weights((*front, *taps), channels // groups * math.prod(taps))
        geometry = (self.pick([1, 1, 2]), self.pick([0, 1]), self.pick([1, 1, 2]))
        return rf.convolution(x, w, None, *geometry, transposed, 0, groups)

    def op_linear(self, x):
        width, depth = self.maybe_open(self.pick(SIZES)), x.shape[-1]
        return rf.linear(x, self.weights((width, depth), depth), self.weights((width,)))

    def op_product(self, x):
        other = self.weights(
            (*x.shape[:-2], x.shape[-1], self.maybe_open(self.pick(SIZES))), x.shape[-1]
        )
        return x @ other

    def op_pool(self, x):
        pool = self.pick([rf.max_pool2d, rf.avg_pool2d])
        return pool(
            x, self.pick([2, 3]), self.pick([1, 2]), self.pick([0, 1]), ceil_mode=self.chance(0.3)
        )

    def op_resize(self, x):
        if x.ndim not in (3, 4):
            return x.unsqueeze(0)
        mode = self.pick(
            ["nearest", "nearest", "nearest-exact", "area", ["linear", "bilinear"][x.ndim - 3]]
        )
        if self.chance(0.5):
            return rf.interpolate(x, scale_factor=self.pick([2, 2, 3, 0.5, 1.5, 0.7]), mode=mode)
        return rf.interpolate(
            x, [self.maybe_open(self.pick(SIZES)) for _ in x.shape[2:]], mode=mode
        )

    def op_scan(self, x):
        axis = self.axis(x)
        return x.cumsum(axis) / (x.shape[axis] // 2 + 1)

    def op_reduce(self, x):
        axes = list({self.axis(x), self.axis(x)})
        reduced = self.pick([rf.mean, rf.amax, rf.logsumexp])(x, axes, True)
        return x - reduced * 0.5 if self.chance(0.5) else reduced

    def op_softmax(self, x):
        return x.softmax(self.axis(x))

    def op_permute(self, x):
        return x.permute([int(it) for it in self.rng.permutation(x.ndim)])

    def op_reshape(self, x):
        axis = self.axis(x)
        if self.chance(0.2):
            return x.reshape(*x.shape[:axis], *x.shape[axis:][::-1])
        if self.chance(0.5):
            return x.flatten(axis, axis + 1)
        return x.reshape(*x.shape[:axis], -1, self.pick([2, 3, 4]), *x.shape[axis + 1 :])

    def op_slice(self, x):
        half = self.pick(x.shape) // 2
        span = slice(
            self.pick([None, 1, 2, -3, half]),
            self.pick([None, None, -1, 5, half + 1]),
            self.pick([1, 1, 2]),
        )
        return (
            x[(*[slice(None)] * self.axis(x), span)] if self.chance(0.8) else x.flip(self.axis(x))
        )

    def op_pad(self, x):
        amounts = [self.pick([0, 1, 2, -1, -x.shape[-1] % 4]) for _ in range(2 * self.pick([1, 2]))]
        return rf.pad(
            x, amounts, self.pick(["constant", "constant", "reflect", "replicate", "circular"]), 0.5
        )

    def op_cat(self, x):
        axis = self.axis(x)
        if self.chance(0.7):
            return rf.cat([x, self.pick([self.op_unary, lambda same: same])(x)], axis)
        shape = (*x.shape[:axis], self.maybe_open(self.pick(SIZES)), *x.shape[axis + 1 :])
        return rf.cat([self.weights(shape), x], axis)


class HardBuilder(Builder):
    """Its first input is hard data, and norms are among its ops.

    With a `shake` seed, each op that rounds has its operand and its result moved by a rounding
    step. How far that moves an output is what a stable kernel may be off by. The steps within
    an op are not shaken, so an unstable formula for it is not excused.
    """

    LENGTHS = (1, 6)

    def __init__(self, seed, open_odds, shake=None):
        self.kind = HARD_DATA[
            (seed + seed // len(HARD_DATA)) % len(HARD_DATA)
        ]  # out of step with the chips
        self.noise = None if shake is None else np.random.default_rng(shake)
        self.noises, self.is_hardened = {}, False
        super().__init__(seed, open_odds)

    def data(self, shape, depth, point):
        values = super().data(shape, depth, point)
        if self.is_hardened or not values.size:
            return values
        self.is_hardened = True
        return self.harden(values.astype(float)).astype(values.dtype)

    def harden(self, data):
        large = self.pick([1e3, 1e4]) if self.dtype == "float32" else self.pick([20, 200])
        scattered = self.rng.random(data.shape) < self.pick([0, 0.01])
        # Half of the blocks start at the first element, beside the padding.
        starts = [self.rng.integers(size) * self.chance(0.5) for size in data.shape]
        block = tuple(slice(start, start + self.pick([3, 6, 32])) for start in starts)
        if self.kind == "outliers":
            scattered.flat[0] = True
            data[scattered] = large * np.sign(data[scattered])
        elif self.kind == "large mean":
            data += large
        elif self.kind == "infinities":
            data[scattered] *= np.inf
            data[block] = -np.inf
        else:
            data[block] = self.pick([0, 0.1, -3, data.max() + 1])
        return data

    def ops(self):
        exact = [self.max_pool, self.max_pool, self.op_permute, self.op_reshape, self.op_slice]
        rounding = [self.op_unary, self.op_binary, self.op_linear, self.op_product, self.op_pool]
        rounding += [self.op_reduce, self.op_softmax, self.op_cat, self.norm, self.norm, self.norm]
        if self.kind != "infinities":  # a filter's zero padding may spread them, as documented
            rounding.append(self.op_conv)
        shaken = [lambda x, op=op: self.shaken(op(self.shaken(x))) for op in rounding]
        return [*exact, self.op_pad, *shaken]

    def shaken(self, x):
        if self.noise is None:
            return rf.Tensor(x.graph, x.position)  # another object, as the twins get
        name, actual = f"noise{len(self.noises)}", self.actual(x.shape)
        if not self.fits(self.point):
            raise rf.Error("the op does not fit the drawn call")
        self.noises[name] = self.noise.uniform(-1, 1, actual) * STEPS[self.dtype]
        noise = self.graph.input(name, x.shape, "float32")
        return convert(x * (1 + noise), x.dtype)

    def max_pool(self, x):
        return self.pick([rf.max_pool1d, rf.max_pool2d])(x, 3, self.pick([1, 2]), 1)

    def norm(self, x):
        norms = [
            lambda: rf.batch_norm(x, None, None, training=True),
            lambda: rf.layer_norm(x, x.shape[self.axis(x) :]),
            lambda: rf.group_norm(x, self.pick([1, 2])),
        ]
        return self.pick(norms)()


def check_hard(seed, target, open_odds=1 / 3):
    """Element by element, since an outlier would hide all the others in a norm."""
    built = HardBuilder(seed, open_odds)
    actual = support.run(rf.compile(built.graph, target), built.inputs)
    twins = (HardBuilder(seed, open_odds, shake) for shake in range(8))
    shaken = [rf.reference(twin.graph, twin.inputs | twin.noises) for twin in twins]
    for name, expected in rf.reference(built.graph, built.inputs).items():
        finite, ours = np.isfinite(expected), actual[name].astype(float)
        label = f"{name} of hard graph {seed} ({built.kind})"
        np.testing.assert_array_equal(ours[~finite], expected[~finite], label)
        ours, expected = ours[finite], expected[finite]
        spread = np.max([np.abs(twin[name][finite] - expected) for twin in shaken], 0)
        allowed = 8 * spread + 4 * STEPS[built.dtype] * (1 + np.abs(expected))
        excess = (np.abs(ours - expected) / allowed).max(initial=0)
        assert excess <= 1, f"{label} is off by {excess:.1f} times what rounding explains"


def check(seed, target, open_odds=1 / 3, read_backs=0):
    """Each of the `read_backs` cuts the program at a drawn tensor."""
    built = Builder(seed, open_odds)
    nodes = list(enumerate(built.graph.nodes))
    places = [place for place, node in nodes if node.kind not in ("rnn", "attention")]
    for place in np.random.default_rng(seed).choice(places, read_backs).tolist():
        control.read_size((rf.Tensor(built.graph, place) != 0).any(), "any", 1)
    program = rf.compile(built.graph, target)
    for point, inputs in built.calls():
        actual = support.run(program, inputs)
        for name, expected in rf.reference(built.graph, inputs).items():
            label, ours = f"{name} of graph {seed} at {point}", actual[name].astype(float)
            assert ours.shape == expected.shape, label
            finite = np.isfinite(expected)  # a mean over an empty axis is not
            np.testing.assert_array_equal(ours[~finite], expected[~finite], label)
            if finite.any():
                # Values are of order 1 throughout, so what cancels keeps an error of that order.
                ours, expected = ours[finite], expected[finite]
                size = np.sqrt(np.mean(np.square(expected)))
                error = relative_error(ours, expected) * min(size or expected.size**-0.5, 1)
                assert error <= 4 * STEPS[built.dtype], f"{label} is off by {error:.1e}"


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--count", type=int, default=100)
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--gpu", action="store_true")
    parser.add_argument("--hard", action="store_true", help=", ".join(HARD_DATA))
    parser.add_argument("--open", action="store_true", help="every graph has open axes")
    args = parser.parse_args()
    odds = [1] if args.open else []
    targets = [api.resolve_target(None)] if args.gpu else support.FAMILIES

    def fails(seed):
        try:
            (check_hard if args.hard else check)(
                seed, target := targets[seed % len(targets)], *odds
            )
        except (AssertionError, rf.Error) as error:
            print(f"graph {seed} on {target}: {error}", flush=True)
            return True
        return False

    with ThreadPoolExecutor(settings.workers()) as threads:
        failures = sum(threads.map(fails, range(args.first, args.first + args.count)))
    print(f"{args.count - failures} of {args.count} graphs match on {', '.join(targets)}")
    sys.exit(bool(failures))


if __name__ == "__main__":
    main()
