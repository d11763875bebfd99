"""Checks that a program agrees with itself, so that no launch is sent outside its memory.

What a kernel does with its buffers is beyond this: machine code has to be trusted.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping

from rockfuse_runtime.dtypes import SPELLINGS
from rockfuse_runtime.errors import Error
from rockfuse_runtime.program import Extent, Kernel, Port, Program, resolve

MAX_RANK = 32
MAX_ELEMENTS = 1 << 40
_MAX_THREADS, _MAX_LDS_BYTES, _MAX_GRID_ROWS, _MAX_ROUNDS = 1024, 1 << 20, 65535, 1 << 24
_TYPES = {dtype.name for dtype in SPELLINGS}


def check(program: Program, subject: object = "the program") -> None:
    for fault in _faults(program):
        raise Error(f"{subject} is damaged: {fault}")


def lack_of_memory(program: Program, nbytes: int) -> str | None:
    """What the program needs, if that is more. Inputs and outputs count at their smallest."""
    smallest = dict.fromkeys(program.symbols, 1)
    ports = sum(port.nbytes(smallest) for port in (*program.inputs, *program.outputs))
    weights = sum(array.nbytes for array in program.weights.values())
    if (needed := program.workspace_bytes + weights + ports) <= nbytes:
        return None
    return (
        f"the program needs {needed:,} bytes ({program.workspace_bytes:,} of workspace, "
        f"{weights:,} of weights and {ports:,} of inputs and outputs)"
    )


def _faults(program: Program) -> Iterator[str]:
    """Only the first may be drawn: each check relies on those before it."""
    symbols, ports = program.symbols, (*program.inputs, *program.outputs, *program.parameters)
    given = {it.symbol for port in program.inputs for it in port.shape if isinstance(it, Extent)}
    if given != symbols.keys() or not all(0 < it < 1 << 31 for it in symbols.values()):
        yield f"its symbolic sizes {symbols} do not fit its inputs"
    if min(program.workspace_bytes, program.signal_bytes) < 0 or program.signal_bytes % 8:
        yield "an arena has an impossible size"
    if min(vars(program.multiprocessor).values()) < 1:
        yield "its multiprocessor is impossible"
    for port in ports:
        if not _is_sound_port(port, symbols):
            yield f"{port.name!r} has an impossible type, shape or layout"
    for kernel in program.kernels:
        if not _is_sound_kernel(kernel, symbols):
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
        for it in launch.arguments:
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


def _is_sound_port(port: Port, symbols: Mapping[str, int]) -> bool:
    rank, layout = len(port.shape), port.layout
    return (
        port.dtype in _TYPES
        and rank <= MAX_RANK
        and sorted(layout.order) == list(range(rank))
        and (layout.block == 1 or (layout.block > 1 and rank > 1))
        and _are_sound_sizes((*port.shape, port.largest or 0), symbols)
    )


def _is_sound_kernel(kernel: Kernel, symbols: Mapping[str, int]) -> bool:
    return (
        0 < kernel.threads <= _MAX_THREADS
        and 0 <= kernel.dynamic_lds_bytes <= _MAX_LDS_BYTES
        and 0 <= kernel.resources.lds_bytes <= _MAX_LDS_BYTES
        and symbols.keys() >= set(kernel.symbols)
        and _are_sound_sizes((*kernel.workgroups, kernel.rounds), symbols)
        and 0 < kernel.grid(symbols)[1] <= _MAX_GRID_ROWS
        and resolve((kernel.rounds,), symbols)[0] <= _MAX_ROUNDS
    )


def _are_sound_sizes(sizes: tuple[int | Extent, ...], symbols: Mapping[str, int]) -> bool:
    return all(
        0 <= it <= MAX_ELEMENTS
        if isinstance(it, int)
        else it.symbol in symbols and min(it.scale, it.divisor) > 0
        for it in sizes
    )


def _is_number(size: int | Extent) -> bool:
    return isinstance(size, int)
