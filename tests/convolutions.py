"""Seeded random convolutions over all parameters at once, with PyTorch's answers."""

import math
import random
from dataclasses import astuple, dataclass, replace

import numpy as np
import torch
import torch.nn.functional as F

import open_axes
import rockfuse as rf
import support
from rockfuse.build.options import Options
from rockfuse.hardware import chips
from rockfuse.lowering.kernels.gemm.main_loops import config_space
from rockfuse.toolchain import machine_code
from rockfuse.verification.accuracy import product_error
from rockfuse_dialects.sizes import ceil_div, maximum

DIRECTIONS = ("forward", "backward_data", "backward_weight", "transposed")
ELEMENTS = {"float32": "f32", "float16": "f16", "bfloat16": "bf16", "int8": "i8"}
# The most multiplications in a further call of a program with open sizes.
MAX_PRODUCTS = 1 << 22


@dataclass(frozen=True)
class Case:
    direction: str = "forward"
    dtype: str = "float16"
    batch: int = 2
    channels: int = 8  # per group, as filters are
    filters: int = 8
    groups: int = 1
    image: tuple = (9, 9)
    taps: tuple = (3, 3)
    stride: tuple = (1, 1)
    dilation: tuple = (1, 1)
    padding: tuple | str = ((1, 1), (1, 1))
    layouts: tuple = (None, None, None)  # of x, w and y
    constant_weights: bool = False
    dims: tuple = ()  # the open sizes, named as in `point`
    exact_in_bf16: bool = False  # f16 operands that FP16 ALT multiplies without loss

    @property
    def pads(self):
        if self.padding == "valid":
            return [(0, 0)] * len(self.image)
        if self.padding != "same":
            return self.padding
        axes = zip(self.image, self.taps, self.stride, self.dilation, strict=True)
        totals = [maximum((ceil_div(i, s) - 1) * s + (t - 1) * d + 1 - i, 0) for i, t, s, d in axes]
        return [(total // 2, total - total // 2) for total in totals]

    @property
    def reach(self):
        """What is left of each padded axis beside one window."""
        axes = zip(self.image, self.pads, self.taps, self.dilation, strict=True)
        return [size + sum(pad) - (taps - 1) * gap - 1 for size, pad, taps, gap in axes]

    @property
    def shapes(self):
        positions = [rest // step + 1 for rest, step in zip(self.reach, self.stride, strict=True)]
        return {
            "x": (self.batch, self.groups * self.channels, *self.image),
            "w": (self.groups * self.filters, self.channels, *self.taps),
            "y": (self.batch, self.groups * self.filters, *positions),
        }

    @property
    def result(self):
        return {"forward": "y", "backward_weight": "w"}.get(self.direction, "x")

    @property
    def point(self):
        """The sizes that may be open. The spatial ones are those of the op's input."""
        spatial = self.shapes["y" if self.direction == "transposed" else "x"][2:]
        named = {"batch": self.batch, "channels": self.channels, "filters": self.filters}
        return named | {f"axis{axis}": size for axis, size in enumerate(spatial)}

    def at(self, point):
        """With other sizes, which may be open."""
        old = self.point
        new, steps = (
            old | point,
            self.stride if self.direction == "transposed" else [1] * len(self.image),
        )
        image = tuple(
            size + (new[f"axis{axis}"] - old[f"axis{axis}"]) * step
            for axis, (size, step) in enumerate(zip(self.image, steps, strict=True))
        )
        return replace(
            self, image=image, **{key: new[key] for key in ("batch", "channels", "filters")}
        )

    def calls(self, seed):
        def fits(point):
            case = self.at(point)
            work = math.prod(case.shapes["x"]) * case.filters * math.prod(case.taps)
            return min(case.reach) >= 0 and min(case.image) > 0 and work <= MAX_PRODUCTS

        return map(self.at, open_axes.calls(random.Random(seed), self.dims, self.point, fits))


def draw(seed, open_odds=0.25):
    rng = random.Random(seed)
    rank, direction = rng.choice([1, 2, 2, 2, 3]), DIRECTIONS[seed % 4]
    letters = "dhw"[-rank:]

    def each(*choices):
        return tuple(rng.choice(choices) for _ in range(rank))

    def layout():
        blocked = f"nc{letters}{rng.choice([4, 8])}c"
        return rng.choice([None, f"n{letters}c", f"n{letters}c", blocked])

    groups = rng.choice([1, 1, 1, 2, 3, 16])
    widths = [1, 1, 2, 4, 8] if groups == 16 else [1, 3, 4, 5, 8, 16, 24, 33, 64, 72]
    forward = direction in ("forward", "transposed")
    while True:
        named = rng.random() < 0.25 and direction != "transposed"
        case = Case(
            direction,
            dtype=rng.choice(["float32", "float16", "float16", "bfloat16"] + ["int8"] * forward),
            batch=rng.choice([1, 2, 3, 5] * 6 + [0]),
            channels=rng.choice(widths),
            filters=rng.choice(widths),
            groups=groups,
            image=each(*range(1, {1: 70, 2: 17, 3: 8}[rank])),
            taps=each(1, 1, 2, 3, 3, 4, 5 if rank < 3 else 3),
            stride=each(1, 1, 2, 2, 3, 4),
            dilation=each(1, 1, 1, 2, 3),
            padding=rng.choice(["same", "valid"])
            if named
            else tuple(zip(each(0, 1, 2, 4), each(0, 1, 2), strict=True)),
            layouts=(layout(), layout(), layout()),
            constant_weights=rng.random() < 0.4,
        )
        if min(case.reach) >= 0:
            return replace(case, dims=draw_dims(rng, case)) if rng.random() < open_odds else case


def draw_dims(rng, case):
    channel_odds = 0 if case.constant_weights else 0.3
    odds = {"batch": 0.5, "channels": channel_odds, "filters": channel_odds}
    names = [name for name in case.point if rng.random() < odds.get(name, 0.7)] or ["axis0"]
    return tuple(
        open_axes.draw_dim(rng, name, case.point[name], least=int(name != "batch"))
        for name in names
    )


def configs(case, target, main_loop):
    """All that tuning could store for its type, whether or not they suit it."""
    precision = Options(target).precision(ELEMENTS[case.dtype])
    fitting = config_space(chips.find(target)).fitting(precision, for_tuning=True)
    return [config for config in fitting if config.main_loop == main_loop]


def draw_options(case, target, seed):
    """Small problems would all get small tiles, so most cases force a config and some a solver."""
    rng, options = random.Random(-seed - 1), {}
    on_matrix_unit = chips.find(target).instructions[ELEMENTS[case.dtype]].is_matrix
    gemm = "implicit_gemm" if on_matrix_unit else "implicit_gemm_fma"
    if rng.random() < 0.3:
        options["solver"] = rng.choice([gemm, "direct"])
    if rng.random() < 0.7:
        config = rng.choice(configs(case, target, main_loop=""))
        options["gemm_config"] = astuple(replace(config, split_k=rng.choice([1, 1, 2, 5])))
    return options


def operands(case, seed=0):
    names = [name for name in "xwy" if name != case.result]
    arrays = {it: support.random(case.shapes[it], case.dtype, seed + ord(it)) for it in names}
    if case.exact_in_bf16:  # it has three bits fewer
        return {name: (x.view(np.uint16) & 0xFFF8).view(x.dtype) for name, x in arrays.items()}
    return arrays


def inputs_of(case, arrays):
    inputs = {name: x for name, x in arrays.items() if name != "w" or not case.constant_weights}
    if case.dims:
        inputs["sizes"] = np.zeros((0, *(case.point[dim.name] for dim in case.dims)), np.float32)
    return inputs


def build(case, arrays, **keywords):
    g, layouts, rank = rf.Graph(), dict(zip("xwy", case.layouts, strict=True)), len(case.image)
    inputs = inputs_of(case, arrays)
    if case.dims:  # a stride hides the size of x in that of y
        g.input("sizes", (0, *case.dims))
    case = case.at({dim.name: dim for dim in case.dims})
    shapes = case.shapes
    t = {
        name: g.constant(array)
        if name == "w" and case.constant_weights
        else g.input(name, shapes[name], case.dtype, layouts[name])
        for name, array in arrays.items()
    }
    keywords |= {"stride": case.stride, "padding": case.padding}
    keywords |= {"dilation": case.dilation, "groups": case.groups}
    if case.direction == "forward":
        result = getattr(rf, f"conv{rank}d")(t["x"], t["w"], **keywords)
    elif case.direction == "backward_data":
        result = rf.conv_backward_data(shapes["x"], t["w"], t["y"], **keywords)
    elif case.direction == "backward_weight":
        result = rf.conv_backward_weight(t["x"], shapes["w"], t["y"], **keywords)
    else:
        extra = [rest % step for rest, step in zip(case.reach, case.stride, strict=True)]
        transposed = getattr(rf, f"conv_transpose{rank}d")
        result = transposed(t["y"], t["w"], output_padding=extra, **keywords)
    g.output("result", result, layouts[case.result])
    return g, inputs


def pytorch(case, arrays):
    """The result in float64. The backward directions come from autograd."""
    t = {name: torch.tensor(array.astype(np.float64)) for name, array in arrays.items()}
    t[case.result] = torch.zeros(case.shapes[case.result], dtype=torch.float64, requires_grad=True)
    padded = F.pad(t["x"], [side for pad in reversed(case.pads) for side in pad])
    convolve = getattr(F, f"conv{len(case.image)}d")
    y = convolve(padded, t["w"], None, case.stride, 0, case.dilation, case.groups)
    result = y if case.result == "y" else torch.autograd.grad(y, t[case.result], t["y"])[0]
    return result.detach().numpy()


def error(case, arrays, actual):
    """The worst element's error, as a multiple of what rounding explains."""
    squares = {name: array.astype(np.float64) ** 2 for name, array in arrays.items()}
    ones = {name: np.ones(array.shape) for name, array in arrays.items()}
    length = pytorch(case, ones).max(initial=1)
    return product_error(actual, pytorch(case, arrays), pytorch(case, squares), length)


def check(case, target, seed=0, **options):
    graph, _ = build(case, operands(case, seed))
    program = support.compile_with(graph, target, **options)
    for kernel in program.kernels:
        forced_to_spill = kernel.resources.spilled_registers and "gemm_config" in options
        assert forced_to_spill or not machine_code.faults(kernel)
    for call in case.calls(seed):
        arrays = operands(call, seed)
        inputs = inputs_of(call, arrays)
        assert error(call, arrays, support.run(program, inputs)["result"]) <= 1, (call, options)
        support.assert_close(rf.reference(graph, inputs)["result"], pytorch(call, arrays))
    return program
