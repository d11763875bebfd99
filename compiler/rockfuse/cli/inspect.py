"""`rockfuse inspect`"""

from __future__ import annotations

from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

import typer

from rockfuse.cli import models
from rockfuse.cli.output import print_json, print_table
from rockfuse.inspection import facts, page
from rockfuse_runtime import archive, files, loader


def command(
    path: Annotated[Path, typer.Argument(metavar="PROGRAM", help="A compiled program.")],
    report: Annotated[
        bool,
        typer.Option("--report", help="For AMD kernels: occupancy, main loop and bank conflicts."),
    ] = False,
    as_json: models.AsJson = False,
    html: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Write a page with drawings and all IR.")
    ] = None,
) -> None:
    """Show a program's kernels, what each fused, their registers and LDS, and the memory plan."""
    program = loader.read_program(path)
    plan, reports = facts.memory_plan(program), facts.reports(program) if report else {}
    if html is not None:
        files.write(html, page.render(program, path.name).encode(errors="replace"))
        if not as_json:
            print(f"{html}: {len(program.launches)} launches of {len(program.kernels)} kernels")
            return
    if as_json:
        described = archive.describe(program)
        for kernel in described["kernels"]:
            kernel.update(reports.get(kernel["name"], {}))
        weights = sum(it.nbytes for it in program.weights.values())
        described["typical_workspace_bytes"] = facts.typical_workspace(program)
        print_json({**described, "weight_bytes": weights, "memory_plan": list(map(asdict, plan))})
        return
    print(repr(program)[1:-1], *facts.size_summary(program), "", sep="\n")
    if rows := [row for _, row in facts.launch_rows(program)]:
        print_table(list(rows[0]), (list(row.values()) for row in rows))
    if reports:
        print()
        _print_reports(reports)
    print("", *facts.memory_summary(program), "", sep="\n")
    if plan:
        spans = [(it.offset, facts.size(it.nbytes), it.first_launch, it.last_launch) for it in plan]
        print_table(["offset", "size", "from launch", "to launch"], spans)


def _print_reports(reports: dict[str, dict[str, Any]]) -> None:
    kinds, rows = ["matrix", "lds", "memory", "vector", "scalar", "wait"], []
    for name, it in reports.items():
        loop = it["main_loop"] or {"kinds": {}, "other_per_product": None}
        other = loop["other_per_product"] and f"{loop['other_per_product']:.2f}"
        conflicts = (
            f"{it['lds_conflict_cycles']} of {it['lds_cycles']}" if it["lds_cycles"] else None
        )
        rows.append([name, it["waves_per_simd"], *map(loop["kinds"].get, kinds), other, conflicts])
    header = [
        "kernel",
        "waves/SIMD",
        "loop: matrix",
        *kinds[1:],
        "other/product",
        "LDS cycles in conflict",
    ]
    print_table(header, rows)
