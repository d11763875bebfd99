"""Worker processes, which stay alive between requests.

MLIR aborts a process that also holds the HIP runtime, and a fatal LLVM error ends its process.
Workers are plain subprocesses: multiprocessing would run the user's script again, or fork a
loaded runtime.
"""

from __future__ import annotations

import atexit
import os
import pickle
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import suppress
from typing import Any

from rockfuse import cache, settings
from rockfuse.workers.protocol import Request
from rockfuse_runtime.errors import Error, RunError

_COMMAND = [sys.executable, "-P", "-m", "rockfuse.lowering.worker"]


class Worker:
    def __init__(self) -> None:
        self._log = tempfile.TemporaryFile()  # noqa: SIM115  (it lives as long as the process)
        # It finds the packages where we did. It does no linear algebra, so BLAS gets no threads.
        paths = os.pathsep.join(filter(None, _package_roots()))
        environment = {**os.environ, "PYTHONPATH": paths, "OPENBLAS_NUM_THREADS": "1"}
        self.process = subprocess.Popen(
            _COMMAND,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._log,
            env=environment,
            start_new_session=True,  # Ctrl-C is the parent's to handle
        )

    def ask(self, request: Request) -> Any:
        requests, replies = self.process.stdin, self.process.stdout
        assert requests is not None and replies is not None
        try:
            pickle.dump(request, requests)
            requests.flush()
            return pickle.load(replies)
        except (OSError, EOFError, ValueError, pickle.UnpicklingError):
            self.process.kill()
            status = self.process.wait()
            self._log.seek(0)
            said = self._log.read().decode(errors="replace").strip()[-2000:]
        if "ModuleNotFoundError" in said or "ImportError" in said:
            raise RunError(
                f"the compiler's toolchain is incomplete ({said.splitlines()[-1]}); "
                "`rockfuse doctor` says what to install"
            )
        raise RunError(f"a compile worker ended with status {status}: {said or 'no message'}")

    def stop(self) -> None:
        self.process.kill()
        self.process.wait()
        for stream in (self.process.stdin, self.process.stdout, self._log):
            with suppress(OSError):
                stream.close()  # type: ignore[union-attr]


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
        keys = [["reply", repr(request)] for request in requests]
        replies = [pickle.loads(data) if (data := cache.get(key)) else None for key in keys]
        for _ in range(len(replies) - replies.count(None)):
            on_reply()
        busy: set[Worker] = set()
        with ThreadPoolExecutor(settings.workers(), "rockfuse-compile") as threads:
            missing = (number for number, reply in enumerate(replies) if reply is None)
            tasks = {
                threads.submit(self._send, requests[number], busy): number for number in missing
            }
            try:
                for task in as_completed(tasks):
                    replies[tasks[task]] = task.result()
                    cache.put(keys[tasks[task]], pickle.dumps(task.result()))
                    on_reply()
            except BaseException:
                threads.shutdown(wait=False, cancel_futures=True)
                for worker in list(busy):
                    worker.process.kill()
                raise
        return replies

    def stop(self) -> None:
        with self._lock:
            while self._idle:
                self._idle.pop().stop()

    def _send(self, request: Request, busy: set[Worker]) -> Any:
        worker = self._take()
        busy.add(worker)
        try:
            reply = worker.ask(request)
        except BaseException:
            worker.stop()
            raise
        finally:
            busy.discard(worker)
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


def _package_roots() -> list[str]:
    names = ("rockfuse", "rockfuse_dialects", "rockfuse_runtime")
    roots = [os.path.dirname(sys.modules[name].__path__[0]) for name in names]  # noqa: PTH120
    return [os.environ.get("PYTHONPATH", ""), *dict.fromkeys(roots)]


POOL = Pool()
atexit.register(POOL.stop)
# A forked child must not talk to its parent's workers.
os.register_at_fork(after_in_child=POOL.__init__)  # type: ignore[misc]
