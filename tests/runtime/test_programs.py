import json
import re
import subprocess
import sys
import textwrap
import zipfile
from dataclasses import replace

import numpy as np
import pytest

import rockfuse as rf
import support
from rockfuse.simulator.device import Simulator
from rockfuse_runtime.loader import read_program
from rockfuse_runtime.program import Alternative, NoRoom
from samples import SAMPLES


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
        (
            lambda manifest, _: manifest["program"].update(target=3),
            "checksum of 'program'.*altered",
        ),
        (lambda _, members: members.update(weights=b"0"), "checksum of 'weights'"),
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


def with_argument(program, space, **fields):
    def changed(launch):
        arguments = (replace(it, **fields) if it.space == space else it for it in launch.arguments)
        return replace(launch, arguments=tuple(arguments))

    return replace(program, launches=tuple(map(changed, program.launches)))


def with_alternative(program, condition, **fields):
    alternative = Alternative((condition,), (replace(program.launches[0], **fields),))
    return with_first(program, "launches", alternatives=(alternative,))


def with_first(program, group, **fields):
    first, *others = getattr(program, group)
    return replace(program, **{group: (replace(first, **fields), *others)})


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda it: replace(it, workspace_bytes=16), "outside the 16 bytes of its workspace"),
        (lambda it: with_argument(it, "workspace", offset=-16), "offset -16"),
        (lambda it: with_argument(it, "workspace", offset=1 << 40), "outside"),
        (lambda it: with_argument(it, "output", nbytes=1 << 20), "bytes of its output"),
        (lambda it: with_argument(it, "input", offset=16, nbytes=0), "bytes of its input"),
        (lambda it: with_argument(it, "constant", name="w9"), "constant 'w9', which does not"),
        (lambda it: with_first(it, "launches", kernel=99), "names kernel 99"),
        (lambda it: with_alternative(it, NoRoom(), kernel=98), "names kernel 98"),
        (lambda it: with_alternative(it, NoRoom("other")), "'other'} is no"),
        (lambda it: with_first(it, "kernels", threads=4096), "impossible grid"),
        (lambda it: with_first(it, "kernels", workgroups=(1 << 39,)), "impossible grid"),
        (lambda it: with_first(it, "inputs", dtype="object"), "impossible type"),
        (lambda it: with_first(it, "parameters", shape=(3,)), "impossible|does not fit"),
        (lambda it: replace(it, open_sizes=()), "impossible"),
        (lambda it: replace(it, target=3), "3 is no str"),
    ],
)
def test_a_manifest_that_disagrees_with_itself_is_refused(change, message, tmp_path):
    change(read_program(SAMPLES / "program.rfp")).save(path := tmp_path / "net.rfp")
    with pytest.raises(rf.Error, match=f"net.rfp is damaged.*({message})"):
        rf.load(path, "sim")


def test_a_program_for_another_chip_is_refused_by_both_names():
    with pytest.raises(rf.Error, match=r"for gfx942, but the device is .*gfx1100"):
        rf.load(SAMPLES / "program.rfp", Simulator("gfx1100"))


def test_a_program_that_no_card_with_its_chip_could_hold_earns_a_warning(recwarn):
    g = rf.Graph()
    g.output("y", g.input("x", (5 << 28,)).relu())
    rf.compile(g, "gfx1100")
    assert not recwarn.list
    with pytest.warns(UserWarning, match="10,737,418,240 bytes.*largest card with a gfx1032 has 8"):
        rf.compile(g, "gfx1032")


def test_a_file_that_would_unpack_to_too_much_is_refused_unread(tmp_path):
    with zipfile.ZipFile(path := tmp_path / "net.rfp", "w") as archive:
        archive.writestr("manifest.json", b"{}")
        archive.infolist()[0].file_size = 1 << 31
    with pytest.raises(rf.Error, match="would unpack to 2,147,483,648 bytes"):
        rf.load(path)


def test_the_runtime_runs_a_program_without_the_compiler(program, tmp_path):
    """Without a GPU it gets as far as asking for one."""
    x, model = support.random((5, 24), "bfloat16"), support.load(program)
    program.save(tmp_path / "net.rfp")
    np.save(tmp_path / "x.npy", x.astype(np.float64))
    script = """
        import sys
        sys.modules.update(dict.fromkeys(["rockfuse", "rockfuse_dialects", "mlir", "llvmlite"]))
        import numpy as np, rockfuse_runtime
        np.save("y.npy", rockfuse_runtime.load("net.rfp")(x=np.load("x.npy"))["y"].astype("f4"))
    """
    command = [sys.executable, "-c", textwrap.dedent(script)]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    if model.device.kind == "sim":
        assert re.search("no GPU was found|compiled for gfx942", done.stderr)
    else:
        np.testing.assert_array_equal(np.load(tmp_path / "y.npy"), model(x=x)["y"].astype("f4"))
