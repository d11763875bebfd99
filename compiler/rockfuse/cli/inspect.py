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
    kinds, mixes, schedules = ["matrix", "lds", "memory", "vector", "scalar", "wait"], [], []
    for name, report in reports.items():
        loop = report["main_loop"] or {"kinds": {}}
        other, dual = loop.get("other_per_product"), loop.get("dual_issued")
        mixes.append([name, *map(loop["kinds"].get, kinds), other and f"{other:.2f}"])
        cycles = report["lds_cycles"]
        schedules.append(
            [
                name,
                report["waves_per_simd"],
                f"{report['filled_units']:.0%}",
                *map(loop.get, ("load_cover", "read_cover", "longest_lds_run")),
                f"{dual:.0%}" if dual else None,
                f"{report['lds_conflict_cycles']} of {cycles}" if cycles else None,
            ]
        )
    print_table(["kernel", "loop: matrix", *kinds[1:], "other/product"], mixes)
    print()
    header = ["kernel", "waves/SIMD", "CUs filled", "load cover", "read cover", "LDS run"]
    print_table([*header, "dual-issued", "LDS cycles in conflict"], schedules)
    for name, report in reports.items():
        for fault in report["faults"]:
            print(f"{name}: {fault}")
