"""`rockfuse inspect`"""

from __future__ import annotations

from pathlib import Path
from typing import Annotated, Any

import typer

from rockfuse.cli import models
from rockfuse.cli.output import print_json, print_table, size
from rockfuse_runtime import Program, archive, loader


def command(
    path: Annotated[Path, typer.Argument(metavar="PROGRAM", help="A compiled program.")],
    as_json: models.AsJson = False,
) -> None:
    """Show a program's kernels, what each fused, their registers and LDS, and the memory plan."""
    program = loader.read_program(path)
    weight_bytes, plan = sum(it.nbytes for it in program.weights.values()), _memory_plan(program)
    if as_json:
        print_json({**archive.describe(program), "weight_bytes": weight_bytes, "memory_plan": plan})
        return
    print(f"{str(program)[1:-1]}\n")
    rows = []
    for number, launch in enumerate(program.launches):
        kernel = program.kernels[launch.kernel]
        used, config = kernel.resources, kernel.config
        tile = "x".join(
            str(config[key]) for key in ("block_m", "block_n", "block_k") if key in config
        )
        grid = kernel.grid(program.symbols)
        rows.append(
            (number, kernel.name, " + ".join(kernel.fused), kernel.solver or None, tile or None)
            + (grid[0] * grid[1], kernel.threads, used.vector_registers, used.scalar_registers)
            + (used.spilled_registers, size(used.lds_bytes))
        )
    columns = [
        "#",
        "kernel",
        "fused",
        "solver",
        "tile",
        "workgroups",
        "threads",
        "VGPRs",
        "SGPRs",
        "spills",
        "LDS",
    ]
    print_table(columns, rows)
    unshared = size(sum(buffer["nbytes"] for buffer in plan))
    print(f"\nWeights: {size(weight_bytes)}")
    print(
        f"Workspace: {size(program.workspace_bytes)}, for {len(plan)} buffers of {unshared} in all\n"
    )
    if plan:
        spans = [
            (it["offset"], size(it["nbytes"]), it["first_launch"], it["last_launch"]) for it in plan
        ]
        print_table(["offset", "size", "from launch", "to launch"], spans)


def _memory_plan(program: Program) -> list[dict[str, Any]]:
    buffers: dict[str, dict[str, Any]] = {}
    for number, launch in enumerate(program.launches):
        for it in launch.arguments:
            if it.space == "workspace":
                entry = {"offset": it.offset, "nbytes": it.nbytes, "first_launch": number}
                buffers.setdefault(it.name, entry)["last_launch"] = number
    return list(buffers.values())
