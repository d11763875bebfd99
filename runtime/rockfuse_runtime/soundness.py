"""Checks that a program agrees with itself, so that no launch is sent outside its memory.

What a kernel does with its buffers is beyond this: machine code has to be trusted.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Mapping

from rockfuse_runtime import host_steps
from rockfuse_runtime.dtypes import SPELLINGS
from rockfuse_runtime.errors import Error
from rockfuse_runtime.host_steps import Assign, HostStep, Loop, Move, Read, Run
from rockfuse_runtime.program import MAX_WORKGROUPS, AtMost, Kernel, Launch, Port, Program
from rockfuse_runtime.sizes import Extent, Requirement, Sizes, listed, resolve, value_of

MAX_RANK = 32
MAX_ELEMENTS = 1 << 40
_MAX_THREADS, _MAX_LDS_BYTES, _MAX_ROUNDS = 1024, 1 << 20, 1 << 24
_TYPES = {dtype.name for dtype in SPELLINGS}


def check(program: Program, subject: object = "the program") -> None:
    for fault in _faults(program):
        raise Error(f"{subject} is damaged: {fault}")


def lack_of_memory(program: Program, nbytes: int) -> str | None:
    """What the program needs, if that is more. Open sizes count at their smallest."""
    smallest = program.least_sizes
    workspace = program.arena(smallest)[1]
    ports = sum(port.nbytes(smallest) for port in (*program.inputs, *program.outputs))
    weights = sum(array.nbytes for array in program.weights.values())
    if (needed := workspace + weights + ports) <= nbytes:
        return None
    return (
        f"the program needs {needed:,} bytes ({workspace:,} of workspace, "
        f"{weights:,} of weights and {ports:,} of inputs and outputs)"
    )


def check_launch(kernel: Kernel, sizes: Sizes) -> None:
    """The limits that a kernel with open sizes may pass in some calls only."""
    for requirement in kernel.requirements:
        requirement.check(sizes)
    if not _can_launch(kernel, sizes):
        used = listed(sizes, *kernel.workgroups, kernel.rounds)
        raise Error(
            f"{used} would take more workgroups or steps than kernel {kernel.name} can have"
        )


def _faults(program: Program) -> Iterator[str]:
    """Only the first may be drawn: each check relies on those before it."""
    symbols = program.symbols
    ports = (*program.inputs, *program.outputs, *program.parameters, *program.kept)
    for size in program.open_sizes:
        if not 0 <= size.min <= size.typical <= size.max < 1 << 31 or size.multiple_of < 1:
            yield f"the range of its open size {size.name!r} is impossible"
    for number, block in enumerate(program.blocks):
        if not _are_sound_sizes([block.nbytes], symbols) or not set(block.below) <= set(
            range(number)
        ):
            yield f"block {number} of its workspace is impossible"
    if min(program.workspace_bytes, program.signal_bytes) < 0 or program.signal_bytes % 8:
        yield "an arena has an impossible size"
    if min(vars(program.multiprocessor).values()) < 1:
        yield "its multiprocessor is impossible"
    for port in ports:
        if not _is_sound_port(port, symbols):
            yield f"{port.name!r} has an impossible type, shape or layout"
    given = (size for port in program.inputs for size in port.shape if isinstance(size, Extent))
    if set().union(*(size.symbols for size in given)) != (
        told := {size.name for size in program.input_sizes}
    ):
        yield f"its symbolic sizes {symbols} do not fit its inputs"
    if not _are_sound_requirements(program.requirements, dict.fromkeys(told, 0)):
        yield "it has an impossible requirement"
    if not _are_sound_steps(program):
        yield "it has an impossible host step"
    for kernel in program.kernels:
        if not _is_sound_kernel(kernel, program):
            yield f"kernel {kernel.name} has an impossible grid or workgroup"

    room = {("constant", name): array.nbytes for name, array in program.weights.items()}
    for number, port in enumerate(program.parameters):
        start, fixed = program.weights.get(f"p{number}"), all(map(_is_number, port.shape))
        stored = fixed and port.layout.stored_shape(resolve(port.shape, {}))
        if start is None or (start.shape, start.dtype) != (stored, port.element):
            yield f"the start of parameter {port.name!r} is missing or does not fit"
        del room["constant", f"p{number}"]
    for space in ("input", "output", "parameter"):
        for port in getattr(program, f"{space}s"):
            if (space, port.name) in room:
                yield f"it has two {space}s named {port.name!r}"
            room[space, port.name] = port.nbytes(symbols)
    room |= {("kept", port.name): port.nbytes(symbols) for port in program.kept}
    yield from _launch_faults(program, room)


def _launch_faults(program: Program, room: Mapping[tuple[str, str], int]) -> Iterator[str]:
    arenas = {"workspace": program.workspace_bytes, "signals": program.signal_bytes}
    counts: dict[int, int] = {}
    forms = (
        (number, form) for number, step in enumerate(program.launches) for form in step.forms()
    )
    for number, launch in forms:
        if launch.kernel not in range(len(program.kernels)):
            yield f"launch {number} names kernel {launch.kernel}, of {len(program.kernels)}"
        if counts.setdefault(launch.kernel, len(launch.arguments)) != len(launch.arguments):
            yield f"the launches of kernel {launch.kernel} differ in their number of buffers"
        if not _are_sound_conditions(launch, program.symbols):
            yield f"an alternative of launch {number} has an impossible condition"
        for it in launch.arguments:
            if it.block is not None or (program.blocks and it.space == "workspace"):
                if it.space != "workspace" or it.block not in range(len(program.blocks)):
                    yield f"launch {number} names block {it.block}, of {len(program.blocks)}"
                continue
            size = arenas.get(it.space, room.get((it.space, it.name)))
            if size is None:
                yield f"launch {number} names the {it.space} {it.name!r}, which does not exist"
            elif not 0 <= it.offset <= it.offset + it.nbytes <= size or (
                it.offset and it.space not in arenas
            ):
                yield (
                    f"launch {number} has {it.nbytes:,} bytes at offset {it.offset:,}, "
                    f"outside the {size:,} bytes of its {it.space}"
                )


def _are_sound_steps(program: Program) -> bool:
    """Whether a kept array is there and fits is left to each call."""
    if not program.steps:
        return not program.kept
    steps = list(host_steps.nested(program.steps))
    runs = (
        program.launches[step.first : step.stop] for step in steps[:-1] if isinstance(step, Run)
    )
    forms = (form for launches in runs for launch in launches for form in launch.forms())
    return (
        isinstance(program.steps[-1], Run)
        and host_steps.sizes_set_by(program.steps) <= program.symbols.keys()
        and all(_is_sound_step(step, program) for step in steps)
        and all(buffer.space != "output" for form in forms for buffer in form.arguments)
    )


def _is_sound_step(step: HostStep, program: Program) -> bool:
    symbols, kept = program.symbols, {port.name for port in program.kept}

    def are_kept(moves: Iterable[Move]) -> bool:
        return all({move.source, move.target} <= kept for move in moves)

    match step:
        case Run():
            return (
                0 <= step.first <= step.stop <= len(program.launches)
                and kept.issuperset(step.writes)
                and _are_sound_requirements(step.requirements, symbols)
            )
        case Read():
            return step.array in kept
        case Assign():
            values = (new.value for new in step.sizes)
            return are_kept(step.arrays) and _are_sound_sizes(values, symbols)
    stacks = step.stacks if isinstance(step, Loop) else ()
    return are_kept(stacks) and _are_sound_sizes([step.condition], symbols)


def _is_sound_port(port: Port, symbols: Mapping[str, int]) -> bool:
    rank, layout = len(port.shape), port.layout
    return (
        port.dtype in _TYPES
        and rank <= MAX_RANK
        and sorted(layout.order) == list(range(rank))
        and (layout.block == 1 or (layout.block > 1 and rank > 1))
        and _are_sound_sizes((*port.shape, port.largest or 0), symbols)
    )


def _is_sound_kernel(kernel: Kernel, program: Program) -> bool:
    symbols, least = program.symbols, program.least_sizes
    return (
        0 < kernel.threads <= _MAX_THREADS
        and 0 <= kernel.dynamic_lds_bytes <= _MAX_LDS_BYTES
        and 0 <= kernel.resources.lds_bytes <= _MAX_LDS_BYTES
        and _are_sound_sizes((scalar.size for scalar in kernel.scalars), symbols)
        and _are_sound_requirements(kernel.requirements, symbols)
        and _are_sound_sizes((*kernel.workgroups, kernel.rounds), symbols)
        and _can_launch(kernel, least)
        and (bool(symbols) or all(kernel.grid({})))
    )


def _can_launch(kernel: Kernel, sizes: Sizes) -> bool:
    return (
        math.prod(kernel.grid(sizes)) <= MAX_WORKGROUPS
        and value_of(kernel.rounds, sizes) <= _MAX_ROUNDS
    )


def _are_sound_conditions(launch: Launch, symbols: Mapping[str, int]) -> bool:
    conditions = (condition for other in launch.alternatives for condition in other.when)
    return _are_sound_sizes((one.size for one in conditions if isinstance(one, AtMost)), symbols)


def _are_sound_requirements(needs: Iterable[Requirement], symbols: Mapping[str, int]) -> bool:
    sides = (side for need in needs for side in (need.left, need.right))
    return _are_sound_sizes((side for side in sides if isinstance(side, Extent)), symbols)


def _are_sound_sizes(sizes: Iterable[int | Extent], symbols: Mapping[str, int]) -> bool:
    try:
        return all(
            0 <= size <= 8 * MAX_ELEMENTS
            if isinstance(size, int)
            else size.symbols <= symbols.keys()
            for size in sizes
        )
    except ValueError:
        return False


def _is_number(size: int | Extent) -> bool:
    return isinstance(size, int)
