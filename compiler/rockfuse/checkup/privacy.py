"""Takes what could identify a person or a machine out of an error's text."""

from __future__ import annotations

import getpass
import os
import re
import socket
import sys
from contextlib import suppress
from pathlib import Path

_PACKAGES = ("rockfuse", "rockfuse_dialects", "rockfuse_runtime")
_TO_A_SLASH = r"""[^\s"'`]*[/\\][^\s"'`)\],]*"""
_PATTERNS = {
    # A path in quotes; then a bare one, which goes on past a space if the next word has a slash.
    r"""(["'`])[^"'`\s]*[/\\].*?\1""": "<path>",
    rf"""(?<![^\s"'`(\[])(?![(\[]){_TO_A_SLASH}(?: {_TO_A_SLASH})*|[/\\][^\s"'`]*""": "<path>",
    r"\b[\w.+-]+@[\w-]+(?:\.[\w-]+)*": "<address>",
    r"\b(?:(?:GPU|MIG)-)?[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}\b": "<id>",
    r"\b(?:GPU-|0x)?[0-9a-f]{12,}\b": "<id>",
    r"\b(serial(?: ?(?:number|no\.?))?|uuid|unique[ _]?id)([\s:=#]+)\S+": r"\1\2<id>",
    # IPv4; then MAC, IPv6 and PCI addresses.
    r"\b\d{1,3}(?:\.\d{1,3}){3}\b": "<address>",
    r"\b[0-9a-f]{2,4}(?::{1,2}[0-9a-f]{1,4}){2,}(?:\.\d)?\b": "<address>",
}


def anonymous(text: str) -> str:
    for package in _PACKAGES:
        text = _name_modules(text, package)
    # No pattern can tell where a path with spaces ends.
    known = {sys.prefix, *sys.path, *os.environ.values()}
    for folder in _longest_first({path for path in known if path[:1] == "/" and " " in path}):
        text = text.replace(folder, "/")
    for pattern, replacement in _PATTERNS.items():
        text = re.sub(pattern, replacement, text, flags=re.IGNORECASE)
    for name in _longest_first(_own_names()):
        alone = rf"(?<![^\W_]){re.escape(name)}(?![^\W_])"
        text = re.sub(alone, "<name>", text, flags=re.IGNORECASE)
    return text


def _name_modules(text: str, package: str) -> str:
    """A traceback is of no use without our own files, so they get the names of their modules."""
    folder = re.escape(sys.modules[package].__path__[0])
    return re.sub(rf"{folder}([\w/]+)\.py", lambda file: package + file[1].replace("/", "."), text)


def _own_names() -> set[str]:
    host = socket.gethostname()
    names = {host, host.partition(".")[0]}
    names |= {os.environ.get(name, "") for name in ("USER", "LOGNAME", "SUDO_USER", "HOSTNAME")}
    with suppress(KeyError, OSError, RuntimeError):  # a container's user may have no name
        names.add(Path.home().name)
        names.add(getpass.getuser())
    return names


def _longest_first(texts: set[str]) -> list[str]:
    return sorted(filter(None, texts), key=len, reverse=True)
