"""Shared libraries whose functions are the methods of a Python object."""

import ctypes
import functools
import os
import subprocess
import sys
import traceback
from collections import Counter
from pathlib import Path

from rockfuse.toolchain import zig

INVALID_VALUE = 1
_WORDS = 11
_Handler = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_char_p, ctypes.POINTER(ctypes.c_uint64))


def put(address, value, kind=ctypes.c_uint64):
    kind.from_address(address).value = value


def as_int(word):
    """The upper half of a register that passes an int is undefined."""
    return word & 0xFFFFFFFF


class StandInLibrary:
    """Each method whose name starts with `prefix` is that function. `complaints` has bad calls."""

    prefix: str

    def __init__(self):
        self.calls, self.complaints = Counter(), []
        self._handler = _Handler(self._handle)

    def install(self, path, *, without=(), needing=()):
        """Writes the library, and leaves loading it to whoever finds it."""
        words = [f"a{number}" for number in range(_WORDS)]
        signature = ", ".join(f"long {word}" for word in words)
        handler = f"((int (*)(char *, long *)){ctypes.cast(self._handler, ctypes.c_void_p).value})"
        lines = [f"extern int {name}; int *use_{name} = &{name};" for name in needing]
        for name in dir(self):
            if name.startswith(self.prefix) and name not in without:
                body = f'return {handler}("{name}", (long[]){{{", ".join(words)}}});'
                lines.append(f"int {name}({signature}) {{ {body} }}")
        path.parent.mkdir(parents=True, exist_ok=True)
        (path.parent / "stubs.c").write_text("\n".join(lines))
        zig.run(["clang", "-fPIC", "-ffreestanding", "-c", "stubs.c"], path.parent)
        zig.run(
            ["ld.lld", "-shared", "stubs.o", "-soname", path.name, "-o", path.name], path.parent
        )
        return path

    def _handle(self, name, words):
        function = getattr(self, name.decode())
        self.calls[name.decode()] += 1
        try:
            return self.note(function(*words[: function.__code__.co_argcount - 1]) or 0)
        except Exception:
            self.complaints.append(traceback.format_exc())
            print(self.complaints[-1], file=sys.stderr)
            return INVALID_VALUE

    def note(self, status):
        return status


def in_a_process(test=None, **variables):
    """A process can hold a driver only once, so the test gets its own, and a folder."""
    if test is None:
        return functools.partial(in_a_process, **variables)
    file = Path(test.__code__.co_filename)

    def run(tmp_path):
        script = f"import pathlib, {file.stem} as m; m.{test.__name__}.body(pathlib.Path.cwd())"
        folders = [file.parent, Path(__file__).parent, os.environ.get("PYTHONPATH", "")]
        environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, folders))}
        environment |= {"ROCM_PATH": str(tmp_path / "rocm"), "CUDA_VISIBLE_DEVICES": ""}
        environment |= {name: value.format(folder=tmp_path) for name, value in variables.items()}
        command = [sys.executable, "-c", script]
        done = subprocess.run(
            command, env=environment, cwd=tmp_path, capture_output=True, text=True, timeout=300
        )
        assert done.returncode == 0, done.stderr

    run.body = test
    return run
