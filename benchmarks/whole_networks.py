"""Times whole networks through torch.compile, beside Inductor.

f16, channels last, as graph replays. Inductor has frozen weights in inference. A training step is
the forward and the backward pass. Results are first checked against eager PyTorch in f32.

Several processes can share a GPU through `--lock`. They compile side by side, autotune in turn,
and time alone, once none is compiling.
"""

from __future__ import annotations

import argparse
import copy
import fcntl
import statistics
import sys
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
import torch._functorch.config
import torch._inductor.config

import networks
import peer
from rockfuse import api

# As a multiple of the error of eager PyTorch in f16.
LIMIT = 2
DEVICE = "cuda"
Step = Callable[[], list[torch.Tensor]]


@dataclass(frozen=True)
class Case:
    network: Callable[[], torch.nn.Module]
    shape: tuple[int, ...]
    trains: bool = False


CASES = {
    "resnext": Case(networks.ResNeXt, (64, 3, 224, 224)),
    "unet": Case(partial(networks.UNet, channels=4), (8, 4, 128, 128), trains=True),
    "densenet": Case(networks.DenseNet, (64, 3, 224, 224)),
    "rrdb": Case(networks.RrdbUpscaler, (1, 3, 256, 256)),
    "vit": Case(networks.VisionTransformer, (64, 3, 224, 224)),
    "vae": Case(networks.VaeDecoder, (1, 4, 64, 64)),
    "vocoder": Case(networks.Vocoder, (1, 80, 1000)),
}


@contextmanager
def locked(path: Path | None, suffix: str = "", mode: int = fcntl.LOCK_EX) -> Iterator[None]:
    with ExitStack() as stack:
        if path:
            fcntl.flock(stack.enter_context(Path(f"{path}{suffix}").open("a")), mode)
        yield
        torch.cuda.synchronize()


def step_of(module: torch.nn.Module, x: torch.Tensor, dy: torch.Tensor | None) -> Step:
    """It gives the output, and with `dy` the parameters' gradients too."""
    parameters = list(module.parameters())

    def step() -> list[torch.Tensor]:
        with torch.set_grad_enabled(dy is not None):
            y = module(x)
        if dy is None:
            return [y]
        return [y.detach(), *torch.autograd.grad(y, parameters, dy)]

    return step


def with_inductor(stepper: Callable[..., Step], module: torch.nn.Module, lock: Path | None) -> Step:
    """Triton and cuDNN autotune in the first run, so the lock is taken between compile and run."""
    with ExitStack() as first_run:

        def backend(*arguments: Any) -> Callable[..., Any]:
            compiled = torch._dynamo.lookup_backend("inductor")(*arguments)
            first_run.enter_context(locked(lock, ".tuning"))
            return compiled

        first_run.enter_context(torch._inductor.config.patch(freezing=True))
        first_run.enter_context(
            torch._functorch.config.patch(force_non_lazy_backward_lowering=True)
        )
        step = stepper(torch.compile(module, backend=backend, fullgraph=True, dynamic=False))
        step()
    return step


def with_rockfuse(stepper: Callable[..., Step], module: torch.nn.Module) -> tuple[Step, list[str]]:
    """And what it leaves to PyTorch."""
    build = api.build
    step = stepper(torch.compile(module, backend="rockfuse", fullgraph=True, dynamic=False))
    with (
        patch.object(api, "build", lambda *arguments: peer.assembled(build(*arguments))),
        warnings.catch_warnings(record=True) as caught,
    ):
        warnings.simplefilter("always")
        step()
    messages = (str(warning.message) for warning in caught)
    return step, [message for message in messages if message.startswith("rockfuse leaves")]


def error_of(step: Step, expected: list[torch.Tensor]) -> float:
    """Of the output, or of all gradients as one vector if that is worse."""
    (y, *gradients), (exact_y, *exact_gradients) = step(), expected
    errors = [peer.relative_error(y, exact_y)]
    if gradients:
        joined = (torch.cat([it.flatten() for it in own]) for own in (gradients, exact_gradients))
        errors.append(peer.relative_error(*joined))
    return max(errors)


def print_kernels(step: Step) -> None:
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        step()
        torch.cuda.synchronize()
    for kernel in sorted(profile.key_averages(), key=lambda it: -it.self_device_time_total):
        if microseconds := kernel.self_device_time_total:
            print(f"  {microseconds:9.1f} us in {kernel.count:3} launches  {kernel.key[:100]}")


def prepare(case: Case, args: argparse.Namespace) -> tuple[dict[str, Step], dict[str, float]]:
    """Each side's step, and its error."""
    torch.manual_seed(0)
    x = peer.channels_last(torch.randn(case.shape, device=DEVICE).half())
    # The network that trains keeps its input's shape. Its gradients stay well inside f16's range.
    dy = torch.randn_like(x) / 64 if case.trains else None
    exact = case.network().to(DEVICE, memory_format=torch.channels_last)
    untuned = partial(torch.backends.cudnn.flags, enabled=True, benchmark=False, allow_tf32=False)
    with untuned():
        exact = networks.calibrated(exact, x).train(case.trains)
        expected = step_of(exact, x.float(), None if dy is None else dy.float())()
    module, stepper = copy.deepcopy(exact).half(), partial(step_of, x=x, dy=dy)

    # Inductor goes first, since cuDNN keeps the first algorithm that it picks for a problem.
    steps, start = {}, time.perf_counter()
    if not args.only_ours:
        steps["Inductor"] = with_inductor(stepper, module, args.lock)
        print(f"  Inductor compiled in {time.perf_counter() - start:.0f} s")
    with untuned():
        start = time.perf_counter()
        steps["rockfuse"], left = with_rockfuse(stepper, module)
        print(f"  rockfuse compiled in {time.perf_counter() - start:.0f} s")
        print(*(f"  {line}" for line in left or ["no op is left to PyTorch"]), sep="\n")
        checked = steps | {"eager": stepper(module)}
        return steps, {side: error_of(step, expected) for side, step in checked.items()}


def measure(name: str, args: argparse.Namespace) -> dict[str, float]:
    """Each side's seconds."""
    case = CASES[name]
    print(f"{name}, {'x'.join(map(str, case.shape))}{', training' * case.trains}")
    with locked(args.lock, mode=fcntl.LOCK_SH):
        steps, errors = prepare(case, args)
    if errors["rockfuse"] > LIMIT * errors["eager"]:
        sys.exit(f"error: wrong results from {name}: {errors}")
    with locked(args.lock):
        times = {side: peer.seconds(step, repeats=2) for side, step in steps.items()}
        for side, seconds in times.items():
            speed = f"  {times['Inductor'] / seconds:5.2f}" if "Inductor" in times else ""
            print(f"  {side:9} {seconds * 1e6:7.0f} us{speed}  error {errors[side]:.1e}")
        for side, step in steps.items() if args.kernels else ():
            print(f"  {side} by kernel:")
            print_kernels(step)
    return times


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("networks", nargs="*", default=list(CASES), help=", ".join(CASES))
    parser.add_argument("--only-ours", action="store_true", help="leave Inductor out")
    parser.add_argument("--kernels", action="store_true", help="also time each kernel")
    parser.add_argument("--lock", type=Path, help="a file that processes on one GPU share")
    args = parser.parse_args()
    if unknown := set(args.networks) - set(CASES):
        parser.error(f"no such network: {', '.join(sorted(unknown))}")
    sys.stdout.reconfigure(line_buffering=True)
    peer.prepare()
    speeds = []
    for name in args.networks:
        torch.compiler.reset()
        times = measure(name, args)
        if not args.only_ours:
            speeds.append(times["Inductor"] / times["rockfuse"])
    if len(speeds) > 1:
        print(f"geometric mean {statistics.geometric_mean(speeds):.2f}, lowest {min(speeds):.2f}")


if __name__ == "__main__":
    main()
