"""`rockfuse inspect`"""

from __future__ import annotations

import math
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
    rows = [_describe(program, number) for number in range(len(program.launches))]
    if rows:
        print_table(list(rows[0]), (list(row.values()) for row in rows))
    arena, unshared = program.workspace_bytes, sum(buffer["nbytes"] for buffer in plan)
    print(f"\nWeights: {size(weight_bytes)}")
    print(f"Workspace: {size(arena)}, for {len(plan)} buffers of {size(unshared)} in all\n")
    if plan:
        spans = [
            (it["offset"], size(it["nbytes"]), it["first_launch"], it["last_launch"]) for it in plan
        ]
        print_table(["offset", "size", "from launch", "to launch"], spans)


def _describe(program: Program, number: int) -> dict[str, object]:
    launch = program.launches[number]
    kernel = program.kernels[launch.kernel]
    used, config = kernel.resources, kernel.config
    tile = "x".join(str(config[key]) for key in ("block_m", "block_n", "block_k") if key in config)
    row = {
        "#": number,
        "kernel": kernel.name,
        "fused": " + ".join(kernel.fused),
        "solver": kernel.solver or None,
        "tile": tile or None,
        "workgroups": math.prod(kernel.grid(program.symbols)),
        "threads": kernel.threads,
        "VGPRs": used.vector_registers,
        "SGPRs": used.scalar_registers,
        "spills": used.spilled_registers,
        "LDS": size(used.lds_bytes),
    }
    if any(it.alt_kernel is not None for it in program.launches):
        row["FP16 ALT"] = None if launch.alt_kernel is None else ("off", "on")[launch.alt]
    return row


def _memory_plan(program: Program) -> list[dict[str, Any]]:
    buffers: dict[str, dict[str, Any]] = {}
    for number, launch in enumerate(program.launches):
        for it in launch.arguments:
            if it.space == "workspace":
                entry = {"offset": it.offset, "nbytes": it.nbytes, "first_launch": number}
                buffers.setdefault(it.name, entry)["last_launch"] = number
    return list(buffers.values())
