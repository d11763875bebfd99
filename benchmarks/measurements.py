"""Reads recorded times of GEMMs and convolutions, for fit.py.

- What sweep.py wrote, or a report of `rockfuse check` on a GPU.
- A CSV table of convolutions, with a driver line in `problem` and its time in `ms`. The columns
  `block_m`, `block_n`, `block_k`, `waves_m` and `waves_n` may give the tile.
- A CSV table of products, with `m`, `n`, `k`, and `us` or `percent_of_peak`. It may have `batch`,
  BLAS's `layout`, a `tile` with its `threads`, and the `chip` of each row.

Rows that are marked `suspect` are left out, and so are convolutions that are no plain NHWC GEMM.
"""

from __future__ import annotations

import csv
import json
import math
from collections.abc import Hashable, Iterator
from dataclasses import dataclass
from pathlib import Path

from rockfuse.hardware.chips import Chip
from rockfuse.miopen import jobs, lines
from rockfuse.tiling.configs import EpilogueCost, GemmConfig, GemmProblem
from rockfuse_dialects.sizes import ceil_div

TILE = ("block_m", "block_n", "block_k", "waves_m", "waves_n")
PRECISIONS = {"float32": "f32", "float16": "f16", "bfloat16": "bf16", "int8": "i8"}


@dataclass(frozen=True)
class Measurement:
    """Without a `config`, it is the time of somebody's best kernel.

    Those with the same `shape` are held out together.
    """

    problem: GemmProblem
    config: GemmConfig | None
    seconds: float
    shape: Hashable


def target_of(path: Path) -> str | None:
    return json.loads(path.read_text())["target"] if path.suffix == ".json" else None


def read(path: Path, chip: Chip) -> list[Measurement]:
    if path.suffix == ".json":
        file = json.loads(path.read_text())
        return list(_of_sweep(file["rows"]) if "rows" in file else _of_report(file["timings"]))
    rows = [
        row for row in csv.DictReader(path.read_text().splitlines()) if row.get("suspect") != "1"
    ]
    found = (_of_convolution(row) if "problem" in row else _of_product(row, chip) for row in rows)
    return list(filter(None, found))


def convolution(line: str, config: GemmConfig | None, seconds: float) -> Measurement | None:
    conv = jobs.read(next(lines.commands(line))).problem
    x, w, y = conv.shapes
    size, (direction,) = conv.dtype.itemsize, conv.directions
    if line.count("NHWC") < 3 or conv.geometry.groups > 1 or min(w[:2]) * size < 16:
        return None
    pixels, taps, phases = (
        y[0] * math.prod(y[2:]),
        math.prod(w[2:]),
        math.prod(conv.geometry.strides),
    )
    read_of_x = min(math.prod(x), pixels * taps * w[1])
    sizes, read, along_k = {
        "forward": ((pixels, w[0], taps * w[1]), read_of_x + math.prod(w), (True, True)),
        "backward_data": (
            (pixels * phases, w[1], ceil_div(taps * w[0], phases)),
            math.prod(y) + math.prod(w),
            (True, False),
        ),
        "backward_weight": ((w[0], taps * w[1], pixels), read_of_x + math.prod(y), (False, False)),
    }[direction]
    problem = GemmProblem(1, *sizes, PRECISIONS[conv.dtype.name], size, read * size, *along_k)
    return Measurement(problem, config, seconds, (w, conv.geometry.strides))


def _of_sweep(rows: list[dict]) -> Iterator[Measurement]:
    for row in rows:
        for trial in filter(lambda trial: trial.get("gemm"), row["trials"]):
            epilogue = EpilogueCost(**trial["gemm"].get("epilogue", {}))
            problem = GemmProblem(**trial["gemm"] | {"epilogue": epilogue})
            config = GemmConfig(**trial["config"])
            yield Measurement(problem, config, trial["seconds"], problem)


def _of_report(timings: list[dict]) -> Iterator[Measurement]:
    """Its programs are untuned, so each has the model's best config."""
    for case in timings:
        is_gemm = any("implicit_gemm" in kernel["solver"] for kernel in case["kernels"])
        if (
            is_gemm
            and case["seconds"]
            and (found := convolution(case["line"], None, case["seconds"]))
        ):
            yield found


def _of_convolution(row: dict[str, str]) -> Measurement | None:
    config = GemmConfig(*(int(row[key]) for key in TILE)) if TILE[0] in row else None
    return convolution(row["problem"], config, float(row["ms"]) * 1e-3)


def _of_product(row: dict[str, str], chip: Chip) -> Measurement | None:
    """BLAS is column-major, so its m is our n."""
    if row.get("chip", chip.name) != chip.name or not (row.get("us") or row.get("percent_of_peak")):
        return None
    precision, layout, config = row.get("type", "bf16"), row.get("layout"), None
    batch, m, n, k = (int(row.get(key, 1)) for key in ("batch", *("nmk" if layout else "mnk")))
    instruction = chip.instructions[precision]
    if "us" in row:
        seconds = float(row["us"]) * 1e-6
    else:
        peak = instruction.rate * chip.compute_units * chip.gigahertz * 1e9
        seconds = batch * m * n * k / (peak * float(row["percent_of_peak"]) / 100)
    if "tile" in row:
        block_n, block_m, block_k = map(int, row["tile"].split("x"))
        waves = int(row["threads"]) // chip.wave_size
        grids = ((rows, waves // rows) for rows in range(1, waves + 1) if waves % rows == 0)
        grid = min(grids, key=lambda grid: block_m / grid[0] + block_n / grid[1])
        config = GemmConfig(block_m, block_n, block_k, *grid)
    along_k = (layout[1] == "N", layout[0] == "T") if layout else (True, True)
    size = instruction.element_bytes
    problem = GemmProblem(batch, m, n, k, precision, size, batch * (m + n) * k * size, *along_k)
    return Measurement(problem, config, seconds, (n, k))
