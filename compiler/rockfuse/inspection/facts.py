"""What there is to say of a program's launches and memory."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import asdict, dataclass, replace
from typing import Any

from rockfuse.hardware import chips
from rockfuse.toolchain import machine_code
from rockfuse_runtime import Error, Program, host_steps
from rockfuse_runtime.program import AtMost, Launch, NoRoom
from rockfuse_runtime.sizes import Sizes
from rockfuse_runtime.soundness import MAX_ELEMENTS

# Of a GEMM, and of an attention's scores.
_TILE_SIDES = ("block_m", "block_n", "block_k", "rows", "columns")
_HOST_STEPS = {"read": "read-backs", "branch": "branches", "loop": "loops"}


@dataclass(frozen=True)
class Buffer:
    """A part of the workspace at the typical sizes, and the launches between which it is in use."""

    offset: int
    nbytes: int
    first_launch: int
    last_launch: int


def launch_rows(program: Program) -> list[tuple[Launch, dict[str, object]]]:
    """A row for each launch, and above it for those that take its place at small sizes."""
    forms = [
        (number, form, when)
        for number, launch in enumerate(program.launches)
        for form, when in _by_size(launch)
    ]
    has_choices = any(when for _, _, when in forms)
    return [
        (form, _row(program, number, form) | ({"when": when or None} if has_choices else {}))
        for number, form, when in forms
    ]


def _by_size(launch: Launch, outer: tuple[str, ...] = ()) -> Iterator[tuple[Launch, str]]:
    """In the order in which a call tries them, each with its condition."""
    last = outer
    for alternative in launch.alternatives:
        limits = [
            f"{one.size} <= {one.limit}" for one in alternative.when if isinstance(one, AtMost)
        ]
        if len(limits) == len(alternative.when):
            last = (*outer, "otherwise")
            for replacement in alternative.launches:
                yield from _by_size(replacement, (*outer, *limits))
    yield launch, " and ".join(last)


def _row(program: Program, number: int, launch: Launch) -> dict[str, object]:
    kernel = program.kernels[launch.kernel]
    used, config = kernel.resources, kernel.config
    tile = "x".join(str(config[key]) for key in _TILE_SIDES if key in config)
    row = {
        "#": number,
        "kernel": kernel.name,
        "fused": " + ".join(kernel.fused),
        "solver": kernel.solver or None,
        "tile": tile or None,
        "workgroups": math.prod(kernel.grid(program.typical_sizes)),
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
    for launch in {form.kernel: form for form, _ in launch_rows(program)}.values():
        kernel = program.kernels[launch.kernel]
        loop = machine_code.main_loop(kernel)
        cycles = simulator.lds_cycles(program, launch) if kernel.resources.lds_bytes else (0, 0)
        found[kernel.name] = {
            "waves_per_simd": machine_code.waves_per_simd(kernel, chip),
            "filled_units": machine_code.filled_units(kernel, chip, program.typical_sizes),
            "faults": machine_code.faults(kernel),
            "main_loop": loop and asdict(loop),
            "lds_cycles": cycles[0],
            "lds_conflict_cycles": cycles[1],
        }
    return found


def memory_plan(program: Program) -> list[Buffer]:
    buffers: dict[str, Buffer] = {}
    places, _ = program.arena(program.typical_sizes)
    for number, launch in enumerate(program.launches):
        for argument in (argument for form in launch.forms() for argument in form.arguments):
            if argument.space == "workspace":
                fixed = (argument.offset, argument.nbytes)
                offset, nbytes = fixed if argument.block is None else places[argument.block]
                first = buffers.get(argument.name, Buffer(offset, nbytes, number, number))
                buffers[argument.name] = replace(first, last_launch=number)
    return list(buffers.values())


def typical_workspace(program: Program) -> int:
    return program.arena(program.typical_sizes)[1]


def memory_summary(program: Program) -> list[str]:
    plan, weights = memory_plan(program), sum(it.nbytes for it in program.weights.values())
    unshared = f"for {len(plan)} buffers of {size(sum(it.nbytes for it in plan))} in all"
    where = f" at {listed(program.typical_sizes)}" if program.open_sizes else ""
    return [
        f"Weights: {size(weights)}",
        f"Workspace{where}: {size(typical_workspace(program))}, {unshared}",
    ]


def listed(sizes: Sizes) -> str:
    return ", ".join(f"{name} = {value}" for name, value in sizes.items())


def size_summary(program: Program) -> list[str]:
    """Each open size's range, and what else a call must meet, but for the limit on all tensors."""
    ranges = [
        f"{own.name}: {own.min} to {own.max}"
        + f" in steps of {own.multiple_of}" * (own.multiple_of > 1)
        + f", typically {own.typical}"
        for own in program.open_sizes
    ]
    needs = (need for need in program.requirements if need.right != MAX_ELEMENTS)
    kinds = Counter[str](step.name for step in host_steps.nested(program.steps))
    if counts := [f"{text} {kinds[name]}" for name, text in _HOST_STEPS.items() if kinds[name]]:
        ranges.append(f"On the host: {', '.join(counts)}")
    return [*ranges, *(f"Needs {n.left} {n.relation} {n.right} ({n.reason})" for n in needs)]


def size(nbytes: float) -> str:
    for unit in ("B", "KiB", "MiB"):
        if nbytes < 1024:
            return f"{nbytes:.4g} {unit}"
        nbytes /= 1024
    return f"{nbytes:.4g} GiB"
