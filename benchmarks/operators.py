"""Times single ops beside PyTorch, eager and compiled by Inductor, on checked results.

python benchmarks/operators.py --only softmax "embedding gradient"
"""

from __future__ import annotations

import argparse
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F

import peer
import rockfuse as rf

# Against PyTorch's result in float64.
LIMITS = {torch.float32: 1e-5, torch.float16: 1e-3}

Tensors = Sequence[torch.Tensor]


@dataclass(frozen=True)
class Case:
    """`function` takes `rockfuse` or `torch.nn.functional`, and then the operands.

    With `gradients`, the last operand is the gradient of its result, and the results are those of
    the other float operands. Either side may skip what it does not need of the forward pass.
    """

    name: str
    function: Callable[..., Any]
    operands: Callable[[], Tensors]
    gradients: bool = False
    # What eager PyTorch runs instead, where it has the gradient as one op.
    eager: Callable[..., Any] | None = None

    def graph(self, operands: Tensors) -> rf.Graph:
        g = rf.Graph()
        xs = [
            g.input(f"x{number}", x.shape, str(x.dtype).removeprefix("torch."), _layout(x))
            for number, x in enumerate(operands)
        ]
        if self.gradients:
            real = [x for x, it in zip(xs[:-1], operands, strict=False) if it.is_floating_point()]
            results = rf.grad(self.function(rf, *xs[:-1]), real, xs[-1])
        else:
            results = [self.function(rf, *xs)]
        for number, result in enumerate(results):
            g.output(f"y{number}", result, _layout(operands[0]) if result.ndim == 4 else None)
        return g

    def pytorch(self, *operands: torch.Tensor) -> Tensors:
        if not self.gradients:
            return [self.function(F, *operands)]
        *xs, dy = operands
        integers = [x for x in xs if not x.is_floating_point()]
        real = [x for x in xs if x.is_floating_point()]
        return torch.func.vjp(lambda *real: self.function(F, *real, *integers), *real)[1](dy)


def _layout(x: torch.Tensor) -> str | None:
    return None if x.is_contiguous() else "nhwc"


def normal(*shape: int, dtype: torch.dtype = torch.float16) -> torch.Tensor:
    return torch.randn(shape, device="cuda", dtype=dtype)


def uniform(count: int, length: int) -> torch.Tensor:
    return torch.randint(count, (length,), device="cuda")


def _embedding(name: str, dtype: torch.dtype, distinct: int = 50000) -> Case:
    return Case(
        f"embedding gradient, 50000x768, 8192 tokens, {name}",
        lambda ops, table, tokens: ops.embedding(tokens, table),
        lambda: [
            normal(50000, 768, dtype=dtype),
            uniform(distinct, 8192),
            normal(8192, 768, dtype=dtype),
        ],
        gradients=True,
        eager=lambda table, tokens, dy: torch.ops.aten.embedding_dense_backward(
            dy, tokens, len(table), -1, False
        ),
    )


def _scatter_add(count: int) -> Case:
    return Case(
        f"scatter_add, 2^22 terms into {count}, f32",
        lambda ops, x, index, terms: x.scatter_add(0, index, terms),
        lambda: [normal(count).float(), uniform(count, 1 << 22), normal(1 << 22).float()],
    )


def _rms_norm(ops: Any, x: Any, weight: Any) -> Any:
    """As language models write it."""
    wide = x.float()
    return (wide * (wide.square().mean(-1, keepdim=True) + 1e-6).rsqrt()).to(x.dtype) * weight


def _rows(name: str, function: Callable[..., Any], vectors: int) -> list[Case]:
    def operands() -> list[torch.Tensor]:
        return [normal(32768, 1024), *(normal(1024) for _ in range(vectors))]

    def with_gradient() -> list[torch.Tensor]:
        return [*operands(), normal(32768, 1024)]

    return [
        Case(f"{name}, 32768x1024, f16", function, operands),
        Case(f"{name} gradient, 32768x1024, f16", function, with_gradient, gradients=True),
    ]


_ADAPTIVE = Case(
    "adaptive pooling, 64x256x60x60 to 7, f16 NCHW",
    lambda ops, x: ops.adaptive_avg_pool2d(x, 7),
    lambda: [normal(64, 256, 60, 60)],
)
CASES = [
    _embedding("f32", torch.float32),
    _embedding("f16", torch.float16),
    _embedding("f32, all equal", torch.float32, distinct=1),
    _scatter_add(1 << 20),
    _scatter_add(100),
    Case(
        "index_put, 8192 rows of 50000x768, f16",
        lambda ops, x, rows, values: x.index_put((rows,), values),
        lambda: [
            normal(50000, 768),
            torch.randperm(50000, device="cuda")[:8192],
            normal(8192, 768),
        ],
    ),
    Case(
        "max pooling gradient, 3x3 by 2, 128x64x112x112, f16 NCHW",
        lambda ops, x: ops.max_pool2d(x, 3, 2, 1),
        lambda: [normal(128, 64, 112, 112), normal(128, 64, 56, 56)],
        gradients=True,
    ),
    Case(
        "max pooling gradient, 2x2, 64x128x112x112, f32 NCHW",
        lambda ops, x: ops.max_pool2d(x, 2),
        lambda: [normal(64, 128, 112, 112).float(), normal(64, 128, 56, 56).float()],
        gradients=True,
    ),
    _ADAPTIVE,
    replace(
        _ADAPTIVE,
        name=_ADAPTIVE.name.replace("NCHW", "NHWC"),
        operands=lambda: [peer.channels_last(normal(64, 256, 60, 60))],
    ),
    replace(
        _ADAPTIVE,
        name=_ADAPTIVE.name.replace(",", " gradient,", 1),
        operands=lambda: [normal(64, 256, 60, 60), normal(64, 256, 7, 7)],
        gradients=True,
        eager=lambda x, dy: torch.ops.aten._adaptive_avg_pool2d_backward(dy, x),
    ),
    Case(
        "adaptive pooling, 32x3x256x256 to 51, f32 NCHW",
        lambda ops, x: ops.adaptive_avg_pool2d(x, 51),
        lambda: [normal(32, 3, 256, 256).float()],
    ),
    *_rows("softmax", lambda ops, x: ops.softmax(x, -1), 0),
    *_rows("layer norm", lambda ops, x, w, b: ops.layer_norm(x, (1024,), w, b), 2),
    *_rows("RMS norm", _rms_norm, 1),
]


def checked_timers(case: Case, *, deterministic: bool = True) -> dict[str, Callable[[], float]]:
    """For each side, once it is compiled and ours is checked."""
    operands = case.operands()
    model = rf.load(peer.assembled(rf.compile(case.graph(operands), deterministic=deterministic)))
    inputs = {f"x{number}": x for number, x in enumerate(operands)}
    exact = case.pytorch(*(x.double() if x.is_floating_point() else x for x in operands))
    dtype = operands[0].dtype
    out = {f"y{n}": torch.full_like(it, torch.nan, dtype=dtype) for n, it in enumerate(exact)}
    model.run(inputs, out=out)
    if (error := max(map(peer.relative_error, out.values(), exact))) > LIMITS[dtype]:
        raise ArithmeticError(f"{case.name}: wrong result: relative error {error:.1e}")

    torch.compiler.reset()
    compiled, eager = torch.compile(case.pytorch, dynamic=False), case.eager or case.pytorch
    compiled(*operands)
    return {
        "rockfuse": lambda: model.time(inputs, repeats=peer.REPEATS),
        "eager": lambda: peer.seconds(lambda: eager(*operands)),
        "inductor": lambda: peer.seconds(lambda: compiled(*operands)),
    }


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--only", nargs="+", default=[""], help="the rows whose names have these")
    parser.add_argument("--atomics", action="store_true", help="compile with deterministic=False")
    parser.add_argument("--json", type=Path, help="write every row here too")
    args = parser.parse_args()
    peer.prepare()

    rows = []
    print(f"{'rockfuse us':>11} {'eager us':>10} {'Inductor us':>11} {'speed':>6}  op")
    for case in CASES:
        if any(word in case.name for word in args.only):
            timers = checked_timers(case, deterministic=not args.atomics)
            times = {side: timer() for side, timer in timers.items()}
            ours, eager, inductor = (seconds * 1e6 for seconds in times.values())
            speed = min(eager, inductor) / ours
            print(f"{ours:11.1f} {eager:10.1f} {inductor:11.1f} {speed:6.2f}  {case.name}")
            best = min(times["eager"], times["inductor"])
            rows.append(
                {"op": case.name.partition(",")[0], "case": case.name, "peer": best, **times}
            )
    peer.summarize(rows, "op", "PyTorch", args.json)
    return 0


if __name__ == "__main__":
    sys.exit(main())
