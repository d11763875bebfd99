"""Finds the driver commands in what people paste: a line, a list, or a whole MIOpen log."""

from __future__ import annotations

import codecs
import re
from collections.abc import Iterator
from dataclasses import dataclass

# The commands that are recognised without `MIOpenDriver` in front.
_COMMAND = re.compile(r"(conv|rnn|CBAInfer)(b?fp\d+|int8|bf16)?")
_DRIVER = re.compile(r"""MIOpenDriver(\.exe)?["']?$""", re.IGNORECASE)
_VARIABLE = re.compile(r"([A-Z_][A-Z0-9_]*)=(.*)")
_SHELL_TAIL = re.compile(r"\s(#|\d?>|&|\||;).*|;\s*$")
_COLOUR = re.compile(r"\x1b\[[0-9;]*m")
# Editors and chat programs turn a flag's hyphens into dashes.
_DASHES = str.maketrans({"\N{EN DASH}": "-", "\N{MINUS SIGN}": "-", "\N{EM DASH}": "--"})


@dataclass(frozen=True)
class Line:
    """`number` counts from 1. `variables` are those set in front of the command."""

    number: int
    command: str
    arguments: tuple[str, ...]
    variables: dict[str, str]

    def __str__(self) -> str:
        return " ".join([self.command, *self.arguments])


def decode(data: bytes) -> str:
    """UTF-8 or UTF-16, with or without a byte-order mark."""
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return data.decode("utf-16", errors="replace")
    even, odd = data[:400:2].count(0), data[1:400:2].count(0)
    if max(even, odd) * 4 > len(data[:400]):
        return data.decode("utf-16-be" if even > odd else "utf-16-le", errors="replace")
    return data.decode("utf-8", errors="replace")


def commands(text: str) -> Iterator[Line]:
    """Skips whatever is no command."""
    for number, joined in _logical_lines(text):
        words = [word.strip("\"'`") for word in _SHELL_TAIL.sub("", joined).split()]
        start = _find_command(words)
        if start is not None and not joined.lstrip().startswith("#"):
            variables = filter(None, map(_VARIABLE.fullmatch, words[:start]))
            settings = {match[1]: match[2].strip("\"'") for match in variables}
            yield Line(number, words[start], tuple(words[start + 1 :]), settings)


def _logical_lines(text: str) -> Iterator[tuple[int, str]]:
    """Joins lines that end in a backslash, and gives each whole the number of its first part."""
    cleaned = _COLOUR.sub("", text).replace("\N{ZERO WIDTH NO-BREAK SPACE}", "").translate(_DASHES)
    parts: list[str] = []
    for number, line in enumerate([*re.split(r"\r*\n|\r", cleaned), ""], 1):
        parts.append(line.rstrip().removesuffix("\\"))
        if not line.rstrip().endswith("\\"):
            yield number - len(parts) + 1, " ".join(parts)
            parts = []


def _find_command(words: list[str]) -> int | None:
    for position, word in enumerate(words):
        flags_follow = "".join(words[position + 1 : position + 2] or "-").startswith("-")
        after_driver = position > 0 and _DRIVER.search(words[position - 1])
        prompt_only = all(
            it in ("$", ">", "env") or _VARIABLE.fullmatch(it) for it in words[:position]
        )
        known = _COMMAND.fullmatch(word)
        if after_driver and (
            known or (flags_follow and position + 1 < len(words) and word.isalnum())
        ):
            return position
        if prompt_only and known and flags_follow:
            return position
    return None
