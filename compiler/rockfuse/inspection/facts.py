"""What there is to say of a program's launches and memory."""

from __future__ import annotations

import math
from dataclasses import asdict, dataclass, replace
from typing import Any

from rockfuse.hardware import chips
from rockfuse.toolchain import machine_code
from rockfuse_runtime import Error, Program
from rockfuse_runtime.program import Launch, NoRoom


@dataclass(frozen=True)
class Buffer:
    """A part of the workspace, and the launches between which it is in use."""

    offset: int
    nbytes: int
    first_launch: int
    last_launch: int


def launch_row(program: Program, number: int) -> dict[str, object]:
    launch = program.launches[number]
    kernel = program.kernels[launch.kernel]
    used, config = kernel.resources, kernel.config
    tile = "x".join(str(config[key]) for key in ("block_m", "block_n", "block_k") if key in config)
    row = {
        "#": number,
        "kernel": kernel.name,
        "fused": " + ".join(kernel.fused),
        "solver": kernel.solver or None,
        "tile": tile or None,
        "workgroups": math.prod(kernel.grid(program.symbols)),
        "threads": kernel.threads,
        "VGPRs": used.vector_registers,
        "SGPRs": used.scalar_registers,
        "spills": used.spilled_registers,
        "LDS": size(used.lds_bytes),
    }
    if any(it.alt_kernel is not None for it in program.launches):
        row["FP16 ALT"] = None if launch.alt_kernel is None else ("off", "on")[launch.alt]
    if any(_without_room(program, other) for other in program.launches):
        row["without room"] = _without_room(program, launch) or None
    return row


def _without_room(program: Program, launch: Launch) -> str:
    """The solvers that take a cooperative kernel's place."""
    return " + ".join(
        program.kernels[replacement.kernel].solver
        for alternative in launch.alternatives
        if NoRoom() in alternative.when
        for replacement in alternative.launches
    )


def reports(program: Program) -> dict[str, dict[str, Any]]:
    from rockfuse.simulator.device import Simulator  # loads LLVM

    if not (chip := chips.find(program.target)).simulated:
        raise Error(f"--report reads AMD machine code, and this program is for {program.target}")
    simulator, found = Simulator(program.target), {}
    for launch in {it.kernel: it for it in program.launches}.values():
        kernel = program.kernels[launch.kernel]
        loop = machine_code.main_loop(kernel)
        cycles = simulator.lds_cycles(program, launch) if kernel.resources.lds_bytes else (0, 0)
        found[kernel.name] = {
            "waves_per_simd": machine_code.waves_per_simd(kernel, chip),
            "main_loop": loop and asdict(loop),
            "lds_cycles": cycles[0],
            "lds_conflict_cycles": cycles[1],
        }
    return found


def memory_plan(program: Program) -> list[Buffer]:
    buffers: dict[str, Buffer] = {}
    for number, launch in enumerate(program.launches):
        for it in (argument for form in launch.forms() for argument in form.arguments):
            if it.space == "workspace":
                first = buffers.get(it.name, Buffer(it.offset, it.nbytes, number, number))
                buffers[it.name] = replace(first, last_launch=number)
    return list(buffers.values())


def memory_summary(program: Program) -> list[str]:
    plan, weights = memory_plan(program), sum(it.nbytes for it in program.weights.values())
    unshared = f"for {len(plan)} buffers of {size(sum(it.nbytes for it in plan))} in all"
    return [f"Weights: {size(weights)}", f"Workspace: {size(program.workspace_bytes)}, {unshared}"]


def size(nbytes: float) -> str:
    for unit in ("B", "KiB", "MiB"):
        if nbytes < 1024:
            return f"{nbytes:.4g} {unit}"
        nbytes /= 1024
    return f"{nbytes:.4g} GiB"
