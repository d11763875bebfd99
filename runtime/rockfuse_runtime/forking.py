"""Locks that a forked child can take, though the threads that held them did not come along."""

from __future__ import annotations

import concurrent.futures.thread  # noqa: F401  (its hook stops all pools, so must run after ours)
import os
import threading
from typing import Any, TypeVar
from weakref import WeakSet

LockT = TypeVar("LockT")

_registry = threading.Lock()
_awaited: WeakSet[Any] = WeakSet()
_freed: WeakSet[Any] = WeakSet()
_held: list[Any] = []


def freed_in_child(lock: LockT) -> LockT:
    """For a lock whose data is sound at every moment."""
    _freed.add(lock)
    return lock


def awaited_by_fork(lock: LockT) -> LockT:
    """For work that a child must not see half done. Its holder must take no other such lock."""
    with _registry:
        _awaited.add(lock)
    return lock


def _before_fork() -> None:
    _registry.acquire()
    for lock in list(_awaited):
        lock.acquire()
        _held.append(lock)


def _after_fork() -> None:
    while _held:
        _held.pop().release()
    _registry.release()


def _in_child() -> None:
    for lock in _freed:
        lock._at_fork_reinit()  # as the standard library's logging does
    _after_fork()


os.register_at_fork(before=_before_fork, after_in_parent=_after_fork, after_in_child=_in_child)
