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


def graph():
    g = rf.Graph()
    x = g.input("image", (rf.Dim("batch", max=4), 8, 5, 5), "float16", "nhwc")
    total = g.parameter("total", np.zeros(16, np.float32))
    y = rf.conv2d(x, FILTERS, padding=1).relu().float().mean((2, 3))
    g.update(total, total + y.sum(0))
    g.output("y", y)
    return g


def write(folder):
    folder.mkdir(parents=True)
    model = rf.load(rf.compile(graph(), "gfx942"), "sim")
    model.program.save(folder / "program.rfp")
    model(image=IMAGE)
    model.save_state_dict(folder / "checkpoint.safetensors")
    options, database = Options("gfx942", solver="implicit_gemm"), Database(folder / "tuning.db")
    list(search.tune(Source.of(graph()), options, model.device, database, search.Limits(2)))


if __name__ == "__main__":
    write(Path(sys.argv[1]))
