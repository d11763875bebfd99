"""A worker process's own side: it reads pickled requests from its parent, and answers each."""

from __future__ import annotations

import os
import pickle
import sys
import threading
import time
from collections.abc import Callable
from typing import Any, NoReturn


def _end_with(parent: int) -> None:
    """A parent that was killed closes no pipe that a busy worker would notice."""
    while os.getppid() == parent:
        time.sleep(0.5)
    os._exit(1)


def serve_parent(answer: Callable[[Any], object]) -> NoReturn:
    threading.Thread(target=_end_with, args=[int(sys.argv[1])], daemon=True).start()
    # Replies keep the real stdout to themselves: LLVM and GPU drivers print to it.
    replies = os.fdopen(os.dup(sys.stdout.fileno()), "wb")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
    while True:
        try:
            request = pickle.load(sys.stdin.buffer)
        except EOFError:
            os._exit(0)  # tearing MLIR down takes time and serves nobody
        pickle.dump(answer(request), replies)
        replies.flush()
