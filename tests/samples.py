"""Files as a release stored them. Every later release must open them, so they never change.

For a new version of a format, run this file with a new folder to write them to.
"""

import sys
from pathlib import Path

import numpy as np

import rockfuse as rf
from rockfuse.build.compilation import Source
from rockfuse.build.options import Options
from rockfuse.build.tuning_database import Database
from rockfuse.tuning import search

SAMPLES = Path(__file__).parent / "data" / "version 1"
IMAGE = np.cos(np.arange(2 * 8 * 5 * 5)).reshape(2, 8, 5, 5).astype(np.float16)
FILTERS = np.sin(np.arange(16 * 8 * 3 * 3)).reshape(16, 8, 3, 3).astype(np.float16)
SEQUENCE = np.cos(np.arange(3 * 2 * 8)).reshape(3, 2, 8).astype(np.float16)
RECURRENT = (np.sin(np.arange(1200 * 300) ** 0.5).reshape(-1, 300) / 64).astype(np.float16)
RNN_INPUTS = {"x": SEQUENCE, "recurrent": RECURRENT}


def graph():
    g = rf.Graph()
    x = g.input("image", (rf.Dim("batch", max=4), 8, 5, 5), "float16", "nhwc")
    total = g.parameter("total", np.zeros(16, np.float32))
    y = rf.conv2d(x, FILTERS, padding=1).relu().float().mean((2, 3))
    g.update(total, total + y.sum(0))
    g.output("y", y)
    return g


def grid_rnn():
    """For gfx90a, it has a grid barrier and FP16 ALT twins."""
    g = rf.Graph()
    weights = {
        "weight_ih_l0": g.constant(np.sin(np.arange(1200 * 8)).reshape(-1, 8) / 4, "float16")
    }
    weights["weight_hh_l0"] = g.input("recurrent", RECURRENT.shape, "float16")
    g.output("y", rf.lstm(g.input("x", SEQUENCE.shape, "float16"), weights)[0])
    return g


def open_sizes():
    """Version 2 on: it has formulas, conditions, alternatives and a read-back."""
    g = rf.Graph()
    sides = (rf.Dim(name, max=512, typical=200) for name in ("height", "width"))
    y = rf.conv2d(g.input("image", (2, 8, *sides), "float16", "nhwc"), FILTERS).float()
    g.output("y", y[y > 0.5])
    return g


def write(folder):
    folder.mkdir(parents=True)
    model = rf.load(rf.compile(graph(), "gfx942"), "sim")
    model.program.save(folder / "program.rfp")
    rf.compile(grid_rnn(), "gfx90a").save(folder / "grid_rnn.rfp")
    rf.compile(open_sizes(), "gfx1100").save(folder / "open_sizes.rfp")
    model(image=IMAGE)
    model.save_state_dict(folder / "checkpoint.safetensors")
    options, database = Options("gfx942", solver="implicit_gemm"), Database(folder / "tuning.db")
    list(search.tune(Source.of(graph()), options, model.device, database, search.Limits(2)))


if __name__ == "__main__":
    write(Path(sys.argv[1]))
