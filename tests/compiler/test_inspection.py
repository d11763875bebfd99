from collections import Counter
from dataclasses import replace
from html.parser import HTMLParser

import pytest

import rockfuse as rf
from command import rockfuse
from rockfuse_runtime.program import Alternative, AtMost, Extent
from support import random

HOSTILE = '</text><script>alert("x")</script>&amp;'


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.links, self.ids, self.texts = Counter(), [], [], []
        self.feed(path.read_text())

    def handle_starttag(self, tag, attributes):
        self.tags[tag] += 1
        self.links += [it for key, it in attributes if key in ("href", "src")]
        self.ids += [f"#{it}" for key, it in attributes if key == "id"]

    def handle_data(self, data):
        self.texts.append(data)


@pytest.fixture(scope="module")
def graph():
    g = rf.Graph()
    x = g.input(HOSTILE, (2, 16), "float16")
    g.output("y", rf.linear(x, random((16, 16), "float16")).relu().sum(1))
    return g


def test_the_page_is_whole_and_keeps_names_as_text(graph, tmp_path):
    (program := rf.compile(graph, "gfx942")).save(tmp_path / "net.rfp")
    rockfuse("inspect", tmp_path / "net.rfp", "--html", tmp_path / "a page.html")
    page = Page(tmp_path / "a page.html")
    assert not page.tags["script"] and HOSTILE in page.texts
    assert page.links and set(page.links) <= set(page.ids)
    assert (page.tags["svg"], page.tags["path"]) == (2, len(program.launches) + 1)
    assert {"linear", "relu", "sum", "fused", "gpu", "llvm-ir"} <= set(page.texts)
    assert all(kernel.assembly in page.texts for kernel in program.kernels)


def test_a_program_whose_ir_is_foreign_still_gets_a_page(graph, tmp_path):
    program = rf.compile(graph, "gfx942")
    kernels = tuple(replace(it, source="IR of another release") for it in program.kernels)
    replace(program, kernels=kernels).save(tmp_path / "net.rfp")
    outcome = rockfuse("inspect", tmp_path / "net.rfp", "--html", tmp_path / "page.html")
    assert "left out" in outcome.err and "asm" in Page(tmp_path / "page.html").texts


def test_a_graph_and_a_program_print_their_ops(graph):
    assert str(graph).splitlines()[1:] == [
        "  linear -> float16[2, 16]",
        "  relu -> float16[2, 16]",
        "  sum -> float16[2]",
    ]
    assert str(rf.compile(graph, "gfx942")).splitlines()[1:] == ["  linear + relu", "  sum"]


def test_generous_bounds_are_shown_and_run_at_typical_sizes(tmp_path):
    g = rf.Graph()
    rows = rf.Dim("rows", 2**24, min=0, multiple_of=2, typical=64)
    x = g.input("x", (rows, 16))
    g.output("y", rf.linear(rf.linear(x, random((32, 16))), random((8, 32))).reshape(-1, 32))
    program, path = rf.compile(g, "gfx942"), tmp_path / "net.rfp"
    first, *others = program.launches
    small = Alternative((AtMost(Extent("rows"), 5),), (replace(first, alternatives=()),))
    replace(program, launches=(replace(first, alternatives=(small,)), *others)).save(path)

    shown = rockfuse("inspect", path, "--report").out
    assert "rows: 0 to 16777216 in steps of 2, typically 64" in shown
    assert "cannot reshape" in shown and "Workspace at rows = 64: 8 KiB" in shown
    assert shown.index("rows <= 5") < shown.index("otherwise")
    described = rockfuse("inspect", path, "--json", "--html", tmp_path / "page.html").json
    assert described["typical_workspace_bytes"] == program.workspace_at(rows=64)
    assert [buffer["nbytes"] for buffer in described["memory_plan"]] == [64 * 32 * 4]
    assert {"rows <= 5", "8 KiB"} <= set(Page(tmp_path / "page.html").texts)
    outcome = rockfuse("run", path, "--time")
    assert "at rows = 64" in outcome.err and "float32[16, 32]" in outcome.out
