"""What the host does between launches, where sizes or the path through a program follow its data.

Steps work on the open sizes, and on `kept` arrays, which outlive the launches that wrote them.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Literal

from rockfuse_runtime.sizes import Extent, Requirement


@dataclass(frozen=True)
class Run:
    """Checks its `requirements`, and runs the launches from `first` to before `stop`.

    The kept arrays that it `writes` are new. The last step of a program also writes the outputs.
    """

    first: int
    stop: int
    writes: tuple[str, ...]
    requirements: tuple[Requirement, ...]
    name: Literal["run"] = "run"


@dataclass(frozen=True)
class Read:
    """Waits for a kept array, whose elements become open sizes. `op` is who needs them."""

    array: str
    sizes: tuple[str, ...]
    op: str
    name: Literal["read"] = "read"


@dataclass(frozen=True)
class NewSize:
    size: str
    value: int | Extent


@dataclass(frozen=True)
class Move:
    source: str
    target: str


@dataclass(frozen=True)
class Assign:
    """Sets open sizes, and gives kept arrays further names, all at once."""

    sizes: tuple[NewSize, ...]
    arrays: tuple[Move, ...]
    name: Literal["assign"] = "assign"


@dataclass(frozen=True)
class Branch:
    """Takes `then` if the condition is not 0."""

    condition: int | Extent
    then: tuple[HostStep, ...]
    otherwise: tuple[HostStep, ...]
    name: Literal["branch"] = "branch"


@dataclass(frozen=True)
class Loop:
    """Repeats `body` while the condition is not 0.

    The target of each of `stacks` gets a row for each iteration: its source at the end of that one.
    """

    condition: int | Extent
    body: tuple[HostStep, ...]
    stacks: tuple[Move, ...]
    name: Literal["loop"] = "loop"


HostStep = Run | Read | Assign | Branch | Loop


def nested(steps: Iterable[HostStep]) -> Iterator[HostStep]:
    """The steps, and all within them."""
    for step in steps:
        yield step
        if isinstance(step, Branch):
            yield from nested((*step.then, *step.otherwise))
        elif isinstance(step, Loop):
            yield from nested(step.body)


def with_runs(
    steps: Iterable[HostStep], change: Callable[[Run], Run | None]
) -> tuple[HostStep, ...]:
    """With each run, at any depth, changed or dropped."""

    def changed(step: HostStep) -> HostStep | None:
        match step:
            case Run():
                return change(step)
            case Branch():
                then, otherwise = with_runs(step.then, change), with_runs(step.otherwise, change)
                return replace(step, then=then, otherwise=otherwise)
            case Loop():
                return replace(step, body=with_runs(step.body, change))
        return step

    return tuple(filter(None, map(changed, steps)))


def sizes_set_by(steps: Iterable[HostStep]) -> set[str]:
    names: set[str] = set()
    for step in nested(steps):
        if isinstance(step, Read):
            names.update(step.sizes)
        elif isinstance(step, Assign):
            names.update(new.size for new in step.sizes)
    return names
