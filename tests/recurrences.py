"""Seeded random recurrent networks over all options at once, with PyTorch's answers."""

import random
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch.nn.utils import rnn as packing

import open_axes
import rockfuse as rf
import support
from rockfuse.tiling.recurrence import STRATEGIES

GATES = {"lstm": 4, "gru": 3, "tanh": 1, "relu": 1}
TOLERANCES = {"float32": 2e-5, "float16": 5e-3, "bfloat16": 4e-2}
MAX_STEPS = 11


@dataclass(frozen=True)
class Case:
    cell: str = "lstm"
    dtype: str = "float32"
    strategy: str = "auto"
    steps: int = 5
    batch: int = 3
    width: int = 6
    hidden: int = 16
    layers: int = 1
    directions: int = 1
    projection: int = 0
    bias: bool = True
    with_state: bool = False
    batch_first: bool = False
    lengths: tuple | None = None
    packed: bool = False
    skip_input: bool = False
    reset_first: bool = False
    dropout: float = 0.0
    recompute: bool = False
    dims: tuple = ()  # the open sizes, named as the fields

    @property
    def in_pytorch(self):
        return not (self.reset_first or self.dropout)

    @property
    def batch_sizes(self):
        return [sum(length > step for length in self.lengths) for step in range(max(self.lengths))]

    def calls(self, seed):
        rng, drawn = random.Random(seed), {dim.name: getattr(self, dim.name) for dim in self.dims}

        def fits(point):
            return point.get("steps", self.steps) <= MAX_STEPS

        yield self
        for point in open_axes.calls(rng, self.dims, drawn, fits)[1:]:
            case = replace(self, **point)
            if self.lengths and not self.packed:
                case = replace(
                    case, lengths=tuple(rng.choices(range(1, case.steps + 1), k=case.batch))
                )
            yield case


def draw(seed, open_odds=0.3):
    rng = random.Random(seed)
    cell = ["lstm", "gru", "tanh", "lstm", "gru", "relu", "lstm"][seed % 7]
    steps, batch = rng.choice([1, 2, 5, 8]), rng.choice([1, 2, 3, 7, 18, 35])
    hidden, skip, packed = (
        rng.choice([5, 12, 16, 32, 40, 67]),
        rng.random() < 0.15,
        rng.random() < 0.2,
    )
    lengths = [rng.randint(1, steps) for _ in range(batch)]
    if packed:
        lengths = [steps, *sorted(lengths[1:], reverse=True)]
    batch_first, with_state = rng.random() < 0.4 and not packed, rng.random() < 0.5
    case = Case(
        cell,
        # A ReLU that rounding flips has another gradient, so it is held to float32.
        "float32" if cell == "relu" else rng.choice(list(TOLERANCES)),
        STRATEGIES[seed % 3],
        steps,
        batch,
        width=hidden if skip else rng.choice([1, 7, 16]),
        hidden=hidden,
        layers=(layers := rng.choice([1, 1, 2, 3])),
        directions=rng.choice([1, 2]),
        projection=rng.choice([0, 0, 3, hidden // 2]) if cell == "lstm" else 0,
        bias=rng.random() < 0.8,
        with_state=with_state,
        batch_first=batch_first,
        lengths=tuple(lengths) if packed or rng.random() < 0.4 else None,
        packed=packed,
        skip_input=skip,
        reset_first=cell == "gru" and rng.random() < 0.4,
        dropout=rng.choice([0, 0.3]) if layers > 1 else 0,
        recompute=rng.random() < 0.3,
    )
    if rng.random() >= open_odds:
        return case
    odds = {"steps": 0.8 * (not packed), "batch": 0.8 * (not packed), "width": 0.2 * (not skip)}
    names = [name for name in odds if rng.random() < odds[name]]
    dims = {name: open_axes.draw_dim(rng, name, getattr(case, name)) for name in names}
    if case.strategy == "grid" and (dim := dims.get("batch")) is not None and dim.typical > 64:
        # A forced grid is refused unless the chip holds it at the typical batch.
        kept = {"min": dim.min, "multiple_of": dim.multiple_of}
        dims["batch"] = rf.Dim("batch", dim.max, typical=batch, **kept)
    return replace(case, dims=tuple(dims.values()))


def weight_shapes(case):
    rows, output, shapes = GATES[case.cell] * case.hidden, case.projection or case.hidden, {}
    for layer in range(case.layers):
        for suffix in ("", "_reverse")[: case.directions]:
            own = {"weight_hh": (rows, output)}
            if layer or not case.skip_input:
                own["weight_ih"] = (rows, output * case.directions if layer else case.width)
            own |= {"bias_ih": (rows,), "bias_hh": (rows,)} if case.bias else {}
            own |= {"weight_hr": (output, case.hidden)} if case.projection else {}
            shapes |= {f"{role}_l{layer}{suffix}": shape for role, shape in own.items()}
    return shapes


def weights_of(case, seed=0):
    return {
        name: (support.random(shape, seed=[seed, number]) * 0.8 / shape[-1] ** 0.5).astype(
            case.dtype
        )
        for number, (name, shape) in enumerate(weight_shapes(case).items())
    }


def data_shapes(case):
    """x and the states; and a weighting of each result, named "d" and its name."""
    front = (case.batch, case.steps) if case.batch_first else (case.steps, case.batch)
    front = (sum(case.lengths),) if case.packed else front
    output, count = case.projection or case.hidden, case.layers * case.directions
    states = {"h": (count, case.batch, output)}
    states |= {"c": (count, case.batch, case.hidden)} if case.cell == "lstm" else {}
    shapes = {"x": (*front, case.width), "dy": (*front, output * case.directions)}
    shapes |= {f"{name}0": shape for name, shape in states.items() if case.with_state}
    return shapes | {f"d{name}": shape for name, shape in states.items()}


def inputs_of(case, seed=0):
    arrays = {
        name: support.random(it, case.dtype, [seed, 99, i])
        for i, (name, it) in enumerate(data_shapes(case).items())
    }
    return arrays | weights_of(case, seed)


def build(case, arrays, gradients=True):
    g, opened = rf.Graph(), replace(case, **{dim.name: dim for dim in case.dims})
    shapes = data_shapes(opened) | weight_shapes(opened)
    t = {name: g.input(name, shapes[name], case.dtype) for name in arrays}
    options = {
        key: getattr(case, key)
        for key in ("batch_first", "skip_input", "dropout", "recompute", "strategy")
    }
    if case.packed:
        options["batch_sizes"] = case.batch_sizes
    elif case.lengths:
        options["lengths"] = g.input("lengths", (opened.batch,), "int32")
    weights = {name: it for name, it in t.items() if "_l" in name}
    if case.cell == "lstm":
        y, states = rf.lstm(
            t["x"], weights, (t["h0"], t["c0"]) if case.with_state else None, **options
        )
    elif case.cell == "gru":
        y, *states = rf.gru(
            t["x"], weights, t.get("h0"), linear_before_reset=not case.reset_first, **options
        )
    else:
        y, *states = rf.rnn(t["x"], weights, t.get("h0"), nonlinearity=case.cell, **options)
    results = dict(zip("yhc", [y, *states], strict=False))
    for name, result in results.items():
        g.output(name, result if name == "y" else result.transpose(0, 1))
    if gradients:
        wanted = [name for name in t if not name.startswith("d")]
        found = rf.grad(
            list(results.values()), [t[it] for it in wanted], [t[f"d{it}"] for it in results]
        )
        for name, gradient in zip(wanted, found, strict=True):
            g.output(f"grad {name}", gradient)
    return g, fed(case, arrays)


def fed(case, arrays):
    """The program's inputs. What lies past a length is NaN."""
    inputs = dict(arrays)
    if case.lengths and not case.packed:
        inputs["lengths"] = np.array(case.lengths)
        past = np.arange(case.steps)[:, None] >= inputs["lengths"]
        inputs["x"] = np.where(
            (past.T if case.batch_first else past)[..., None], np.nan, arrays["x"]
        ).astype(case.dtype)
    return inputs


def pytorch(case, arrays):
    t = {
        name: support.to_torch(array).requires_grad_(not name.startswith("d"))
        for name, array in arrays.items()
    }
    weights = {name: it for name, it in t.items() if "_l" in name}
    if case.skip_input:
        repeated = torch.eye(case.hidden, dtype=torch.float64).repeat(GATES[case.cell], 1)
        weights |= {f"weight_ih_l0{it}": repeated for it in ("", "_reverse")[: case.directions]}
    kind, own = {
        "lstm": (torch.nn.LSTM, {"proj_size": case.projection}),
        "gru": (torch.nn.GRU, {}),
    }.get(case.cell, (torch.nn.RNN, {"nonlinearity": case.cell}))
    own |= {
        "bias": case.bias,
        "batch_first": case.batch_first,
        "bidirectional": case.directions == 2,
    }
    module = kind(case.width, case.hidden, case.layers, **own).double()
    x, state = t["x"], (t["h0"], t["c0"]) if "c0" in t else t.get("h0")
    if case.packed:
        x = packing.PackedSequence(x, torch.tensor(case.batch_sizes))
    elif case.lengths:
        x = packing.pack_padded_sequence(x, case.lengths, case.batch_first, enforce_sorted=False)
    y, states = torch.func.functional_call(module, weights, (x, state))
    if case.lengths:
        y = (
            y.data
            if case.packed
            else packing.pad_packed_sequence(y, case.batch_first, total_length=case.steps)[0]
        )
    results = dict(zip("yhc", [y, *support.as_list(states)], strict=False))
    sum((it * t[f"d{name}"]).sum() for name, it in results.items()).backward()
    expected = {name: it if name == "y" else it.transpose(0, 1) for name, it in results.items()}
    return expected | {f"grad {name}": it.grad for name, it in t.items() if it.requires_grad}


def check(case, target, seed=0, gradients=True, **options):
    graph, _ = build(case, inputs_of(case, seed), gradients)
    program = support.compile_with(graph, target, **options)
    for call in case.calls(seed):
        arrays = inputs_of(call, seed)
        expected = rf.reference(graph, inputs := fed(call, arrays))
        if case.in_pytorch:
            theirs = pytorch(call, arrays)
            for name, array in expected.items():
                support.assert_close(array, theirs[name], 1e-10)
        for name, actual in support.run(program, inputs).items():
            error = support.relative_error(actual, expected[name])
            assert error <= TOLERANCES[case.dtype], (name, error, call)
    return program
