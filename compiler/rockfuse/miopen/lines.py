"""Finds the driver commands in what people paste: a line, a list, or a whole MIOpen log."""

from __future__ import annotations

import codecs
import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache

from rockfuse.miopen.command import Line
from rockfuse.miopen.commands import by_name

_DRIVER = re.compile(r"MIOpenDriver(?:\.exe)?", re.IGNORECASE)
# After the driver's name: its own echo has a colon, and a shell may have quotes.
_SEPARATOR = re.compile(r"""["']?:?\s+["'`]?""")
# The rest of an argument list, as Python and JSON print it.
_LIST_ITEM = r"""\s*,\s*(?:b?\\?["']([^"'\\]*)\\?["']|(-?[\d.]+))"""
_LIST = re.compile(rf"""\\?["']\)?((?:{_LIST_ITEM})+)""")
_LOG_PREFIX = re.compile(r"Command \[\w+\]")
_VARIABLE = re.compile(r"""(?<![^\s"'`])([A-Z_][A-Z0-9_]*)=(\S*)""")
# What may stand before a command that lacks the driver's name: prompts, bullets and counts.
_LEAD = re.compile(r"""\s*(?:(?:[$>*|-]|env|\d+[.:)]?|[A-Z_][A-Z0-9_]*=\S*)\s+)*["'`]*""")
_QUOTED = re.compile(r"""(?<![^\s=])(["'`])(.*?)\1""")
_FLAG = r"(?:--[A-Za-z_]+|-[^\s\d.-])"
_END = re.compile(
    r"""
    \s(?:\#|\d?>|&|\|)                        # a comment, a redirection or a pipe
    | [;"'`)\]] | </ | <br | \\n(?![a-z])     # the end of what holds the command
    | MIOpen\(                                # another process wrote into the same log
    | (?<!\s-)[.,:!?]+(?=\s*$|\s+[^\s\d-])    # the end of a sentence or a clause
    """,
    re.VERBOSE,
)
# A line of nothing but flags and values, which a terminal or a mail program has wrapped.
# It starts with a number if the break came in the middle of one.
_WRAPPED = re.compile(rf"\s*(?:\d+\s+)?(?:{_FLAG}(?:\s+|=)\S+\s+)*{_FLAG}(?:(?:\s+|=)\S+)?")
_ENDS_IN_FLAG = re.compile(rf"\s{_FLAG}$")
_CONTINUED = re.compile(r"(?:\\|\s[\^`])$")
_COLOUR = re.compile(r"\x1b\[[0-9;]*[mK]")
# Editors and chat programs curl quotes, and turn a flag's hyphens into dashes.
_PLAIN = str.maketrans(
    {
        **dict.fromkeys("\N{EN DASH}\N{MINUS SIGN}\N{HYPHEN}\N{NON-BREAKING HYPHEN}", "-"),
        "\N{EM DASH}": "--",
        **dict.fromkeys("\N{LEFT SINGLE QUOTATION MARK}\N{RIGHT SINGLE QUOTATION MARK}", "'"),
        **dict.fromkeys("\N{LEFT DOUBLE QUOTATION MARK}\N{RIGHT DOUBLE QUOTATION MARK}", '"'),
        **dict.fromkeys("\N{ZERO WIDTH NO-BREAK SPACE}\N{ZERO WIDTH SPACE}\0\x1a", ""),
    }
)


@dataclass(frozen=True)
class Mention:
    """A line that names the driver, but is a comment or holds no command."""

    number: int
    text: str

    def __str__(self) -> str:
        return f"line {self.number} names MIOpenDriver, but runs no command: {self.text!r:.200}"


def decode(data: bytes) -> str:
    """UTF-8 or UTF-16, with or without a byte-order mark."""
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return data.decode("utf-16", errors="replace")
    even, odd = data[:400:2].count(0), data[1:400:2].count(0)
    if max(even, odd) * 4 > len(data[:400]):
        return data.decode("utf-16-be" if even > odd else "utf-16-le", errors="replace")
    return data.decode("utf-8", errors="replace")


def commands(text: str) -> Iterator[Line]:
    return (found for found in scan(text) if isinstance(found, Line))


def scan(text: str) -> Iterator[Line | Mention]:
    """Skips only the lines that are no command and do not name the driver."""
    for number, line in _logical_lines(text):
        found = [] if line.lstrip().startswith("#") else list(_commands_in(number, line))
        yield from found
        if not found and _DRIVER.search(line):
            yield Mention(number, line.strip())


def _logical_lines(text: str) -> Iterator[tuple[int, str]]:
    """Joins lines that were broken, and gives each whole the number of its first part."""
    first, whole, continued = 1, "", True
    plain = _COLOUR.sub("", text).translate(_PLAIN)
    for number, line in enumerate(re.split(r"\r*\n|\r", plain), 1):
        part, marks = _CONTINUED.subn("", line.rstrip())
        # The break may have come between a flag and its value.
        pending = "-x " if _ENDS_IN_FLAG.search(whole[-40:]) and not _known().match(part) else ""
        if continued or (whole and _WRAPPED.fullmatch(pending + part)):
            whole = f"{whole} {part}".rstrip()
        else:
            yield first, whole
            first, whole = number, part
        continued = bool(marks)
    yield first, whole


def _commands_in(number: int, line: str) -> Iterator[Line]:
    first, *rest = _DRIVER.split(line)
    lead = _LEAD.match(first)
    bare = _words(first[lead.end() :]) if lead and _known().match(first, lead.end()) else []
    if lead and bare and _known().fullmatch(bare[0]) and "".join(bare[1:2] or "-")[0] == "-":
        yield Line(number, bare[0], tuple(bare[1:]), _variables(lead[0]))
        if " #" in first:
            return
    for before, after in zip([first, *rest], rest, strict=False):
        if words := _words_after_driver(after):
            logged = bool(_LOG_PREFIX.search(before))
            yield Line(number, words[0], tuple(words[1:]), _variables(before), logged)
            if " #" in after:
                return


def _words_after_driver(text: str) -> list[str]:
    """The command and its arguments, or nothing if the text goes on in prose."""
    words = []
    if listed := _LIST.match(text):
        words = [quoted or number for quoted, number in re.findall(_LIST_ITEM, listed[1])]
    elif separator := _SEPARATOR.match(text):
        words = _words(text[separator.end() :])
    # The log leaves the name out of some fused lines, and keeps only its type suffix.
    if words[:1] == ["-J"]:
        return ["CBAInfer", *words]
    if words[:2] in (["fp16", "-J"], ["bfp16", "-J"]):
        return [f"CBAInfer{words[0]}", *words[1:]]
    flags_follow = len(words) > 1 and re.match(_FLAG, words[1]) and not words[0].startswith("-")
    return words if flags_follow or (words and _known().fullmatch(words[0])) else []


def _words(text: str) -> list[str]:
    text = re.sub(r"""^(\w+)["'`](?=\s+["'`]?-)""", r"\1", text)  # a command in quotes of its own
    return _END.split(_QUOTED.sub(r"\2", text), maxsplit=1)[0].split()


def _variables(text: str) -> dict[str, str]:
    return {name: value.strip("\"'") for name, value in _VARIABLE.findall(text)}


@cache
def _known() -> re.Pattern[str]:
    """Our commands, with any type suffix."""
    return re.compile(rf"(?:{'|'.join(by_name())})(?:b?fp\d+|int8|bf16)*\b")
