"""Worker processes that stay alive between requests, and the cache of their replies."""

from __future__ import annotations

import atexit
import io
import os
import pickle
import threading
from collections.abc import Callable, Collection, Iterator, Sequence
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from contextlib import suppress
from queue import Empty, SimpleQueue
from typing import Any

from rockfuse.build import cache, settings
from rockfuse.build.workers.process import CrashError, Worker
from rockfuse.build.workers.protocol import Request
from rockfuse_runtime.errors import Error

# MLIR's context never frees a type or an attribute, and the heap keeps what a large kernel took.
# A worker grows by about 1 MB a kernel, and a new one starts in a second.
_MAX_WORKER_BYTES = 600_000_000


class _Batch:
    """The workers that are busy with one caller's requests."""

    def __init__(self) -> None:
        self._busy: set[Worker] = set()
        self._abandoned = False

    def ask(self, worker: Worker, request: Request) -> Any:
        self._busy.add(worker)
        try:
            if self._abandoned:
                raise CancelledError
            return worker.ask(request)
        finally:
            self._busy.discard(worker)

    def abandon(self) -> None:
        self._abandoned = True
        for worker in list(self._busy):
            worker.kill()


class Pool:
    def __init__(self) -> None:
        self._idle: list[Worker] = []
        self._lock = threading.Lock()

    def ask(self, request: Request) -> Any:
        return self.ask_all([request])[0]

    def ask_all(
        self, requests: Sequence[Request], on_reply: Callable[[], None] = lambda: None
    ) -> list[Any]:
        """The replies in order, from the cache where it has them."""
        keys = [(b"reply", _fingerprint(request)) for request in requests]
        replies = [pickle.loads(data) if (data := cache.get(key)) else None for key in keys]
        for _ in range(len(replies) - replies.count(None)):
            on_reply()
        batch = _Batch()
        with ThreadPoolExecutor(settings.workers(), "rockfuse-compile") as threads:
            missing = (number for number, reply in enumerate(replies) if reply is None)
            try:
                tasks = {threads.submit(self._send, requests[it], batch): it for it in missing}
                for task in _as_completed(tasks):
                    replies[tasks[task]] = task.result()
                    cache.put(keys[tasks[task]], pickle.dumps(task.result()))
                    on_reply()
            except BaseException:
                threads.shutdown(wait=False, cancel_futures=True)
                batch.abandon()
                raise
        return replies

    def stop(self) -> None:
        with self._lock:
            while self._idle:
                self._idle.pop().stop()

    def _send(self, request: Request, batch: _Batch) -> Any:
        try:
            return self._send_once(request, batch)
        except CrashError:  # it may have been killed from outside
            return self._send_once(request, batch)

    def _send_once(self, request: Request, batch: _Batch) -> Any:
        worker = self._take()
        try:
            reply = batch.ask(worker, request)
        except BaseException:
            worker.stop()
            raise
        if worker.resident_bytes() > _MAX_WORKER_BYTES:
            worker.stop()
        else:
            with self._lock:
                self._idle.append(worker)
        if isinstance(reply, Error):
            raise reply
        return reply

    def _take(self) -> Worker:
        with self._lock:
            while self._idle:
                worker = self._idle.pop()
                if worker.process.poll() is None:
                    return worker
                worker.stop()
        return Worker()


def _as_completed(tasks: Collection[Future[Any]]) -> Iterator[Future[Any]]:
    """Wakes now and then: if another thread gets a Ctrl-C, nothing interrupts a plain wait."""
    done: SimpleQueue[Future[Any]] = SimpleQueue()
    for task in tasks:
        task.add_done_callback(done.put)
    left = len(tasks)
    while left:
        with suppress(Empty):
            yield done.get(timeout=0.2)
            left -= 1


def _fingerprint(request: Request) -> bytes:
    """All that the worker is told. Without pickle's memo, equal requests give equal bytes."""
    pickler = pickle.Pickler(data := io.BytesIO())
    pickler.fast = True
    pickler.dump(request)
    return data.getvalue()


POOL = Pool()
atexit.register(POOL.stop)
# A forked child must not talk to its parent's workers.
os.register_at_fork(after_in_child=POOL.__init__)  # type: ignore[misc]
