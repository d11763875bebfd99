"""Times one program with open sizes beside programs that were compiled for each size.

All are f16 at a batch of 1, and come from one ONNX export. Inductor gets channels last, and the
vendor library's untuned algorithms, since tuning would stall it for seconds at each new size.
"""

from __future__ import annotations

import argparse
import copy
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch

import imported
import networks
import peer
import rockfuse as rf

# Against the same model in f32.
LIMIT = 2e-2


@dataclass(frozen=True)
class Case:
    """`sizes` are those of the input's open axes. A VAE's image has 8 times as many pixels."""

    model: Callable[[], torch.nn.Module]
    channels: int
    dims: tuple[rf.Dim, ...]
    sizes: list[tuple[int, ...]]

    @property
    def typical(self) -> tuple[int, ...]:
        return tuple(dim.typical for dim in self.dims)


def resnet50() -> torch.nn.Module:
    return imported.seeded("resnet50", torch.randn(8, 3, 224, 224, device="cuda"))


def image_dims(bound: int, typical: int) -> tuple[rf.Dim, ...]:
    return tuple(rf.Dim(name, bound, typical=typical) for name in ("height", "width"))


VAE_SIDES = (32, 37, 45, 53, 64, 75, 88, 96, 111, 128)
FRAMES = (50, 73, 100, 149, 211, 300, 417, 555, 768, 1000)
RESNET_SIDES = (160, 193, 224, 256, 299, 333, 384, 451, 512, 640)
CASES = {
    "vae": Case(networks.VaeDecoder, 4, image_dims(2048, 64), [(n, n) for n in VAE_SIDES]),
    "vocoder": Case(
        networks.Vocoder, 80, (rf.Dim("frames", 1 << 16, typical=300),), [(n,) for n in FRAMES]
    ),
    "resnet50": Case(resnet50, 3, image_dims(16384, 299), [(n, n) for n in RESNET_SIDES]),
}


def example(case: Case, sizes: tuple[int, ...]) -> torch.Tensor:
    return torch.randn(1, case.channels, *sizes, device="cuda").half()


def export(case: Case, model: torch.nn.Module, path: Path) -> None:
    axes = {"x": {axis: dim.name for axis, dim in enumerate(case.dims, 2)}}
    given = (example(case, case.sizes[0]),)
    torch.onnx.export(
        model, given, path, dynamo=False, input_names=["x"], output_names=["y"], dynamic_axes=axes
    )


def compiled(case: Case, path: Path, sizes: tuple[int | rf.Dim, ...]) -> tuple[rf.Program, float]:
    """And the seconds that the compiler took."""
    graph = rf.from_onnx(path, {"x": (1, case.channels, *sizes)})
    start = time.perf_counter()
    program = rf.compile(graph)
    seconds = time.perf_counter() - start
    return peer.assembled(program), seconds


def call_seconds(model: rf.Model, x: torch.Tensor) -> float:
    """By the wall clock."""
    torch.cuda.synchronize()
    start = time.perf_counter()
    model(x=x)
    torch.cuda.synchronize()
    return time.perf_counter() - start


def checked_seconds(model: rf.Model, x: torch.Tensor, expected: torch.Tensor) -> float:
    if (error := peer.relative_error(torch.from_dlpack(model(x=x)["y"]), expected)) > LIMIT:
        sys.exit(f"error: wrong result at {tuple(x.shape)}: relative error {error:.1e}")
    return model.time({"x": x}, repeats=3)


def measure(name: str, folder: Path, args: argparse.Namespace) -> None:
    case, path = CASES[name], folder / f"{name}.onnx"
    torch.manual_seed(0)
    exact = case.model().cuda().eval()
    half = copy.deepcopy(exact).half()
    export(case, half, path)
    one_static, static_seconds = compiled(case, path, case.typical)
    program, open_seconds = compiled(case, path, case.dims)
    print(
        f"{name}: {len(program.kernels)} kernels in {open_seconds:.1f} s; one static program has "
        f"{len(one_static.kernels)} in {static_seconds:.1f} s"
    )
    inductor = None
    with ThreadPoolExecutor(len(case.sizes)) as threads:
        statics = threads.map(partial(compiled, case, path), case.sizes[:: args.every])
        if args.compile:
            inductor = peer.inductor(half.to(memory_format=torch.channels_last), dynamic=True)
            inductor(peer.channels_last(example(case, case.sizes[1])))

    model, speeds, against_peer = rf.load(program), [], []
    print("  size      open us  static us  speed  first call +ms  workspace  Inductor us")
    for sizes, (static, _) in zip(case.sizes[:: args.every], statics, strict=True):
        x = example(case, sizes)
        first, *later = (call_seconds(model, x) for _ in range(5))
        expected = exact(x.float())
        both = (model, rf.load(static))
        ours, theirs = (checked_seconds(each, x, expected) for each in both)
        speeds.append(theirs / ours)
        memory = program.workspace_at(**{d.name: n for d, n in zip(case.dims, sizes, strict=True)})
        row = (
            f"  {sizes[0]:4} {ours * 1e6:12.0f} {theirs * 1e6:10.0f} {theirs / ours:6.2f} "
            f"{(first - min(later)) * 1e3:15.1f} {memory / static.workspace_bytes:10.2f}"
        )
        if inductor is not None:
            against_peer.append(
                peer.seconds(partial(inductor, peer.channels_last(x)), repeats=2) / ours
            )
            row += f" {against_peer[-1] * ours * 1e6:12.0f}"
        print(row)
        if args.kernels and sizes in (case.sizes[0], case.sizes[:: args.every][-1]):
            for each in both:
                print("   open:" if each is model else "   static:")
                peer.print_launches(each, {"x": x})
    print(f"  geometric mean {statistics.geometric_mean(speeds):.2f}, lowest {min(speeds):.2f}")
    if against_peer:
        print(f"  {statistics.geometric_mean(against_peer):.2f} times as fast as Inductor")


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=list(CASES), help=", ".join(CASES))
    parser.add_argument("--every", type=int, default=1, help="take only every so many sizes")
    parser.add_argument("--compile", action="store_true", help="also time Inductor, dynamic=True")
    parser.add_argument("--kernels", action="store_true", help="also time each kernel")
    args = parser.parse_args()
    peer.prepare()
    torch.backends.cudnn.benchmark = False
    peer.start_workers()
    with tempfile.TemporaryDirectory() as folder:
        for name in args.cases:
            measure(name, Path(folder), args)


if __name__ == "__main__":
    main()
