"""A command's flags. Every flag takes a value, and the last repeat wins."""

from __future__ import annotations

import difflib
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from rockfuse_runtime import Error


@dataclass(frozen=True)
class Flag:
    """The default gives the type. `choices` narrows any value. `also` lists other spellings."""

    short: str
    name: str
    default: int | float | str
    minimum: float = -(2**31)
    choices: Sequence[int | str] = ()
    maximum: float = 2**31 - 1
    also: tuple[str, ...] = ()

    def __str__(self) -> str:
        return f"-{self.short} (--{self.name})" if self.short else f"--{self.name}"

    def read(self, text: str) -> int | float | str:
        try:
            value = type(self.default)(text)
        except ValueError:
            kind = "an integer" if isinstance(self.default, int) else "a number"
            raise Error(f"{self} needs {kind}, not {text!r}") from None
        if self.choices and value not in self.choices:
            raise Error(f"{self} must be one of {', '.join(map(str, self.choices))}, not {text!r}")
        if not isinstance(value, str) and not self.minimum <= value <= self.maximum:
            raise Error(f"{self} must be from {self.minimum} to {self.maximum}, not {text}")
        return value

    def read_list(self, text: str, separator: str = ",") -> list[int]:
        return [int(self.read(part)) for part in text.rstrip(separator).split(separator)]


def ignored(**shorts: str) -> list[Flag]:
    """Flags that steer MIOpen's driver and leave the problem as it is, each with its letter."""
    return [Flag(short, name, "") for name, short in shorts.items()]


def per_axis(shorts: str, name: str, default: int) -> list[Flag]:
    """For depth, height and width. An unused axis may hold anything: see `Values.at_least`."""
    return [
        Flag(short, f"{name}_{axis}", default) for short, axis in zip(shorts, "dhw", strict=True)
    ]


def sizes(**defaults: int) -> list[Flag]:
    """The flags for a tensor's axes, with a default for each letter. An axis of 0 is absent."""
    names = {"n": "batchsize", "c": "in_channels", "D": "in_d", "H": "in_h", "W": "in_w"}
    return [
        Flag(short, names[short], default, minimum=int(short.islower()))
        for short, default in defaults.items()
    ]


# What every command takes, unless it has its own use for a letter.
COMMON = (
    Flag("V", "verify", 1),
    Flag("i", "iter", 10, minimum=0),
    # Times are always printed on a GPU, so these two change nothing.
    Flag("t", "time", 0),
    Flag("w", "wall", 0),
    Flag("P", "printconv", 1),
    Flag("s", "search", 0),
    *ignored(tuning_policy="&", gpubuffer_check="~", use_hip_graph="Q"),
)


class Values:
    """The value of each flag, by its long name."""

    def __init__(self, flags: Sequence[Flag], arguments: Sequence[str]) -> None:
        flags = (*COMMON, *flags)
        self._flags = {flag.name: flag for flag in flags}
        self._given: set[str] = set()
        self._values = {flag.name: flag.default for flag in flags}
        spellings = {f"--{flag.name}": flag for flag in flags}
        spellings |= {f"-{flag.short}": flag for flag in flags if flag.short}
        spellings |= {spelling: flag for flag in flags for spelling in flag.also}
        words = iter(arguments)
        for word in words:
            spelling, equals, attached = word.partition("=")
            if spelling not in spellings:
                close = difflib.get_close_matches(spelling, spellings, n=1, cutoff=0.75)
                what = "unknown flag" if word.startswith("-") else "expected a flag, but found"
                raise Error(
                    f"{what} {spelling}" + "".join(f" (did you mean {it}?)" for it in close)
                )
            flag, text = spellings[spelling], attached if equals else next(words, "")
            if not text or re.match(r"-(?!inf$)[^\d.]", text):
                raise Error(f"{flag} has no value")
            self._values[flag.name] = flag.read(text)
            self._given.add(flag.name)

    def __getitem__(self, name: str) -> Any:
        return self._values[name]

    def given(self, name: str) -> bool:
        return name in self._given

    def at_least(self, name: str, minimum: int) -> int:
        """For a flag that may hold anything while the problem has no use for it."""
        return int(replace(self._flags[name], minimum=minimum).read(str(self[name])))

    def shape(self, *names: str) -> tuple[int, ...]:
        """Without the axes of size 0."""
        return tuple(self[name] for name in names if self[name])

    def directions(self, names: Sequence[str], *, default: int = -1) -> tuple[str, ...]:
        """-F is a mask with a bit for each of `names`. 0 stands for `default`, or else for all."""
        return tuple(name for bit, name in enumerate(names) if (self["forw"] or default) >> bit & 1)

    def show(self, *names: str) -> str:
        """Flags with their values, for a message."""
        return ", ".join(f"{self._flags[name]} {self[name]}" for name in names)
