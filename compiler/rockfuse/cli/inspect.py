"""`rockfuse inspect`"""

from __future__ import annotations

import math
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

import typer

from rockfuse import chips, machine_code
from rockfuse.cli import models
from rockfuse.cli.output import print_json, print_table, size
from rockfuse_runtime import Error, Program, archive, loader


def command(
    path: Annotated[Path, typer.Argument(metavar="PROGRAM", help="A compiled program.")],
    report: Annotated[
        bool,
        typer.Option("--report", help="For AMD kernels: occupancy, main loop and bank conflicts."),
    ] = False,
    as_json: models.AsJson = False,
) -> None:
    """Show a program's kernels, what each fused, their registers and LDS, and the memory plan."""
    program = loader.read_program(path)
    weight_bytes, plan = sum(it.nbytes for it in program.weights.values()), _memory_plan(program)
    reports = _reports(program) if report else {}
    if as_json:
        described = archive.describe(program)
        for kernel in described["kernels"]:
            kernel.update(reports.get(kernel["name"], {}))
        print_json({**described, "weight_bytes": weight_bytes, "memory_plan": plan})
        return
    print(f"{str(program)[1:-1]}\n")
    rows = [_describe(program, number) for number in range(len(program.launches))]
    if rows:
        print_table(list(rows[0]), (list(row.values()) for row in rows))
    if reports:
        print()
        _print_reports(reports)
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


def _reports(program: Program) -> dict[str, dict[str, Any]]:
    from rockfuse.simulator.device import Simulator  # loads LLVM

    if not (chip := chips.find(program.target)).simulated:
        raise Error(f"--report reads AMD machine code, and this program is for {program.target}")
    simulator, reports = Simulator(program.target), {}
    for launch in {it.kernel: it for it in program.launches}.values():
        kernel = program.kernels[launch.kernel]
        loop = machine_code.main_loop(kernel)
        cycles = simulator.lds_cycles(program, launch) if kernel.resources.lds_bytes else (0, 0)
        reports[kernel.name] = {
            "waves_per_simd": machine_code.waves_per_simd(kernel, chip),
            "main_loop": loop and asdict(loop),
            "lds_cycles": cycles[0],
            "lds_conflict_cycles": cycles[1],
        }
    return reports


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


def _memory_plan(program: Program) -> list[dict[str, Any]]:
    buffers: dict[str, dict[str, Any]] = {}
    for number, launch in enumerate(program.launches):
        for it in launch.arguments:
            if it.space == "workspace":
                entry = {"offset": it.offset, "nbytes": it.nbytes, "first_launch": number}
                buffers.setdefault(it.name, entry)["last_launch"] = number
    return list(buffers.values())
