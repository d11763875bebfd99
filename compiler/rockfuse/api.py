"""Compiling a graph, and loading a program."""

from __future__ import annotations

import warnings
from functools import cache

import rockfuse_runtime
from rockfuse.build import compilation
from rockfuse.build.options import Options
from rockfuse.build.tuning_database import Database
from rockfuse.build.workers.protocol import Offer
from rockfuse.graph.graph import Graph
from rockfuse.hardware import chips
from rockfuse.tuning import search
from rockfuse_runtime import Device, Error, Model, Program, loader, soundness
from rockfuse_runtime.errors import NoDeviceError
from rockfuse_runtime.gpu import GpuDevice


def compile(
    graph: Graph,
    target: str | None = None,
    *,
    allow_tf32: bool = False,
    deterministic: bool = True,
    solver: str | None = None,
    tune: bool = False,
) -> Program:
    """Compiles for `target`, such as "gfx1100". Without one: for the best GPU, or else gfx942.

    `allow_tf32` lets f32 products round their operands to 10 bits of mantissa, on chips where that
    is faster. `deterministic=False` permits sums whose order changes from run to run. `solver`
    forces an algorithm for every convolution, by our name or MIOpen's; it may list several. `tune`
    first tries candidates for what the tuning database lacks; every compile uses what it has.
    """
    options = Options(
        resolve_target(target), bool(allow_tf32), bool(deterministic), str(solver or "")
    )
    source = compilation.Source.of(graph, solver)
    return build(source, options, "auto" if tune else None)


def build(source: compilation.Source, options: Options, tune_on: str | None) -> Program:
    if tune_on is not None:
        device = tuning_device(tune_on, options.target)
        list(search.tune(source, options, device, Database(), search.Limits()))
    program = compilation.build(source, options)
    largest = options.chip.largest_memory_gb
    if largest and (need := soundness.lack_of_memory(program, largest << 30)):
        warnings.warn(
            f"{need}, but the largest card with a {options.target} has {largest} GiB: "
            "use a smaller batch or fewer steps, or lower the bound of a Dim",
            stacklevel=3,
        )
    return program


def solvers(
    graph: Graph, target: str | None = None, *, allow_tf32: bool = False
) -> dict[str, list[Offer]]:
    """For each distinct convolution, whether each solver applies, and the reason if not."""
    options = Options(resolve_target(target), bool(allow_tf32))
    return compilation.offers(compilation.Source.of(graph), options)


def load(
    program: loader.ProgramSource, device: str | Device = "auto", *, fp16_alt: int | None = None
) -> Model:
    """Puts a program, or the file that holds one, on a device: "hip", "cuda", "hip:1" or "sim".

    "auto" takes the strongest GPU of the program's chip, and the simulator only where there is no
    GPU. `fp16_alt` overrides that attribute of every op: 0 is off, 1 is on, and -1 leaves each op
    its own.
    """
    program = loader.read_program(program)
    return rockfuse_runtime.load(program, open_device(device, program.target), fp16_alt=fp16_alt)


def local_gpu(device: str = "auto", target: str | None = None) -> GpuDevice | None:
    try:
        return loader.open_gpu(device, target, _strength)
    except NoDeviceError:
        if device != "auto":
            raise
        return None


def _strength(gpu: GpuDevice) -> float:
    """Its peak rate of f16 multiply-adds, or 0 if we cannot compile for it."""
    if (chip := chips.CHIPS.get(gpu.target)) is None:
        return 0
    units = gpu.multiprocessors * chip.units_per_multiprocessor
    return units * chip.instructions["f16"].rate * chip.gigahertz


def resolve_target(target: str | None, device: str = "auto") -> str:
    """`target`, or else the chip that suits `device`."""
    if target is not None:
        return chips.find(target).name
    gpu = local_gpu("auto" if device == "sim" else device)
    if gpu is None or (device == "sim" and gpu.kind != "hip"):
        return chips.DEFAULT_TARGET
    if gpu.target not in chips.CHIPS:
        raise Error(
            f"{gpu.name} is not supported; name one of these targets: {', '.join(chips.CHIPS)}"
        )
    return gpu.target


def tuning_device(device: str, target: str) -> Device | None:
    """The GPU, if it is the target. Otherwise the simulator, which checks but cannot time."""
    gpu = None if device == "sim" else local_gpu(device, target)
    if gpu is not None and gpu.target == target:
        return gpu
    warnings.warn(
        f"there is no {target} to time on, so candidates are ranked by the cost model alone, "
        "and no time is recorded",
        stacklevel=3,
    )
    return _simulator(target) if chips.find(target).simulated else None


def open_device(device: str | Device, target: str) -> Device:
    if isinstance(device, Device):
        return device
    if device != "sim":
        try:
            return loader.open_gpu(device, target, _strength)
        except NoDeviceError as error:
            if device != "auto" or not chips.find(target).simulated:
                raise
            _warn_of_simulator(str(error))
    return _simulator(target)


@cache
def _simulator(target: str) -> Device:
    from rockfuse.simulator.device import Simulator  # loads LLVM, which a GPU's user can do without

    return Simulator(target)


@cache
def _warn_of_simulator(cause: str) -> None:
    summary, _, reasons = cause.partition(": ")
    warnings.warn(
        f"{summary}, so kernels run in the simulator, which is exact but slow; device='sim' "
        f"silences this. As `rockfuse doctor` shows, {reasons}",
        stacklevel=4,
    )
