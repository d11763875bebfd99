"""The code of each page runs, in order, and its links lead somewhere."""

import re
import shlex
from pathlib import Path

import pytest

import onnx_cases
from command import rockfuse
from onnx_cases import OPS
from rockfuse.hardware import chips

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


@pytest.mark.filterwarnings("error:rockfuse leaves", "ignore:no GPU was found")
@pytest.mark.parametrize("page", PAGES, ids=lambda it: it.name)
def test_the_code_runs(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("examples").symlink_to(ROOT / "examples")
    names = {}
    for language, code in re.findall(r"```(python|sh)\n(.*?)```", page.read_text(), re.DOTALL):
        if language == "python":
            exec(compile(code, page.name, "exec"), names)
        for line in re.findall("^rockfuse (.*)", code, re.MULTILINE):
            rockfuse(*shlex.split(line, comments=True))


@pytest.mark.parametrize("page", PAGES, ids=lambda it: it.name)
def test_the_links_hold(page):
    for path, anchor in re.findall(r"\]\(([^):#]*)#?([^):]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists()
        if anchor:
            titles = re.findall("^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [it.lower().replace(" ", "-") for it in titles]


def test_the_tables_are_complete():
    onnx, targets = ((ROOT / "docs" / it).read_text() for it in ("onnx.md", "targets.md"))
    assert set(OPS) <= set(re.findall(r"\w+", onnx)) and f"{len(OPS)} ops" in onnx
    assert f"| {sum(not onnx_cases.exclusion(it) for it in onnx_cases.cases())} | run |" in onnx
    assert set(chips.CHIPS) <= set(re.findall(r"\w+", targets))
