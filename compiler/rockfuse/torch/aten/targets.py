"""What a node's target is."""

from __future__ import annotations

from typing import Any

import torch

_UNDECLARED_VIEWS = {"_unsafe_view", "unsafe_split", "unsafe_split_with_sizes"}


def name_of(target: Any) -> str:
    return target.overloadpacket.__name__


def is_view(target: Any) -> bool:
    is_op = isinstance(target, torch._ops.OpOverload)
    return is_op and (target.is_view or name_of(target) in _UNDECLARED_VIEWS)
