import json
import zipfile

import numpy as np
import pytest

import rockfuse as rf
import support


@pytest.fixture
def program(one_target):
    g = rf.Graph()
    x = g.input("x", (rf.Dim("batch", max=8), 24), "bfloat16")
    g.output("y", rf.linear(x, support.random((16, 24), "bfloat16")).relu())
    return rf.compile(g, one_target)


def rewritten(path, change):
    with zipfile.ZipFile(path) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    manifest = json.loads(members["manifest.json"])
    change(manifest, members)
    with zipfile.ZipFile(path, "w") as archive:
        for name, data in {**members, "manifest.json": json.dumps(manifest)}.items():
            archive.writestr(name, data)
    return path


def test_a_saved_program_is_the_same_program(program, tmp_path):
    program.save(path := tmp_path / "a net.rfp")
    original, x = support.load(program), support.random((5, 24), "bfloat16")
    loaded = rf.load(path, original.device)
    assert loaded.program == program
    np.testing.assert_array_equal(loaded(x=x)["y"], original(x=x)["y"])
    loaded.program.save(tmp_path / "again.rfp")
    assert path.read_bytes() == (tmp_path / "again.rfp").read_bytes()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda manifest, _: manifest.update(version=99), "version 99.*upgrade"),
        (lambda manifest, _: manifest.update(format="other"), "no rockfuse program"),
        (lambda manifest, _: manifest["program"].update(target=3), "3 is no str"),
        (lambda _, members: members.update(weights=b"0"), "checksum of weights"),
        (lambda _, members: members.pop("kernels/0/code_object"), "damaged"),
    ],
)
def test_an_altered_file_is_refused(program, tmp_path, change, message):
    program.save(path := tmp_path / "net.rfp")
    with pytest.raises(rf.Error, match=message):
        rf.load(rewritten(path, change))


def test_a_cut_or_missing_file_is_refused(program, tmp_path):
    program.save(path := tmp_path / "net.rfp")
    path.write_bytes(path.read_bytes()[:-100])
    with pytest.raises(rf.Error, match="damaged"):
        rf.load(path)
    with pytest.raises(rf.Error, match="cannot read"):
        rf.load(tmp_path / "absent.rfp")
    with pytest.raises(rf.Error, match="cannot write"):
        program.save(tmp_path / "absent" / "net.rfp")
