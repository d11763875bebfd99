"""Seeded random graphs, fused and run, against the float64 reference.

python tests/random_graphs.py --count 2000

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
from rockfuse.graph.graph import symbolic_first
from rockfuse.verification.accuracy import relative_error
from rockfuse_dialects.sizes import bound, volume

SIZES = [1, 2, 3, 4, 5, 7, 8, 12, 16, 17, 24, 32]
MAX_ELEMENTS = 1 << 16
# These amplify an error little, so that the whole graph's stays within a few roundings.
UNARY = [rf.relu, rf.tanh, rf.sigmoid, rf.gelu, rf.hardswish, rf.abs, rf.neg, lambda x: x * 0.7 + 1]
BINARY = [rf.add, rf.sub, rf.maximum, rf.minimum, lambda a, b: a * b.tanh()]
STEPS = {"float32": 2.0**-23 * 16, "float16": 2.0**-10, "bfloat16": 2.0**-7}


class Builder:
    """Each `op_` method applies one kind of op to a tensor, or raises rf.Error if none fits."""

    def __init__(self, seed):
        self.rng, self.graph, self.inputs = np.random.default_rng(seed), rf.Graph(), {}
        self.dtype = self.pick(list(STEPS))
        rank, self.batch = self.pick([2, 3, 4, 4, 4]), self.pick(SIZES[:6])
        first = rf.Dim("n", self.batch + self.pick([0, 1, 6])) if self.chance(0.25) else self.batch
        self.values = [self.input((first, *(self.pick(SIZES) for _ in range(rank - 1))))]
        ops = [getattr(self, it) for it in dir(self) if it.startswith("op_")]
        ops += [self.op_unary, self.op_binary, self.op_binary, self.op_conv]
        for _ in range(self.rng.integers(3, 16)):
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

    def pick(self, items):
        return items[self.rng.integers(len(items))]

    def chance(self, odds):
        return self.rng.random() < odds

    def layout(self, shape):
        order = sorted(
            range(len(shape)), key=lambda it: (type(shape[it]) is int, self.rng.random())
        )
        if len(shape) not in (2, 3, 4, 5):
            return symbolic_first(shape)
        return "".join(["nc", "ncw", "nchw", "ncdhw"][len(shape) - 2][it] for it in order)

    def input(self, shape, scale=1.0):
        name = f"x{len(self.inputs)}"
        tensor = self.graph.input(name, shape, self.dtype, self.layout(shape))
        actual = [it if isinstance(it, int) else self.batch * it.scale for it in shape]
        self.inputs[name] = (self.rng.normal(size=actual) * scale).astype(tensor.dtype)
        return tensor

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
    args = parser.parse_args()
    targets = [api.resolve_target(None)] if args.gpu else support.FAMILIES

    def fails(seed):
        try:
            check(seed, target := targets[seed % len(targets)])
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
