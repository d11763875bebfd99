"""PyTorch at its best settings, timed as rockfuse times itself: graph replays, back to back."""

from __future__ import annotations

import json
import shutil
import statistics
import subprocess
import sys
import tempfile
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

import rockfuse as rf
from rockfuse import api
from rockfuse.build import settings
from rockfuse.build.compilation import Source
from rockfuse.build.options import Options
from rockfuse_runtime import binding
from rockfuse_runtime.alternatives import Situation
from rockfuse_runtime.program import Kernel

REPEATS = 10


def prepare() -> str:
    """The name of the vendor's library, which picks its fastest algorithm. f32 is true f32."""
    if not torch.cuda.is_available():
        sys.exit("error: the benchmark needs a GPU, and a build of PyTorch that sees it")
    torch.backends.cudnn.benchmark = True
    torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = False
    library = "MIOpen" if torch.version.hip else "cuDNN"
    version = torch.backends.cudnn.version()
    print(f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}, {library} {version}")
    return library


def seconds(function: Callable[[], object], repeats: int = REPEATS, rounds: int = 5) -> float:
    warm_up = torch.cuda.Stream()
    warm_up.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(warm_up):
        for _ in range(3):
            function()
    torch.cuda.synchronize()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for _ in range(repeats):
            function()
    events = [torch.cuda.Event(enable_timing=True) for _ in range(rounds + 1)]
    for event in events:
        graph.replay()
        event.record()
    torch.cuda.synchronize()
    return (
        statistics.median(map(torch.cuda.Event.elapsed_time, events, events[1:])) / 1000 / repeats
    )


def inductor(module: torch.nn.Module, *, dynamic: bool = False) -> Callable[..., torch.Tensor]:
    """With frozen weights, which lets it fold batch norms. Call it under `torch.no_grad`."""
    import torch._inductor.config

    torch._inductor.config.freezing = True
    return torch.compile(module, dynamic=dynamic)


def print_launches(model: rf.Model, inputs: Mapping[str, torch.Tensor], repeats: int = 3) -> None:
    """The time of each kernel, the slowest first."""
    program, times = model.program, defaultdict(list)
    shapes = [tuple(inputs[port.name].shape) for port in program.inputs]
    sizes = program.typical_sizes | binding.told_sizes(program, shapes)
    call = Situation(sizes, None, lacks_room=lambda _: False)
    for step, time in zip(
        program.launches, model.time_launches(inputs, repeats=repeats), strict=True
    ):
        kernels = (program.kernels[launch.kernel] for launch in call.choose(step))
        times[" + ".join(f"{one.name} {list(one.config.values())}" for one in kernels)].append(time)
    for title, own in sorted(times.items(), key=lambda it: -sum(it[1])):
        print(f"  {sum(own) * 1e6:9.1f} us in {len(own):2} launches  {title}")


def relative_error(actual: torch.Tensor, expected: torch.Tensor) -> float:
    error = ((actual.to(expected.dtype) - expected).norm() / (expected.norm() or 1)).item()
    return error if np.isfinite(error) else np.inf


def channels_last(tensor: torch.Tensor) -> torch.Tensor:
    formats = {4: torch.channels_last, 5: torch.channels_last_3d}
    return (
        tensor.contiguous(memory_format=formats[tensor.ndim]) if tensor.ndim in formats else tensor
    )


def summarize(rows: Sequence[Mapping[str, Any]], by: str, library: str, path: Path | None) -> None:
    """Prints the mean speed for each value of the column `by`, and writes the rows to `path`."""
    speeds = defaultdict(list)
    for row in rows:
        speeds[row[by]].append(row["peer"] / row["rockfuse"])
    for name, ratios in speeds.items():
        mean = statistics.geometric_mean(ratios)
        print(f"{name}: geometric mean {mean:.2f} of {library}'s speed, lowest {min(ratios):.2f}")
    if path:
        path.write_text(json.dumps(rows, indent=1))


def compile_all(graphs: Iterable[rf.Graph], **choices: Any) -> list[rf.Program]:
    """`choices` are fields of `Options`, which `rf.compile` keeps to itself."""
    options = Options(api.resolve_target(None), **choices)

    def compiled(graph: rf.Graph) -> rf.Program:
        return assembled(api.build(Source.of(graph), options, None))

    with ThreadPoolExecutor(settings.workers()) as threads:
        return list(threads.map(compiled, graphs))


def start_workers() -> None:
    """So that the first compile that is timed does not pay for their start."""
    graph = rf.Graph()
    for length in range(1, 4 * settings.workers()):
        graph.output(f"y{length}", graph.input(f"x{length}", (length,)).exp())
    rf.compile(graph)


def assembled(program: rf.Program) -> rf.Program:
    """Compiles PTX in parallel, as NVIDIA's driver would at load. It saves only waiting."""
    if not program.target.startswith("sm_") or not shutil.which("ptxas"):
        return program

    def assemble(kernel: Kernel) -> Kernel:
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "kernel.ptx").write_bytes(kernel.code_object)
            command = ["ptxas", f"-arch={program.target}a", "kernel.ptx", "-o", "kernel.cubin"]
            subprocess.run(command, cwd=folder, check=True, capture_output=True)
            return replace(kernel, code_object=Path(folder, "kernel.cubin").read_bytes())

    with ThreadPoolExecutor() as threads:
        return replace(program, kernels=tuple(threads.map(assemble, program.kernels)))
