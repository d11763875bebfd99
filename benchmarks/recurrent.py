"""Times recurrent networks beside the vendor's library, on checked results.

python benchmarks/recurrent.py benchmarks/workloads/large_rnn.txt --dtype float32

Training is the forward pass and the gradients of the input and of all weights.
"""

from __future__ import annotations

import argparse
import ast
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch

import peer
import rockfuse as rf
from rockfuse.miopen import jobs, lines
from rockfuse.miopen.rnn_problem import RnnProblem
from rockfuse.tiling.recurrence import RnnConfig
from rockfuse_runtime.program import resolve

# Against PyTorch's own f32 result on the same operands.
LIMITS = {"float32": 1e-4, "float16": 5e-3}
Tensors = dict[str, torch.Tensor]


def build(
    problem: RnnProblem, dtype: str, training: bool, open_steps: bool = False, **options: object
) -> rf.Graph:
    g = rf.Graph()
    steps, batch = problem.tokens
    x = g.input("x", (rf.Dim("steps", steps) if open_steps else steps, batch, problem.width), dtype)
    weights = {name: g.input(name, shape, dtype) for name, shape in problem.weight_shapes.items()}
    layer = {"lstm": rf.lstm, "gru": rf.gru}.get(
        problem.cell, partial(rf.rnn, nonlinearity=problem.cell)
    )
    g.output("y", y := layer(x, weights, **options)[0])
    if training:
        gradients = rf.grad(y, [x, *weights.values()], g.input("dy", y.shape, dtype))
        for name, gradient in zip(["x", *weights], gradients, strict=True):
            g.output(f"d{name}", gradient)
    return g


def module_of(problem: RnnProblem) -> torch.nn.RNNBase:
    kind = {"lstm": torch.nn.LSTM, "gru": torch.nn.GRU}.get(
        problem.cell, partial(torch.nn.RNN, nonlinearity=problem.cell)
    )
    sizes = (problem.width, problem.hidden, problem.layers)
    return kind(*sizes, bias=problem.bias, bidirectional=problem.bidirectional, device="cuda")


def pytorch(
    module: torch.nn.RNNBase, x: torch.Tensor, dy: torch.Tensor | None
) -> Callable[[], Tensors]:
    wanted = {"x": x.detach().requires_grad_(), **dict(module.named_parameters())}

    def run() -> Tensors:
        with torch.set_grad_enabled(dy is not None):
            y = module.train(dy is not None)(wanted["x"])[0]
        gradients = () if dy is None else torch.autograd.grad(y, list(wanted.values()), dy)
        return {
            "y": y.detach(),
            **{f"d{name}": it for name, it in zip(wanted, gradients, strict=False)},
        }

    return run


def measure(problem: RnnProblem, dtype: str, model: rf.Model, kernels: bool) -> dict[str, float]:
    low, program = getattr(torch, dtype), model.program
    module = module_of(problem).to(low).float()
    ports = (it for it in program.inputs if it.name in ("x", "dy"))
    data = {
        it.name: torch.randn(resolve(it.shape, program.symbols), device="cuda", dtype=low)
        for it in ports
    }
    if "dy" in data:
        data["dy"] /= 16  # a sum over a million tokens must fit in float16
    expected = pytorch(module, data["x"].float(), data["dy"].float() if "dy" in data else None)()
    inputs = data | {name: it.detach().to(low).clone() for name, it in module.named_parameters()}
    out = {
        name: torch.full(it.shape, torch.nan, dtype=low, device="cuda")
        for name, it in expected.items()
    }
    model.run(inputs, out=out)
    error = max(peer.relative_error(out[name], it) for name, it in expected.items())
    if error > LIMITS[dtype]:
        raise ArithmeticError(f"wrong result: relative error {error:.1e}")
    repeats = peer.REPEATS if problem.multiply_adds < 1 << 32 else 1
    ours = model.time(inputs, repeats=repeats)
    if kernels:
        peer.print_launches(model, inputs, repeats)
    memory = program.workspace_bytes + sum(it.nbytes for it in (*inputs.values(), *out.values()))
    del expected, out
    theirs = pytorch(module.to(low), data["x"], data.get("dy"))
    torch.cuda.reset_peak_memory_stats()
    theirs()
    peak = torch.cuda.max_memory_allocated()
    torch.cuda.empty_cache()
    return {
        "rockfuse": ours,
        "peer": peer.seconds(theirs, repeats, rounds=3),
        "error": error,
        "bytes": memory,
        "peer_bytes": peak,
    }


def setting(text: str) -> tuple[str, object]:
    field, _, value = text.partition("=")
    if field not in RnnConfig.__dataclass_fields__:
        raise argparse.ArgumentTypeError(f"an RnnConfig has no field {field!r}")
    return field, value if field == "strategy" else ast.literal_eval(value)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("workload", type=Path, help="a file of MIOpenDriver rnn lines")
    parser.add_argument("--dtype", choices=LIMITS, default="float16")
    parser.add_argument("--recompute", action="store_true", help="do not store the gates")
    parser.add_argument("--open-steps", action="store_true", help="compile the steps as a Dim")
    parser.add_argument(
        "--fuse-inputs",
        choices=("auto", "always", "never"),
        default="auto",
        help="form the input product in the recurrence; always means wherever its weights fit",
    )
    parser.add_argument(
        "--fuse-sums",
        choices=("auto", "always", "never"),
        default="auto",
        help="sum the bias gradients over time in the backward recurrence",
    )
    parser.add_argument(
        "--config",
        type=setting,
        action="append",
        default=[],
        metavar="FIELD=VALUE",
        help="what every recurrence's config must have, such as polls=False or split_k=2",
    )
    parser.add_argument("--kernels", action="store_true", help="also time each launch")
    parser.add_argument("--json", type=Path, help="write every row here too")
    args = parser.parse_args()
    library, cases = peer.prepare(), []
    for line in lines.commands(lines.decode(args.workload.read_bytes())):
        problem = jobs.read(line).problem
        modes = ("inference", "training")[: 1 + (len(problem.directions) > 1)]
        cases += [(" ".join(line.arguments), problem, mode) for mode in modes]

    graphs = (
        build(problem, args.dtype, mode == "training", args.open_steps, recompute=args.recompute)
        for _, problem, mode in cases
    )
    programs = peer.compile_all(
        graphs,
        fuse_rnn_inputs=args.fuse_inputs,
        sum_in_recurrences=args.fuse_sums,
        rnn_config=tuple(args.config),
    )
    rows = []
    print(
        f"{'':9} {'rockfuse us':>11} {library + ' us':>10} {'speed':>6} "
        f"{'GB':>6} {'peer GB':>7}  problem"
    )
    for (text, problem, mode), program in zip(cases, programs, strict=True):
        model = rf.load(program)
        row, device = measure(problem, args.dtype, model, args.kernels), model.device
        del model
        device.trim()
        rows.append({"problem": text, "mode": mode, **row})
        speed = row["peer"] / row["rockfuse"]
        print(
            f"{mode:9} {row['rockfuse'] * 1e6:11.1f} {row['peer'] * 1e6:10.1f} "
            f"{speed:6.2f} {row['bytes'] / 1e9:6.2f} {row['peer_bytes'] / 1e9:7.2f}"
            f"  {text}"
        )
    peer.summarize(rows, "mode", library, args.json)
    return 0


if __name__ == "__main__":
    sys.exit(main())
