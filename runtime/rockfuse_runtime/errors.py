"""The errors that users meet."""

from __future__ import annotations

import difflib
from collections.abc import Iterable

_MAX_LISTED = 32


class Error(Exception):
    """Anything that a user can cause. The message says what to change."""


class RunError(Error):
    """The request was sound, but carrying it out failed: a device, a kernel or a tool."""


class NoDeviceError(RunError):
    """There is no GPU of the kind asked for, or its library is missing."""


def unknown(what: str, name: object, known: Iterable[str]) -> Error:
    """The error for a name that is not among `known`."""
    choices = list(known)
    close = difflib.get_close_matches(str(name), choices, n=1)
    hint = f" (did you mean {close[0]!r}?)" if close else ""
    listed = ", ".join(choices[:_MAX_LISTED]) + ", ..." * (len(choices) > _MAX_LISTED)
    return Error(f"unknown {what} {name!r}{hint}; choose from: {listed or 'nothing'}")
