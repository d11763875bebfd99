"""A command's flags. Every flag takes a value, and the last repeat wins."""

from __future__ import annotations

import difflib
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from rockfuse_runtime import Error


@dataclass(frozen=True)
class Flag:
    """The default gives the type. `choices` narrows any value."""

    short: str
    name: str
    default: int | float | str
    minimum: int = -(2**31)
    choices: Sequence[int | str] = ()
    maximum: int = 2**31 - 1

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


# What every command takes. Times are always printed on a GPU, so -t and -w change nothing.
COMMON = (
    Flag("V", "verify", 1),
    Flag("i", "iter", 10, minimum=0),
    Flag("t", "time", 0),
    Flag("w", "wall", 0),
    Flag("P", "printconv", 1),
    Flag("s", "search", 0),
)


class Values:
    """The value of each flag, by its long name."""

    def __init__(self, flags: Sequence[Flag], arguments: Sequence[str]) -> None:
        self._flags = {flag.name: flag for flag in flags}
        self._values = {flag.name: flag.default for flag in flags}
        spellings = {f"--{flag.name}": flag for flag in flags}
        spellings |= {f"-{flag.short}": flag for flag in flags if flag.short}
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
            if not text or re.match(r"-[^\d.]", text):
                raise Error(f"{flag} has no value")
            self._values[flag.name] = flag.read(text)

    def __getitem__(self, name: str) -> Any:
        return self._values[name]

    def show(self, *names: str) -> str:
        """Flags with their values, for a message."""
        return ", ".join(f"{self._flags[name]} {self[name]}" for name in names)
