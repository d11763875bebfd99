"""Runs a script in a process of its own, with a small graph at hand."""

import os
import subprocess
import sys
import textwrap
import time
from pathlib import Path

PRELUDE = """
import os, signal, sys, time
import numpy as np
import rockfuse as rf

def graph(width=8):
    g = rf.Graph()
    w = g.parameter("w", np.full((width, 600), 0.5))
    g.output("y", (g.input("x", (2, width)) @ w).relu().sum(1))
    return g

def check(program, width=8):
    y = rf.load(program, "sim")(x=np.ones((2, width)))["y"]
    assert y.tolist() == [300 * width] * 2, y

def refusal(action):
    try:
        action()
    except rf.Error as error:
        return str(error)
    raise AssertionError("it was not refused")
"""


def start(script, *arguments, **variables):
    return subprocess.Popen(
        [sys.executable, "-c", PRELUDE + textwrap.dedent(script), *map(str, arguments)],
        env={**os.environ, **{key: str(it) for key, it in variables.items()}},
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )


def finish(process, status=0, seconds=90):
    try:
        out, err = process.communicate(timeout=seconds)
    finally:
        process.kill()
    assert process.returncode == status, err
    return out, err


def workers_of(parent):
    """A worker's command line ends in its parent's number. That of a dead process is empty."""
    found = []
    for entry in Path("/proc").glob("[0-9]*/cmdline"):
        try:
            if entry.read_bytes().endswith(f"rockfuse.lowering.worker\0{parent}\0".encode()):
                found.append(int(entry.parent.name))
        except OSError:
            continue
    return found


def wait_until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.01)
    return result
