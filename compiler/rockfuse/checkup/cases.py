"""The list of cases, and how each is run against its reference."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from rockfuse.checkup import networks
from rockfuse.graph.graph import Dim, Graph
from rockfuse.graph.reference import reference
from rockfuse.miopen import jobs, lines, replay
from rockfuse.verification import sample_data
from rockfuse.verification.accuracy import relative_error, tolerance
from rockfuse_runtime import Device, DeviceArray, Model, Program, dtypes
from rockfuse_runtime.dtypes import Array
from rockfuse_runtime.program import Port, resolve

_ITERATIONS = 50


class Measurement(NamedTuple):
    """`error` is relative, by norms. `seconds` comes only from a GPU."""

    passed: bool
    error: float
    seconds: float | None = None


@dataclass(frozen=True)
class Case(ABC):
    name: str

    @abstractmethod
    def graph(self) -> Graph: ...

    def options(self) -> dict[str, Any]:
        """The fields of `Options` that the case sets."""
        return {}

    @abstractmethod
    def run(self, program: Program, device: Device) -> Measurement: ...


@dataclass(frozen=True)
class LineCase(Case):
    """A driver line with one direction, so that anyone can run it alone."""

    line: str
    timed: bool = False

    @property
    def job(self) -> jobs.Job:
        return jobs.read(next(lines.commands(self.line)))

    def graph(self) -> Graph:
        return self.job.problem.graph()

    def options(self) -> dict[str, Any]:
        return self.job.problem.options()

    def run(self, program: Program, device: Device) -> Measurement:
        job = replace(self.job, iterations=_ITERATIONS * self.timed)
        (task,) = job.problem.tasks()
        result = replay.replay(job, task, program, device)
        assert result.passed is not None and result.error is not None
        return Measurement(result.passed, result.error, result.seconds)


@dataclass(frozen=True)
class GraphCase(Case):
    """It is called once for each of `batches`, the size of its `Dim` if it has one.

    Calls of one size share their buffers, so from the second on they replay a recorded graph.
    """

    fill: Callable[[Graph], None]
    batches: tuple[int, ...] = (1,)
    own_stream: bool = False

    def graph(self) -> Graph:
        self.fill(graph := Graph())
        return graph

    def run(self, program: Program, device: Device) -> Measurement:
        graph, model, rng = self.graph(), Model(program, device), np.random.default_rng(0)
        stream = device.create_stream() if self.own_stream else 0
        buffers: dict[tuple[Port, int], DeviceArray] = {}
        state: dict[str, Array] = {}

        def placed(port: Port, batch: int, make: Callable[..., Array]) -> DeviceArray:
            array = make(resolve(port.shape, dict.fromkeys(program.symbols, batch)), port.element)
            if (port, batch) not in buffers:
                buffers[port, batch] = device.empty(array.shape, array.dtype, port.layout)
            return buffers[port, batch].write(array)

        pairs = []
        for batch in self.batches:
            inputs = {
                port.name: placed(port, batch, partial(_draw, rng)) for port in program.inputs
            }
            out = {port.name: placed(port, batch, sample_data.poison) for port in program.outputs}
            expected = reference(graph, {name: x.numpy() for name, x in inputs.items()}, state)
            model.run(inputs, out=out, stream=stream)
            pairs += [(out[name].numpy(), exact) for name, exact in expected.items()]
        parameters = model.state_dict()
        pairs += [(parameters[name], exact) for name, exact in state.items()]
        error = max(_error(*pair) for pair in pairs)
        return Measurement(error <= tolerance(node.dtype for node in graph.nodes), error)


def _draw(rng: np.random.Generator, shape: tuple[int, ...], dtype: dtypes.DType) -> Array:
    real = dtypes.is_float(dtype)
    return (
        rng.uniform(-1, 1, shape) if real else rng.integers(networks.CLASSES, size=shape)
    ).astype(dtype)


def _error(actual: Array, exact: Array) -> float:
    if dtypes.is_float(actual.dtype):
        return relative_error(actual, exact)
    return 0.0 if np.array_equal(actual, exact) else np.inf


_NHWC = "-I NHWC -f NHWC -O NHWC"
_CONV = "-n 2 -c 16 -H 9 -W 11 -k 24 -p 1 -q 1"
_IMAGE = "-n 4 -c 12 -H 13 -W 9"
# Whichever implicit GEMM the chip has for the type.
_GEMM_SOLVERS = "implicit_gemm,implicit_gemm_fma"
_DIRECTIONS = {"forward": 1, "backward data": 2, "backward weight": 4}
# Each solver's command, and its directions as a mask.
_SOLVERS = {
    "implicit_gemm": ("convfp16", 7),
    "implicit_gemm_fma": ("convfp16", 7),
    "pixel_blocks": ("convfp16", 3),
    "block_diagonal": ("convfp16 -g 4", 7),
    "direct": ("convfp16", 7),
    "naive": ("conv", 7),
    "winograd_f2x3": ("conv", 3),
    "winograd_f3x2": ("conv", 3),
    "winograd_multipass": ("conv", 4),
    "fft": ("conv", 7),
}
_LINES = {
    "conv f32": f"conv {_CONV} -F 1 -S {_GEMM_SOLVERS}",
    "conv f32, TF32 allowed": f"conv {_CONV} -F 1 -M 0 -S {_GEMM_SOLVERS}",
    "conv bf16": f"convbfp16 {_CONV} -F 1 -S {_GEMM_SOLVERS}",
    "conv int8": f"convint8 {_CONV} -F 1 -S {_GEMM_SOLVERS}",
    "conv strided backward data": f"convfp16 {_CONV} -u 2 -v 2 -F 2 {_NHWC}",
    "conv depthwise": f"convfp16 -n 2 -c 24 -H 9 -W 11 -k 24 -g 24 -p 1 -q 1 -F 1 {_NHWC}",
    "gemm": "gemmfp16 -b 2 -m 150 -n 136 -k 200 -v 1",
    "gemm split-K": "gemmfp16 -m 16 -n 24 -k 16384 -v 1",
    "epilogue: bias, batch norm, ReLU": f"CBAInferfp16 {_CONV} -J 0 -M 1",
    "batch norm": f"bnormfp16 {_IMAGE} -m 1 -s 1 -r 1 -L NHWC",
    "batch norm backward": f"bnormfp16 {_IMAGE} -m 1 -s 1 -b 1",
    "layer norm": "layernormbfp16 -n 21 -c 300 -m 1 -F 1",
    "group norm": f"groupnorm {_IMAGE} -g 3 -m 1",
    "softmax": "softmax -n 9 -c 1000 -H 1 -W 1 -F 1",
    "max pool": f"poolfp16 {_IMAGE} -u 2 -v 2 -p 1 -q 1 -F 1",
    "max pool backward": f"poolfp16 {_IMAGE} -u 2 -v 2 -p 1 -q 1 -F 2",
    "average pool": f"pool {_IMAGE} -m avg -p 1 -q 1 -F 1",
    "rnn packed GRU backward": "rnn -m gru -n 3,3,1 -k 3 -W 8 -H 16 -F 4",
}
# Each is one convolution, for which the cost model has an estimate.
# All are past the size at which a convolution is verified whole, and fit into 512 MB.
_RESNET = f"-n 64 -c 128 -H 28 -W 28 -k 128 -p 1 -q 1 {_NHWC}"
_TIMED = {
    "3x3 f16 forward": f"convfp16 {_RESNET} -F 1",
    "3x3 f16 backward data": f"convfp16 {_RESNET} -F 2",
    "3x3 f16 backward weight": f"convfp16 {_RESNET} -F 4",
    "3x3 f32 forward": f"conv {_RESNET} -F 1 -S {_GEMM_SOLVERS}",
    "3x3 int8 forward": f"convint8 {_RESNET} -F 1",
    "1x1 bf16, 4096 cubed": f"convbfp16 -n 1 -c 4096 -H 64 -W 64 -k 4096 -y 1 -x 1 {_NHWC} -F 1",
    "depthwise f16": f"convfp16 -n 32 -c 128 -H 56 -W 56 -k 128 -g 128 -p 1 -q 1 {_NHWC} -F 1",
}


def all_cases() -> Iterator[Case]:
    for solver, (command, mask) in _SOLVERS.items():
        for direction, bit in _DIRECTIONS.items():
            if mask & bit:
                yield LineCase(f"{solver} {direction}", f"{command} {_CONV} -F {bit} -S {solver}")
    yield from (LineCase(name, line) for name, line in _LINES.items())
    yield GraphCase("epilogue: residual, GELU", networks.residual_epilogue)
    yield GraphCase("prologue", networks.prologue)
    yield GraphCase("elementwise", networks.elementwise)
    yield GraphCase("integers and casts", networks.integers_and_casts)
    yield GraphCase("reductions", networks.reductions)
    yield GraphCase("split reduction", networks.long_reduction)
    yield GraphCase("gather and scatter", networks.gather_and_scatter)
    yield GraphCase("sorted and atomic scatters", networks.sorted_and_atomic_scatters)
    yield GraphCase("sort and read-back", networks.sorting_and_read_back, (1, 1, 1))
    yield GraphCase("attention", networks.attention)
    yield GraphCase("CTC loss", networks.ctc)
    for dtype in ("int8", "float8_e4m3fn", "float8_e4m3fnuz"):
        yield GraphCase(f"quantized {dtype}", partial(networks.quantized, dtype=dtype))
    # A second call shows whether the first has left its barriers and its scratch fit for use.
    for strategy in ("batch", "grid", "step"):
        yield GraphCase(f"rnn {strategy}", partial(networks.lstm, strategy=strategy), (1, 1))
    yield GraphCase("rnn grid backward", partial(networks.lstm, strategy="grid", backward=True))
    # A grid where the device has room for one, and else its step form.
    yield GraphCase("rnn wide", partial(networks.lstm, strategy="auto", hidden=320), (1, 1))
    yield GraphCase("training step", networks.training_step, (1, 1, 1))
    yield GraphCase("open batch", partial(networks.classifier, batch=Dim("batch", 9)), (9, 1, 5))
    yield GraphCase(
        "graph replay", partial(networks.classifier, batch=3), (1,) * 4, own_stream=True
    )
    yield from (LineCase(name, line, timed=True) for name, line in _TIMED.items())
