"""Seeded random graphs, fused and run, against the float64 reference.

python tests/random_graphs.py --count 2000 [--hard]

Graphs take turns on one chip of each AMD family, in the simulator, unless --gpu is given.
"""

import argparse
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np

import rockfuse as rf
import support
from rockfuse import api
from rockfuse.build import settings
from rockfuse.graph.primitives import convert
from rockfuse.verification.accuracy import relative_error
from rockfuse_dialects.sizes import bound, volume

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

    def __init__(self, seed):
        self.rng, self.graph, self.inputs = np.random.default_rng(seed), rf.Graph(), {}
        self.dtype = self.pick(list(STEPS))
        rank, self.batch = self.pick([2, 3, 4, 4, 4]), self.pick(SIZES[:6])
        first = rf.Dim("n", self.batch + self.pick([0, 1, 6])) if self.chance(0.25) else self.batch
        self.values = [self.input((first, *(self.pick(SIZES) for _ in range(rank - 1))))]
        ops = self.ops()
        for _ in range(self.rng.integers(*self.LENGTHS)):
            try:
                y = self.pick(ops)(self.values[-1] if self.chance(0.7) else self.pick(self.values))
            except rf.Error:
                continue
            if y.ndim and 0 < volume(y.shape) <= MAX_ELEMENTS:
                self.values.append(y)
        results = [self.values[-1], *([self.pick(self.values)] if self.chance(0.4) else [])]
        # A kink's gradient jumps where rounding moves a value across it; f32 all but never does.
        if self.dtype == "float32" and self.chance(0.5):
            results += rf.grad(results[0], self.values[:1], results[0].tanh())
        for number, y in enumerate(results):
            self.graph.output(f"y{number}", y, self.layout(y.shape))

    def ops(self):
        ops = [getattr(self, name) for name in dir(self) if name.startswith("op_")]
        return [*ops, self.op_unary, self.op_binary, self.op_binary, self.op_conv]

    def pick(self, items):
        return items[self.rng.integers(len(items))]

    def chance(self, odds):
        return self.rng.random() < odds

    def layout(self, shape):
        order = sorted(
            range(len(shape)), key=lambda it: (type(shape[it]) is int, self.rng.random())
        )
        if len(shape) not in (2, 3, 4, 5):
            return None
        return "".join(["nc", "ncw", "nchw", "ncdhw"][len(shape) - 2][it] for it in order)

    def input(self, shape, scale=1.0):
        name = f"x{len(self.inputs)}"
        tensor = self.graph.input(name, shape, self.dtype, self.layout(shape))
        self.inputs[name] = (self.rng.normal(size=self.actual(shape)) * scale).astype(tensor.dtype)
        return tensor

    def actual(self, shape):
        return [size if isinstance(size, int) else self.batch * size.scale for size in shape]

    def weights(self, shape, depth=1):
        if self.chance(0.5) or not all(isinstance(it, int) for it in shape):
            return self.input(shape, depth**-0.5)
        return self.graph.constant(self.rng.normal(size=shape) * depth**-0.5, self.dtype)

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
        if x.ndim not in (3, 4) or not isinstance(channels := x.shape[1], int):
            return x.unsqueeze(-1)
        groups = self.pick([it for it in (1, 1, 1, 2, channels) if channels % it == 0])
        taps = [self.pick([1, 1, 2, 3]) for _ in x.shape[2:]]
        each, transposed = self.pick(SIZES[: 2 if groups > 2 else None]), self.chance(0.2)
        front = (channels, each) if transposed else (each * groups, channels // groups)
        w = self.weights((*front, *taps), channels // groups * volume(taps))
        geometry = (self.pick([1, 1, 2]), self.pick([0, 1]), self.pick([1, 1, 2]))
        return rf.convolution(x, w, None, *geometry, transposed, 0, groups)

    def op_linear(self, x):
        width, depth = self.pick(SIZES), bound(x.shape[-1])
        return rf.linear(x, self.weights((width, depth), depth), self.weights((width,)))

    def op_product(self, x):
        other = self.weights((*x.shape[:-2], x.shape[-1], self.pick(SIZES)), bound(x.shape[-1]))
        return x @ other

    def op_pool(self, x):
        pool = self.pick([rf.max_pool2d, rf.avg_pool2d])
        return pool(x, self.pick([2, 3]), self.pick([1, 2]), self.pick([0, 1]))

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
        if self.chance(0.5):
            return x.flatten(axis, axis + 1)
        return x.reshape(*x.shape[:axis], -1, self.pick([2, 3, 4]), *x.shape[axis + 1 :])

    def op_slice(self, x):
        span = slice(self.pick([None, 1, 2]), self.pick([None, -1]), self.pick([1, 1, 2]))
        return (
            x[(*[slice(None)] * self.axis(x), span)] if self.chance(0.8) else x.flip(self.axis(x))
        )

    def op_pad(self, x):
        amounts = [self.pick([0, 1, 2, -1]) for _ in range(2 * self.pick([1, 2]))]
        return rf.pad(x, amounts, self.pick(["constant", "constant", "reflect"]), 0.5)

    def op_cat(self, x):
        return rf.cat([x, self.pick([self.op_unary, lambda it: it])(x)], self.axis(x))


class HardBuilder(Builder):
    """Its first input is hard data, and norms are among its ops.

    With a `shake` seed, each op that rounds has its operand and its result moved by a rounding
    step. How far that moves an output is what a stable kernel may be off by. The steps within
    an op are not shaken, so an unstable formula for it is not excused.
    """

    LENGTHS = (1, 6)

    def __init__(self, seed, shake=None):
        self.kind = HARD_DATA[
            (seed + seed // len(HARD_DATA)) % len(HARD_DATA)
        ]  # out of step with the chips
        self.noise = None if shake is None else np.random.default_rng(shake)
        self.noises = {}
        super().__init__(seed)

    def input(self, shape, scale=1.0):
        tensor = super().input(shape, scale)
        if len(self.inputs) == 1:
            self.inputs["x0"] = self.harden(self.inputs["x0"].astype(float)).astype(tensor.dtype)
        return tensor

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


def check_hard(seed, target):
    """Element by element, since an outlier would hide all the others in a norm."""
    built = HardBuilder(seed)
    actual = support.run(rf.compile(built.graph, target), built.inputs)
    twins = (HardBuilder(seed, shake) for shake in range(8))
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


def check(seed, target):
    built = Builder(seed)
    actual = support.run(rf.compile(built.graph, target), built.inputs)
    for name, expected in rf.reference(built.graph, built.inputs).items():
        # Values are of order 1 throughout, so what cancels keeps an error of that order.
        size = np.sqrt(np.mean(np.square(expected)))
        error = relative_error(actual[name], expected) * min(size or expected.size**-0.5, 1)
        assert error <= 4 * STEPS[built.dtype], f"{name} of graph {seed} is off by {error:.1e}"


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--count", type=int, default=100)
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--gpu", action="store_true")
    parser.add_argument("--hard", action="store_true", help=", ".join(HARD_DATA))
    args = parser.parse_args()
    targets = [api.resolve_target(None)] if args.gpu else support.FAMILIES

    def fails(seed):
        try:
            (check_hard if args.hard else check)(seed, target := targets[seed % len(targets)])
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
