"""Follows AMD's wait counters through the assembly, which the simulator never sees.

A load is in flight until a wait lets fewer accesses of its queue remain than came after it.
"""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from rockfuse.toolchain.assembly import Assembly, Instruction, registers

# The queues that each counter covers. Scalar loads return in any order, the others in theirs.
_COUNTERS = {
    "vmcnt": ("memory",),
    "lgkmcnt": ("lds", "scalar"),
    "loadcnt": ("memory",),
    "dscnt": ("lds",),
    "kmcnt": ("scalar",),
}
# No counter holds more.
_MAX_COUNT = 64
# Stands for the register that a write to LDS fills, and that a barrier reads.
_LDS = "LDS"


class _Pending(NamedTuple):
    queue: str
    register: str


# For each, the fewest accesses that may have joined its queue since.
_InFlight = dict[_Pending, int]


def early_uses(assembly: Assembly) -> list[str]:
    """Each instruction that can touch a register whose load is in flight, and each barrier that
    can come before its wave's writes to LDS have landed.
    """
    code, targets = assembly.instructions, set(assembly.jumps.values())
    at_label: dict[int, _InFlight] = {}
    found: dict[int, str] = {}
    paths: list[tuple[int, _InFlight]] = [(0, {})]
    while paths:
        start, flying = paths.pop()
        for number in range(start, len(code)):
            if number in targets:
                known = at_label.get(number)
                flying = _merged(flying, known or {})
                if flying == known:
                    break
                at_label[number] = flying
            instruction = code[number]
            if early := flying and _touched(instruction, flying):
                found[number] = f"{instruction}: {min(early)} is in flight"
            flying = _after(instruction, flying, _queue(instruction, assembly))
            if number in assembly.jumps:
                paths.append((assembly.jumps[number], flying))
            if instruction.mnemonic in ("s_branch", "s_endpgm"):
                break
    return [found[number] for number in sorted(found)]


def cover(assembly: Assembly, loop: Sequence[Instruction], queue: str) -> list[int]:
    """For each load of a loop, the matrix instructions between it and the wait that ends it."""

    def between(start: int) -> int:
        later = matrix = 0
        for instruction in [*loop[start + 1 :], *loop, *loop]:
            if any(own == queue and later >= count for own, count in _waits(instruction)):
                break
            later += _queue(instruction, assembly) == queue
            matrix += instruction.kind == "matrix"
        return matrix

    return [
        between(number)
        for number, instruction in enumerate(loop)
        if _queue(instruction, assembly) == queue and re.search("load|read", instruction.mnemonic)
    ]


def _merged(first: _InFlight, second: _InFlight) -> _InFlight:
    return first | {key: min(age, first.get(key, age)) for key, age in second.items()}


def _touched(instruction: Instruction, flying: _InFlight) -> set[str]:
    """A load may overwrite one that returns before it."""
    if instruction.mnemonic in ("s_barrier", "s_barrier_signal"):
        return {register for _, register in flying if register == _LDS}
    operands, queue = instruction.operands, None
    if _result(instruction) - {_LDS} and instruction.kind != "scalar":
        operands, queue = operands.partition(",")[2], instruction.kind
    named, read = registers(instruction.operands), registers(operands)
    return {one for own, one in flying if one in (read if own == queue else named)}


def _after(instruction: Instruction, flying: _InFlight, joined: str | None) -> _InFlight:
    for queue, count in _waits(instruction):
        flying = {key: age for key, age in flying.items() if key.queue != queue or age < count}
    if joined:
        step = joined != "scalar"
        flying = {
            key: min(age + step * (key.queue == joined), _MAX_COUNT) for key, age in flying.items()
        }
        flying |= {_Pending(joined, register): 0 for register in _result(instruction)}
    return flying


def _queue(instruction: Instruction, assembly: Assembly) -> str | None:
    if instruction.kind == "memory":
        is_store = re.search("store|atomic", instruction.mnemonic)
        counts = is_store and not assembly.counts_stores_apart
        return "memory" if counts or _result(instruction) else None
    if instruction.mnemonic.startswith(("s_load", "s_buffer_load")):
        return "scalar"
    return "lds" if instruction.kind == "lds" else None


def _result(instruction: Instruction) -> set[str]:
    """What a memory instruction fills when it returns."""
    if instruction.loads_to_lds or instruction.writes_lds:
        return {_LDS}
    mnemonic, operands = instruction.mnemonic, instruction.operands
    returns = "atomic" in mnemonic and re.search(r"\b(glc|sc0)\b|ATOMIC_RETURN", operands)
    if returns or instruction.kind == "lds" or "_load" in mnemonic:
        return registers(operands.partition(",")[0])
    return set()


def _waits(instruction: Instruction) -> Iterator[tuple[str, int]]:
    """Each queue that it waits on, and how many accesses may remain there."""
    mnemonic, operands = instruction.mnemonic, instruction.operands
    if mnemonic == "s_waitcnt":
        counts = {name: int(count) for name, count in re.findall(r"(\w+)\((\d+)\)", operands)}
    elif mnemonic.startswith("s_wait_") and mnemonic.endswith("cnt"):
        # Of two counters, the first has the upper byte.
        names = reversed(mnemonic.split("_")[2:])
        counts = {name: int(operands, 0) >> 8 * place & 0xFF for place, name in enumerate(names)}
    else:
        return
    for name, count in counts.items():
        yield from ((queue, count) for queue in _COUNTERS.get(name, ()))
