"""How commands print, and how they end."""

from __future__ import annotations

import json
import math
import sys
from collections.abc import Iterable, Sequence
from typing import Any

from rockfuse_runtime.errors import RunError

FAILED, BAD_INPUT = 1, 2


def status_of(error: BaseException) -> int:
    return FAILED if isinstance(error, RunError | MemoryError) else BAD_INPUT


def complain(message: object, kind: str = "error") -> None:
    print(f"{kind}: {message}", file=sys.stderr)


def print_json(data: Any) -> None:
    print(to_json(data))


def to_json(data: Any) -> str:
    """JSON has no infinity, so a number that is not finite becomes null."""

    def finite(item: Any) -> Any:
        if isinstance(item, dict):
            return {key: finite(value) for key, value in item.items()}
        if isinstance(item, list | tuple):
            return list(map(finite, item))
        return None if isinstance(item, float) and not math.isfinite(item) else item

    return json.dumps(finite(data), indent=1)


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Plain columns that are never cut, so that they survive a pipe or a paste."""
    cells = [list(header), *([("-" if it is None else str(it)) for it in row] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        print("  ".join(map(str.ljust, row, widths)).rstrip())
