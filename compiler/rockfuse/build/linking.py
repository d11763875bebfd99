"""Joins the programs of a network's parts into one, which its host steps run."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import replace

from rockfuse.graph.partition import Script
from rockfuse_runtime import Program
from rockfuse_runtime.dtypes import Array
from rockfuse_runtime.host_steps import with_runs
from rockfuse_runtime.program import Argument, Block, Kernel, Launch, lay_out


def link(parts: Sequence[Program], script: Script) -> Program:
    """The parts take turns in one workspace. The last has the ports and the parameters' starts."""
    linker = _Linker(script)
    launches = [linker.add(part, f"{number}.") for number, part in enumerate(parts)]
    starts = list(itertools.accumulate(map(len, launches), initial=0))
    last, bounds = parts[-1], {size.name: size.max for size in script.open_sizes}
    starts_of_parameters = {f"p{n}": last.weights[f"p{n}"] for n in range(len(last.parameters))}
    return replace(
        last,
        open_sizes=script.open_sizes,
        requirements=script.requirements,
        inputs=tuple(port for port in last.inputs if port.name in script.inputs),
        kernels=tuple(linker.kernels),
        launches=tuple(itertools.chain(*launches)),
        blocks=tuple(linker.blocks),
        workspace_bytes=lay_out(linker.blocks, bounds)[1],
        signal_bytes=linker.signal_bytes,
        weights=starts_of_parameters | linker.weights,
        steps=with_runs(
            script.steps, lambda run: replace(run, first=starts[run.first], stop=starts[run.stop])
        ),
        kept=script.kept,
    )


class _Linker:
    def __init__(self, script: Script) -> None:
        self._kept = {port.name for port in script.kept}
        self.kernels: list[Kernel] = []
        self.blocks: list[Block] = []
        self.weights: dict[str, Array] = {}
        self.signal_bytes = 0

    def add(self, part: Program, prefix: str) -> list[Launch]:
        first_block, first_signal = len(self.blocks), self.signal_bytes
        self.signal_bytes += part.signal_bytes
        for block in part.blocks:
            self.blocks.append(replace(block, below=tuple(n + first_block for n in block.below)))
        kernels = list(map(self._number_of, part.kernels))
        fixed_blocks: dict[str, int] = {}

        def argument(old: Argument) -> Argument:
            if old.space in ("input", "output") and old.name in self._kept:
                return replace(old, space="kept")
            if old.space in ("input", "output", "parameter"):
                return old
            new = replace(old, name=prefix + old.name)
            if old.space == "constant":
                self.weights[new.name] = part.weights[old.name]
                return new
            if old.space == "signals":
                return replace(new, offset=old.offset + first_signal)
            if old.block is not None:
                return replace(new, block=old.block + first_block)
            if old.name not in fixed_blocks:  # a fixed offset is a block on top of a spacer
                self.blocks += [Block(old.offset, ()), Block(old.nbytes, (len(self.blocks),))]
                fixed_blocks[old.name] = len(self.blocks) - 1
            return replace(new, block=fixed_blocks[old.name])

        def launch(old: Launch) -> Launch:
            others = (
                replace(other, launches=tuple(map(launch, other.launches)))
                for other in old.alternatives
            )
            return Launch(kernels[old.kernel], tuple(map(argument, old.arguments)), tuple(others))

        return list(map(launch, part.launches))

    def _number_of(self, kernel: Kernel) -> int:
        if kernel not in self.kernels:
            self.kernels.append(kernel)
        return self.kernels.index(kernel)
