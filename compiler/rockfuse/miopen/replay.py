"""Builds, verifies and times one direction of a driver line."""

from __future__ import annotations

from dataclasses import dataclass

from rockfuse.build import compilation
from rockfuse.build.compilation import Source
from rockfuse.build.options import Options
from rockfuse.graph.graph import Graph
from rockfuse.miopen.jobs import Job
from rockfuse.miopen.tasks import Task
from rockfuse.tuning import search
from rockfuse.verification import sample_data
from rockfuse_runtime import Device, Model, Program, dtypes
from rockfuse_runtime.dtypes import Array

# A timed call is repeated less often than asked if that would take longer than this.
_SECONDS_PER_ROUND = 0.2


@dataclass
class Result:
    """What did not happen is None: `seconds` comes only from a GPU."""

    direction: str
    solver: str
    kernels: int
    spilled_registers: int | None
    passed: bool | None = None
    error: float | None = None
    sampled_points: int | None = None
    seconds: float | None = None
    tflops: float | None = None
    # The inputs and the outputs, each moved once.
    gb_per_second: float | None = None


def tune(job: Job, target: str, device: Device | None, limits: search.Limits) -> None:
    options = Options(target, **job.problem.options())
    for task in job.problem.tasks():
        list(search.tune(Source.of(task.graph), options, device, job.database, limits))


def build(job: Job, graph: Graph, target: str) -> Program:
    options = Options(target, **job.problem.options())
    return compilation.build(Source.of(graph), options, job.database.choices(target))


def replay(job: Job, task: Task, program: Program, device: Device | None) -> Result:
    """Without a device, it only describes the program."""
    spills = [kernel.resources.spilled_registers for kernel in program.kernels]
    launched = [program.kernels[launch.kernel] for launch in program.launches]
    result = Result(
        task.direction,
        next(filter(None, (kernel.solver for kernel in reversed(launched))), task.algorithm),
        len(program.launches),
        None if None in spills else sum(filter(None, spills)),
    )
    if device is None:
        return result
    model = Model(program, device)
    inputs = sample_data.random_inputs(program, exact_in_bf16=_drops_bits(job, program))
    if task.prepare is not None:
        task.prepare(inputs)
    placed = {
        port.name: sample_data.place(device, port, inputs[port.name]) for port in program.inputs
    }
    outputs = model.run(placed, out=sample_data.poisoned_outputs(device, program))
    if job.verify:
        fetched: dict[str, Array] = {name: array.numpy() for name, array in outputs.items()}
        verdict = task.verify(inputs, fetched)
        result.passed, result.error, result.sampled_points = (
            verdict.passed,
            verdict.error,
            verdict.points,
        )
    del outputs
    if device.kind != "sim" and program.launches and job.iterations:
        once = model.time(placed, repeats=1)
        repeats = min(job.iterations, int(_SECONDS_PER_ROUND / once))
        result.seconds = model.time(placed, repeats=repeats) if repeats > 1 else once
        result.tflops = 2 * task.multiply_adds / result.seconds / 1e12
        result.gb_per_second = port_bytes(program) / result.seconds / 1e9
    device.trim()
    return result


def port_bytes(program: Program) -> int:
    return sum(port.nbytes(program.typical_sizes) for port in (*program.inputs, *program.outputs))


def _drops_bits(job: Job, program: Program) -> bool:
    """FP16 ALT and TF32 drop an operand's last bits. Data without them keeps the check tight."""
    if job.problem.options().get("allow_tf32"):
        return True
    halves = any(port.dtype == dtypes.FLOAT16.name for port in program.inputs)
    return halves and any(launch.alt_kernel is not None for launch in program.launches)
