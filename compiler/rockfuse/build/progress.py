"""A progress bar that shows only on a terminal."""

from __future__ import annotations

import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager


@contextmanager
def progress_bar(description: str, total: int) -> Iterator[Callable[[], None]]:
    """Yields what advances the bar by one."""
    in_front = threading.current_thread() is threading.main_thread()
    if total < 2 or not (in_front and sys.stderr and sys.stderr.isatty()):
        yield lambda: None
        return
    from rich.console import Console  # slow to import, and rarely needed
    from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeElapsedColumn

    columns = ("{task.description}", BarColumn(), MofNCompleteColumn(), TimeElapsedColumn())
    with Progress(*columns, console=Console(stderr=True), transient=True) as bar:
        task = bar.add_task(description, total=total)
        yield lambda: bar.advance(task)
