"""A compile worker. Whatever goes wrong in a request becomes its reply."""

from __future__ import annotations

import sys
import traceback

from rockfuse.build.workers.protocol import Request
from rockfuse.build.workers.serving import serve_parent
from rockfuse.lowering.worker import requests
from rockfuse_dialects import rock
from rockfuse_runtime.errors import Error, RunError

# Emitting an epilogue recurses once for each of its ops.
_RECURSION_LIMIT = 5000


def _answer(request: Request) -> object:
    try:
        return requests.serve(request)
    except Error as error:
        return error
    except (OSError, MemoryError) as error:
        return RunError(f"the compiler could not go on: {str(error) or 'out of memory'}")
    except Exception:
        return RunError(f"the compiler failed; please report this:\n{traceback.format_exc()}")


def main() -> None:
    sys.setrecursionlimit(_RECURSION_LIMIT)
    with rock.context():
        serve_parent(_answer)


if __name__ == "__main__":
    main()
