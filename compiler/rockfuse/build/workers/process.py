"""One worker process.

MLIR aborts a process that also holds the HIP runtime, and a fatal LLVM error ends its process.
Workers are plain subprocesses: multiprocessing would run the user's script again, or fork a
loaded runtime.
"""

from __future__ import annotations

import mmap
import os
import pickle
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from rockfuse.build import settings
from rockfuse_runtime.errors import RunError

_COMMAND = [sys.executable, "-P", "-m", "rockfuse.lowering.worker"]


class CrashError(RunError):
    """The process ended in the middle of a request."""


class Worker:
    """It compiles, unless it is given another `command`, and a `title` for messages."""

    def __init__(self, command: Sequence[str] = (), title: str = "a compile worker") -> None:
        self._title = title
        # It finds the packages where we did. It does no linear algebra, so BLAS gets no threads.
        paths = os.pathsep.join(filter(None, _package_roots()))
        environment = {**os.environ, "PYTHONPATH": paths, "OPENBLAS_NUM_THREADS": "1"}
        try:
            self._log = tempfile.TemporaryFile()  # noqa: SIM115  (it lives as long as the process)
            self.process = subprocess.Popen(
                [*(command or _COMMAND), str(os.getpid())],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=self._log,
                env=environment,
                start_new_session=True,  # Ctrl-C is the parent's to handle
            )
        except OSError as error:
            raise RunError(f"cannot start {title}: {error}") from error

    def ask(self, request: object, time_limit: float | None = None) -> Any:
        requests, replies = self.process.stdin, self.process.stdout
        assert requests is not None and replies is not None
        seconds = time_limit or settings.compile_timeout()
        watchdog = threading.Timer(seconds, self.kill)
        watchdog.daemon = True
        watchdog.start()
        try:
            pickle.dump(request, requests)
            requests.flush()
            return pickle.load(replies)
        except (OSError, EOFError, ValueError, pickle.UnpicklingError):
            self.kill()
            status = self.process.wait()
            watchdog.join(0.1)
            if watchdog.finished.is_set():
                advice = "" if time_limit else f"; {settings.COMPILE_TIMEOUT} sets that limit"
                raise RunError(
                    f"{self._title} gave no answer in {seconds} s, and was stopped{advice}"
                ) from None
            raise self._failure(status) from None
        finally:
            watchdog.cancel()

    def resident_bytes(self) -> int:
        try:
            pages = Path(f"/proc/{self.process.pid}/statm").read_text().split()[1]
        except OSError:  # it has ended, which the next request finds out
            return 0
        return int(pages) * mmap.PAGESIZE

    def kill(self) -> None:
        """Also ends a linker that it has started."""
        if self.process.returncode is None:
            with suppress(ProcessLookupError):
                os.killpg(self.process.pid, signal.SIGKILL)

    def stop(self) -> None:
        self.kill()
        self.process.wait()
        for stream in (self.process.stdin, self.process.stdout, self._log):
            with suppress(OSError):
                stream.close()  # type: ignore[union-attr]

    def _failure(self, status: int) -> RunError:
        self._log.seek(0)
        said = self._log.read().decode(errors="replace").strip()[-2000:]
        if "ModuleNotFoundError" in said or "ImportError" in said:
            return RunError(
                f"the compiler's toolchain is incomplete ({said.splitlines()[-1]}); "
                "`rockfuse doctor` says what to install"
            )
        guess = f"out of memory? {settings.WORKERS}=1 needs the least"
        reason = said or (guess if status == -signal.SIGKILL else "no message")
        return CrashError(f"{self._title} ended with status {status}: {reason}")


def _package_roots() -> list[str]:
    names = ("rockfuse", "rockfuse_dialects", "rockfuse_runtime")
    roots = [str(Path(sys.modules[name].__path__[0]).parent) for name in names]
    return [os.environ.get("PYTHONPATH", ""), *dict.fromkeys(roots)]
