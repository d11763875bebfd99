"""MIOpenDriver's commands. Each file here has one `COMMAND`, and needs no mention elsewhere."""

from __future__ import annotations

import difflib
import importlib
import pkgutil
from functools import cache

from rockfuse.miopen.command import Command
from rockfuse_runtime import Error
from rockfuse_runtime.dtypes import DType


class UnknownCommandError(Error):
    pass


@cache
def by_name() -> dict[str, Command]:
    """By the name without a type suffix."""
    files = pkgutil.iter_modules(__path__, f"{__name__}.")
    found: list[Command] = [importlib.import_module(file.name).COMMAND for file in files]
    return {name: command for command in found for name in command.names}


def find(word: str) -> tuple[Command, DType]:
    """The command of a word such as "convfp16", and its element type."""
    spellings = {
        name + suffix: (command, dtype)
        for name, command in by_name().items()
        for suffix, dtype in command.suffixes.items()
    }
    if word in spellings:
        return spellings[word]
    if stems := [name for name in by_name() if word.startswith(name)]:
        stem = max(stems, key=len)
        choices = [stem + suffix for suffix in by_name()[stem].suffixes]
        raise UnknownCommandError(f"unknown command {word!r}; there are {', '.join(choices)}")
    # A loose match would take one of MIOpen's other commands for a slip of the hand.
    close = difflib.get_close_matches(word, spellings, n=1, cutoff=0.87)
    hint = "".join(f" (did you mean {spelling!r}?)" for spelling in close)
    raise UnknownCommandError(f"unknown command {word!r}{hint}; there are {', '.join(by_name())}")
