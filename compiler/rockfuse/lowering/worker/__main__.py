"""A worker process: reads pickled requests from its parent, and answers each in turn."""

from __future__ import annotations

import os
import pickle
import sys
import threading
import time
import traceback

from rockfuse.lowering.worker import requests
from rockfuse_dialects import rock
from rockfuse_runtime.errors import Error, RunError

# Emitting an epilogue recurses once for each of its ops.
_RECURSION_LIMIT = 5000


def _end_with(parent: int) -> None:
    """A parent that was killed closes no pipe that a busy worker would notice."""
    while os.getppid() == parent:
        time.sleep(0.5)
    os._exit(1)


def main() -> None:
    threading.Thread(target=_end_with, args=[int(sys.argv[1])], daemon=True).start()
    # Replies keep the real stdout to themselves: LLVM prints to it.
    replies = os.fdopen(os.dup(sys.stdout.fileno()), "wb")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
    sys.setrecursionlimit(_RECURSION_LIMIT)
    with rock.context():
        while True:
            try:
                request = pickle.load(sys.stdin.buffer)
            except EOFError:
                os._exit(0)  # tearing MLIR down takes time and serves nobody
            reply: object
            try:
                reply = requests.serve(request)
            except Error as error:
                reply = error
            except (OSError, MemoryError) as error:
                reply = RunError(f"the compiler could not go on: {str(error) or 'out of memory'}")
            except Exception:
                reply = RunError(
                    f"the compiler failed; please report this:\n{traceback.format_exc()}"
                )
            pickle.dump(reply, replies)
            replies.flush()


if __name__ == "__main__":
    main()
