"""The environment variables that the runtime reads."""

from __future__ import annotations

import os

from rockfuse_runtime.errors import Error

FP16_ALT = "ROCKFUSE_FP16_ALT"


def check_fp16_alt(value: object, origin: str = "fp16_alt") -> int:
    """MIOpen's values: -1 is the default for the direction, 0 is off, 1 is on."""
    if value not in (-1, 0, 1, "-1", "0", "1"):
        raise Error(f"{origin} must be -1 (default), 0 (off) or 1 (on), not {value!r}")
    return int(value)


def fp16_alt_override(argument: int | None) -> bool | None:
    """What overrides every op's attribute: the argument if there is one, else the variable."""
    if argument is None:
        value = check_fp16_alt(os.environ.get(FP16_ALT, "").strip() or -1, FP16_ALT)
    else:
        value = check_fp16_alt(argument)
    return None if value == -1 else bool(value)
