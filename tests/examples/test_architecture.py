"""What docs/architecture.md shows is what the compiler does."""

import re
from importlib import resources
from pathlib import Path

import numpy as np
import pytest

import rockfuse as rf
import support
from custom_kernels import with_kernel
from rockfuse.build import compilation
from rockfuse.build.options import Options

PAGE = (Path(__file__).parents[2] / "docs" / "architecture.md").read_text()
EXCERPTS = dict(re.findall(r"```(?:mlir|text) (\w+)\n(.*?)```", PAGE, re.DOTALL))


def first_block(language):
    return re.search(rf"```{language}\n(.*?)```", PAGE, re.DOTALL)[1]


@pytest.mark.parametrize("stage", EXCERPTS)
def test_the_excerpts_are_real(stage):
    """Each line is part of a line of the dump, and they come in its order."""
    exec(first_block("python"), names := {})
    dump = compilation.show(compilation.Source.of(names["g"]), Options("gfx942"), stage)
    remaining = iter(dump.splitlines())
    for shown in EXCERPTS[stage].splitlines():
        pattern = ".*".join(re.escape(part.strip()) for part in shown.split("..."))
        assert any(re.search(pattern, line) for line in remaining), shown


@pytest.mark.parametrize("chip", ["gfx942", "gfx1100"])
def test_the_kernel_over_tiles_runs(chip):
    """No size is a multiple of its tile."""
    shapes = [(2, 45, 70), (2, 70, 50), (50,)]
    a, b, bias = (support.random(shape, "float16", seed) for seed, shape in enumerate(shapes))
    graph, inputs = support.graph_of(lambda _, a, b, bias: rf.relu(a @ b + bias), a, b, bias)
    program = support.compile_with(graph, chip, helper_kernels=False)
    program = with_kernel(program, "build_from_code", first_block("py"))
    expected = np.maximum(a.astype(float) @ b.astype(float) + bias, 0)
    support.assert_close(support.run(program, inputs)["y0"], expected)
    assert not program.kernels[0].resources.lds_bytes


def test_every_op_and_pass_is_listed():
    dialect = resources.files("rockfuse_dialects").joinpath("rock.irdl.mlir").read_text()
    ops = {f"rock.{name}" for name in re.findall(r"irdl.operation @(\w+)", dialect)}
    passes = (Path(rf.__file__).parent / "lowering" / "passes").glob("[!_]*.py")
    assert ops | {file.stem for file in passes} <= set(re.findall(r"`([\w.]+)`", PAGE))
