"""Runs the command line in this process, whose compile workers are already warm."""

import contextlib
import io
import json
import sys
import warnings
from dataclasses import dataclass
from unittest import mock

from rockfuse.cli.main import main


@dataclass
class Outcome:
    status: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)


def rockfuse(*arguments, status=0):
    """Anything that would show the user a traceback escapes from here, and fails the test."""
    out, err = io.StringIO(), io.StringIO()
    with (
        mock.patch.object(sys, "argv", ["rockfuse", *map(str, arguments)]),
        contextlib.redirect_stdout(out),
        contextlib.redirect_stderr(err),
        warnings.catch_warnings(),
    ):
        warnings.simplefilter("always", UserWarning)
        try:
            main()
        except SystemExit as end:
            outcome = Outcome(end.code or 0, out.getvalue(), err.getvalue())
    assert outcome.status == status, outcome
    return outcome
