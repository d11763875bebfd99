"""Times a ResNet-50 training step (f16 autocast, SGD with momentum) beside PyTorch."""

from __future__ import annotations

import argparse
import statistics
import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch
import torch.nn.functional as F

import peer
import rockfuse as rf

sys.path.append(str(Path(__file__).parents[1] / "examples"))
import resnet

SGD = {"lr": 0.01, "momentum": 0.9}
# The scale of the gradient check, which needs one at which neither side overflows.
LOSS_SCALE = 1024.0
Tensors = dict[str, torch.Tensor]


def build(weights: resnet.Weights, batch: int) -> rf.Graph:
    g = rf.Graph()
    image = g.input("image", (batch, 3, 224, 224), "float32", "nhwc")
    parameters = {name: g.parameter(name, array) for name, array in weights.items()}
    with rf.autocast("float16"):
        logits = resnet.forward(rf, image, parameters, training=True)
        loss = rf.cross_entropy(logits, g.input("labels", (batch,), "int64"))
    rf.optim.sgd(loss, **SGD)
    g.output("loss", loss)
    return g


def on_gpu(weights: resnet.Weights, dtype: torch.dtype = torch.float32) -> Tensors:
    return {
        name: peer.channels_last(torch.tensor(array, dtype=dtype, device="cuda")).requires_grad_(
            "running" not in name
        )
        for name, array in weights.items()
    }


def loss_of(image: torch.Tensor, labels: torch.Tensor, parameters: Tensors) -> torch.Tensor:
    with torch.autocast("cuda", torch.float16, enabled=image.dtype != torch.float64):
        return F.cross_entropy(resnet.forward(F, image, parameters, training=True), labels)


def gradients(inputs: Tensors, weights: resnet.Weights, dtype: torch.dtype) -> Tensors:
    parameters = on_gpu(weights, dtype)
    # As `deterministic`, the untuned algorithms are not kept for the calls that are timed.
    with torch.backends.cudnn.flags(enabled=True, deterministic=True, allow_tf32=False):
        (loss_of(inputs["image"].to(dtype), inputs["labels"], parameters) * LOSS_SCALE).backward()
    return {name: it.grad / LOSS_SCALE for name, it in parameters.items() if it.requires_grad}


def check(model: rf.Model, inputs: Tensors, exact: Tensors, theirs: Tensors) -> None:
    """After the first step, the momentum is the gradient."""
    model.load_state_dict({"optim.loss_scale": LOSS_SCALE}, strict=False)
    model.run(inputs)
    state = model.state_dict()
    ours = {name: torch.tensor(state[f"optim.momentum.{name}"], device="cuda") for name in exact}

    def joined(tensors: Tensors) -> torch.Tensor:
        return torch.cat([it.flatten() for it in tensors.values()])

    errors = [peer.relative_error(joined(it), joined(exact)) for it in (ours, theirs)]
    worst = max(
        peer.relative_error(ours[name], it) / peer.relative_error(theirs[name], it)
        for name, it in exact.items()
    )
    print(
        f"gradient error against float64: rockfuse {errors[0]:.2e}, PyTorch autocast "
        f"{errors[1]:.2e}; the worst tensor has {worst:.2f} times PyTorch's error"
    )
    if not errors[0] <= 2 * errors[1]:
        sys.exit("error: wrong gradients")


def step_seconds(step: Callable[[], object]) -> float:
    """Steps run back to back, as in a training loop."""
    events = [torch.cuda.Event(enable_timing=True) for _ in range(16)]
    for event in events:
        step()
        event.record()
    torch.cuda.synchronize()
    return statistics.median(map(torch.cuda.Event.elapsed_time, events[5:], events[6:])) / 1000


def time_pytorch(
    loss: Callable[..., torch.Tensor], inputs: Tensors, weights: resnet.Weights
) -> tuple[float, int]:
    """The seconds of a step, in a loop or in a graph, and its peak memory once it has settled."""
    parameters, scaler = on_gpu(weights), torch.amp.GradScaler()
    trained = [it for it in parameters.values() if it.requires_grad]
    optimizer = torch.optim.SGD(trained, **SGD, fused=True)

    def step() -> None:
        optimizer.zero_grad()
        scaler.scale(loss(inputs["image"], inputs["labels"], parameters)).backward()
        scaler.step(optimizer)
        scaler.update()

    seconds = step_seconds(step)
    torch.cuda.reset_peak_memory_stats()
    step()
    memory = torch.cuda.max_memory_allocated()
    return min(seconds, peer.seconds(step, repeats=1)), memory


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--batch", type=int, default=128)
    parser.add_argument("--kernels", action="store_true", help="also time each kernel")
    parser.add_argument("--compile", action="store_true", help="also time torch.compile")
    args = parser.parse_args()
    peer.prepare()
    weights = resnet.seeded(50)
    image = peer.channels_last(torch.randn(args.batch, 3, 224, 224, device="cuda"))
    inputs = {"image": image, "labels": torch.randint(1000, (args.batch,), device="cuda")}

    with ThreadPoolExecutor() as threads:
        compiled = threads.submit(lambda: peer.assembled(rf.compile(build(weights, args.batch))))
        expected = [gradients(inputs, weights, it) for it in (torch.float64, torch.float32)]
    torch.cuda.empty_cache()
    program = compiled.result()
    model = rf.load(program)
    check(model, inputs, *expected)
    del expected

    ours = step_seconds(lambda: model.run(inputs))
    stored = [*program.weights.values(), *inputs.values()]
    memory = program.workspace_bytes + sum(it.nbytes for it in stored)
    print(f"rockfuse: {ours * 1e3:.2f} ms, {memory / 1e9:.2f} GB, {len(program.launches)} launches")
    if args.kernels:
        peer.print_launches(model, inputs)
    peers = {"eager": loss_of} | ({"torch.compile": torch.compile(loss_of)} if args.compile else {})
    for name, loss in peers.items():
        theirs, memory = time_pytorch(loss, inputs, weights)
        print(
            f"{name}: {theirs * 1e3:.2f} ms, {memory / 1e9:.2f} GB; "
            f"rockfuse is {theirs / ours:.2f} times as fast"
        )


if __name__ == "__main__":
    main()
