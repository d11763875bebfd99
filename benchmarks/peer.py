"""PyTorch at its best settings, timed as rockfuse times itself: graph replays, back to back."""

from __future__ import annotations

import statistics
import sys
from collections.abc import Callable

import numpy as np
import torch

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


def relative_error(actual: torch.Tensor, expected: torch.Tensor) -> float:
    error = ((actual.to(expected.dtype) - expected).norm() / expected.norm()).item()
    return error if np.isfinite(error) else np.inf


def channels_last(tensor: torch.Tensor) -> torch.Tensor:
    formats = {4: torch.channels_last, 5: torch.channels_last_3d}
    return (
        tensor.contiguous(memory_format=formats[tensor.ndim]) if tensor.ndim in formats else tensor
    )
