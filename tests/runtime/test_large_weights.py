"""Saving and loading hold no second copy of the weights. Each peak is a fresh process's."""

import subprocess
import sys

import numpy as np
import pytest
import safetensors.numpy

import rockfuse as rf
from rockfuse_runtime import tensor_files
from rockfuse_runtime.loader import read_program

MIB = 1 << 20
SCRIPT = """
import re, sys
import rockfuse as rf

def peak():
    return int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]) << 10

rf.load("small.rfp", "sim")
print(peak())
model = rf.load("large.rfp", "sim")
model.program.save("again.rfp")
model.save_state_dict("state")
model.load_state_dict("state")
assert model(row=[-1 % int(sys.argv[1])])["y"][0, -1] == int(sys.argv[1]) - 1
print(peak())
"""


def table_program(rows):
    """One parameter, in which each row of 1 MiB holds its own number."""
    g = rf.Graph()
    table = np.broadcast_to(np.arange(rows, dtype=np.float32)[:, None], (rows, MIB // 4))
    g.output("y", rf.embedding(g.input("row", (1,), "int32"), g.parameter("table", table)))
    return rf.compile(g, "gfx942")


def peaks(folder, rows):
    table_program(1).save(folder / "small.rfp")
    table_program(rows).save(folder / "large.rfp")
    command = [sys.executable, "-c", SCRIPT, str(rows)]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return [int(number) for number in done.stdout.split()]


def test_loading_and_saving_add_little_to_the_devices_copy(tmp_path):
    before, after = peaks(tmp_path, 128)
    assert after - before < (128 + 64) * MIB
    assert (tmp_path / "again.rfp").read_bytes() == (tmp_path / "large.rfp").read_bytes()
    table = safetensors.numpy.load_file(tmp_path / "state")["table"]
    np.testing.assert_array_equal(table[:, ::4099].T, [np.arange(128)] * 64)


@pytest.mark.slow
def test_a_gigabyte_of_weights_peaks_under_1_3(tmp_path):
    peak = peaks(tmp_path, 1024)[1]
    print(f"{peak / 1e9:.2f} GB")
    assert peak < 1.3e9


def test_a_mapped_file_may_be_replaced_but_not_written_over(tmp_path):
    table_program(20).save(path := tmp_path / "net.rfp")
    replaced = read_program(path)
    table_program(21).save(path)
    written_over = read_program(path)
    path.write_bytes(b"other")
    assert rf.load(replaced, "sim")(row=[19])["y"][0, 0] == 19
    with pytest.raises(rf.Error, match=r"net\.rfp was written over"):
        rf.load(written_over, "sim")


TENSORS = {
    "odd": np.arange(3, dtype=np.int8),
    "transposed": np.arange(6, dtype=np.float32).reshape(2, 3).T,
    "scalar": np.array(7),
    "empty": np.zeros((0, 4), np.float16),
    "\u5165": np.array([True, False]),
}


def test_tensor_files_agree_with_the_safetensors_library(tmp_path):
    tensor_files.save(tmp_path / "ours", TENSORS)
    theirs = safetensors.numpy.load_file(tmp_path / "ours")
    safetensors.numpy.save_file(theirs, tmp_path / "theirs", {"key": "value"})
    ours, metadata = tensor_files.load(tmp_path / "theirs")
    assert metadata == {"key": "value"}
    for name, array in TENSORS.items():
        np.testing.assert_array_equal(ours[name], array, strict=True)


@pytest.mark.parametrize(
    "change",
    [
        lambda data: b"",
        lambda data: data + b"\0",
        lambda data: b"\xff" * 8 + data[8:],
        lambda data: data.replace(b"[3,2]", b"[3,3]"),
        lambda data: data.replace(b"[0,4]", b"[-1] "),
        lambda data: data.replace(b"[0,8]", b"[1,9]"),
        lambda data: data.replace(b'"shape"', b'"shapo"'),
        lambda data: data.replace(b"F32", b"F64"),
    ],
)
def test_a_malformed_tensor_file_is_refused(change, tmp_path):
    (tmp_path / "bad").write_bytes(change(b"".join(tensor_files.serialize(TENSORS))))
    with pytest.raises(rf.Error, match="bad is damaged"):
        tensor_files.load(tmp_path / "bad")
