"""Seeded attentions over all the options, held against PyTorch in value and gradients.

python tests/attentions.py --count 200 --target gfx1100
"""

import argparse
import math
from dataclasses import astuple, dataclass
from random import Random

import numpy as np
import torch
import torch.nn.functional as F

import rockfuse as rf
import support
from rockfuse.hardware import chips
from rockfuse.tiling import attention as tiling
from rockfuse.verification.accuracy import relative_error
from rockfuse_runtime.layout import Layout

# Weights and their gradients are rounded to the operands' type on their way to a product.
TOLERANCES = {"float32": 4e-6, "float16": 1e-3, "bfloat16": 8e-3}
DIRECTIONS = ("forward", "query", "key_value")


@dataclass(frozen=True)
class Case:
    dtype: str = "float16"
    batch: int = 1
    key_heads: int = 1
    group: int = 1
    queries: int = 20
    keys: int = 45
    width: int = 16
    value_width: int = 16
    causal: bool = False
    # "boolean", "added", or "least": added, with the least float where the boolean one is False.
    mask: str = ""
    # For each axis of the mask, whether it is broadcast.
    shared: tuple[bool, ...] = (False,) * 4
    dropout: float = 0.0
    scale: float | None = None
    # The order of the inputs' axes in memory.
    order: tuple[int, ...] = (0, 1, 2, 3)
    # The typical value of the batch and the lengths, if these are open.
    typical: int = 0
    # Picks any config that fits, in place of the cost model's.
    config: int | None = None
    seed: int = 0


def draw(seed, longest=150):
    rng = Random(seed)
    width = rng.choice([4, 8, 20, 32, 40, 64, 72, 80, 128, 160, 256, 512])
    is_decoding, length = rng.random() < 0.15, longest if width <= 128 else longest // 3
    return Case(
        dtype=rng.choice(["float16", "float16", "bfloat16", "float32"]),
        batch=rng.choice([1, 2]),
        key_heads=rng.choice([1, 2]),
        group=rng.choice([1, 1, 2, 3]),
        queries=1 if is_decoding else rng.choice([rng.randint(2, length), length // 16 * 16]),
        keys=rng.randint(770, 900 + 4 * length) if is_decoding else rng.randint(2, length),
        width=width,
        value_width=rng.choice([width, width, 8, 36, 96]),
        causal=not is_decoding and rng.random() < 0.4,
        mask=rng.choice(["", "", "boolean", "added", "least"]),
        shared=(*(rng.random() < 0.4 for _ in range(3)), False),
        dropout=rng.choice([0.0, 0.0, 0.3]),
        scale=rng.choice([None, None, 0.05, -0.1]),
        order=rng.choice([(0, 1, 2, 3), (0, 2, 1, 3), (0, 2, 1, 3), (0, 1, 3, 2)]),
        typical=rng.choice([0, 0, 16, 2048]),
        config=rng.choice([None, seed]),
        seed=seed,
    )


def shapes_of(case, batch, queries, keys):
    heads = case.key_heads * case.group
    shapes = {
        "query": (batch, heads, queries, case.width),
        "key": (batch, case.key_heads, keys, case.width),
        "value": (batch, case.key_heads, keys, case.value_width),
        "dy": (batch, heads, queries, case.value_width),
    }
    scores = zip((batch, heads, queries, keys), case.shared, strict=True)
    return (
        shapes | {"mask": tuple(1 if shared else n for n, shared in scores)}
        if case.mask
        else shapes
    )


def data_of(case):
    shapes = shapes_of(case, case.batch, case.queries, case.keys).items()
    data = {
        name: support.random(shape, case.dtype, case.seed * 8 + number)
        for number, (name, shape) in enumerate(shapes)
    }
    if case.mask:
        added = support.random(data["mask"].shape, "float32", case.seed)
        seen = added > -0.5
        seen[..., 1::7, :] = False  # whole rows
        hidden = -math.inf if case.mask == "added" else np.finfo(np.float32).min
        added = np.where(seen, added, hidden).astype(case.dtype if case.mask == "added" else "f4")
        data["mask"] = seen if case.mask == "boolean" else added
    return data


def graph_of(case, data):
    g, sizes = rf.Graph(), (case.batch, case.queries, case.keys)
    if case.typical:
        typicals = zip("bqk", (2, case.typical, case.typical), strict=True)
        sizes = [rf.Dim(name, 2**24, typical=typical) for name, typical in typicals]
    tensors = {}
    for name, shape in shapes_of(case, *sizes).items():
        layout = Layout(case.order) if name != "mask" else None
        tensors[name] = g.input(name, shape, data[name].dtype, layout)
    dy, state = tensors.pop("dy"), g.constant(np.int64(case.seed))
    options = {"dropout_p": case.dropout, "enable_gqa": True}

    g.random_state = state
    y = rf.scaled_dot_product_attention(
        *tensors.values(), is_causal=case.causal, scale=case.scale, **options
    )
    g.output("y", y)
    reals = {name: x for name, x in tensors.items() if x.dtype != bool}
    for name, gradient in zip(reals, rf.grad(y, list(reals.values()), dy), strict=True):
        g.output(f"d {name}", gradient)
    return g


def kept_by_dropout(case):
    """With equal weights and the unit vectors as values, the output shows the mask."""
    g, heads = rf.Graph(), (case.batch, case.key_heads * case.group)
    g.random_state = g.constant(np.int64(case.seed))
    query, key = (g.constant(np.zeros((*heads, n, 1))) for n in (case.queries, case.keys))
    y = rf.scaled_dot_product_attention(
        query, key, g.constant(np.eye(case.keys)), None, case.dropout
    )
    g.output("y", y)
    return torch.tensor(rf.reference(g, {})["y"] > 0)


def expected_of(case, data):
    tensors = {name: support.to_torch(array) for name, array in data.items()}
    dy = tensors.pop("dy")
    reals = {name: x.requires_grad_() for name, x in tensors.items() if x.is_floating_point()}
    query, key, value, mask = *tensors.values(), *[None] * (not case.mask)
    if case.causal and case.mask:  # PyTorch's own takes only one of the two
        seen = torch.ones(case.queries, case.keys, dtype=torch.bool).tril()
        mask = mask & seen if case.mask == "boolean" else torch.where(seen, mask, -math.inf)
    options = {"is_causal": case.causal and not case.mask, "scale": case.scale, "enable_gqa": True}
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        if case.dropout:
            units = torch.eye(case.keys, dtype=torch.float64).expand(*key.shape[:3], -1)
            weights = F.scaled_dot_product_attention(query, key, units, mask, **options)
            weights = weights * kept_by_dropout(case) / (1 - case.dropout)
            y = weights @ value.repeat_interleave(case.group, 1)
        else:
            y = F.scaled_dot_product_attention(query, key, value, mask, **options)
    gradients = torch.autograd.grad(y, list(reals.values()), dy)
    return {"y": y.detach(), **{f"d {name}": it for name, it in zip(reals, gradients, strict=True)}}


def config_of(case, target):
    if case.config is None:
        return ()
    precision = {"float32": "f32", "float16": "f16", "bfloat16": "bf16"}[case.dtype]
    sizes = (1, case.queries, case.keys, case.width, case.value_width, 2**24)
    problems = (tiling.AttentionProblem(it, precision, *sizes, masked=True) for it in DIRECTIONS)
    first, *others = (tiling.ranked(problem, chips.find(target)) for problem in problems)
    fitting = set(first).intersection(*others)
    configs = [astuple(config) for config in first if config in fitting]
    return Random(case.config).choice(configs or [()])


def check(case, target):
    data = data_of(case)
    graph, expected = graph_of(case, data), expected_of(case, data)
    program = support.compile_with(graph, target, attention_config=config_of(case, target))
    actual, reference = support.run(program, data), rf.reference(graph, data)
    for name, wanted in expected.items():
        assert relative_error(reference[name], wanted.numpy()) < 1e-6, f"the reference's {name}"
        error = relative_error(actual[name], wanted.numpy())
        # FP16 ALT cuts gradients to bf16, which errs twice as far as rounding does.
        is_alt = chips.find(target).flushes_f16_subnormals and (case.dtype, name[0]) == (
            "float16",
            "d",
        )
        assert error < (2 * TOLERANCES["bfloat16"] if is_alt else TOLERANCES[case.dtype]), (
            f"{name} is off by {error:.2g}"
        )
    return program, actual


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--target", default="gfx942")
    parser.add_argument("--first", type=int, default=0)
    parser.add_argument("--count", type=int, default=20)
    parser.add_argument("--longest", type=int, default=150)
    arguments, failures = parser.parse_args(), 0
    torch.set_num_threads(1)
    for seed in range(arguments.first, arguments.first + arguments.count):
        case = draw(seed, arguments.longest)
        try:
            check(case, arguments.target)
        except (AssertionError, rf.Error) as error:
            failures += 1
            print(f"{case} {config_of(case, arguments.target)}: {error}", flush=True)
    print(f"{failures} of {arguments.count} failed")
    return failures > 0


if __name__ == "__main__":
    raise SystemExit(main())
