"""A compile, as the user's process sees it: ask the workers, and pack the weights."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from rockfuse.build.options import Options
from rockfuse.build.progress import progress_bar
from rockfuse.build.tuning_database import Choices, Database
from rockfuse.build.workers import protocol
from rockfuse.build.workers.pool import POOL
from rockfuse.build.workers.protocol import Packing, Plan
from rockfuse.graph.graph import Graph
from rockfuse.graph.nodes import Network
from rockfuse.graph.numpy_views import apply_view
from rockfuse.graph.simplify import simplify
from rockfuse.hardware.chips import CHIPS
from rockfuse_dialects.sizes import ShapeError
from rockfuse_dialects.transforms import View
from rockfuse_runtime import Error, Program
from rockfuse_runtime.dtypes import Array


@dataclass(frozen=True)
class Source:
    """A network, or IR of the `rock` stage, with the data of the constants that it names."""

    code: Network | str
    weights: Mapping[str, Array]

    @staticmethod
    def of(graph: Graph, solver: str | None = None) -> Source:
        if not isinstance(graph, Graph):
            raise Error(f"expected an rf.Graph, but got a {type(graph).__name__}")
        return Source(*simplify(graph.network(), graph.weights, keeps_convolutions=bool(solver)))


def build(source: Source, options: Options, choices: Choices | None = None) -> Program:
    """Without `choices`, it takes those of the user's tuning database."""
    choices = Database().choices(options.target) if choices is None else choices
    plan: Plan = POOL.ask(protocol.PlanProgram(source.code, options, choices))
    weights = {name: _pack(packing, source.weights) for name, packing in plan.packings.items()}
    with progress_bar(f"Compiling for {options.target}", len(plan.kernel_sources)) as advance:
        kernels = POOL.ask_all(
            [protocol.BuildKernel(text) for text in plan.kernel_sources], advance
        )
    return replace(plan.skeleton, kernels=tuple(kernels), weights=weights)


def show(source: Source, options: Options, stage: str) -> str:
    """The program's text at a stage. From the kernels' stages on, one text follows another."""
    choices = Database().choices(options.target)
    if stage in protocol.PROGRAM_STAGES:
        return POOL.ask(protocol.ShowProgram(source.code, options, choices, stage))
    plan: Plan = POOL.ask(protocol.PlanProgram(source.code, options, choices))
    between = "\n" if stage in protocol.FINAL_STAGES else f"{protocol.SEPARATOR}\n"
    return between.join(texts[stage] for texts in kernel_stages(plan.kernel_sources))


def run_passes(text: str, passes: Sequence[str]) -> str:
    """Only the worker learns the target, so it gets the tuning results of each."""
    targets = CHIPS if "apply_choices" in passes else ()
    choices = {target: Database().choices(target) for target in targets}
    return POOL.ask(protocol.RunPasses(text, tuple(passes), choices))


def kernel_stages(sources: Sequence[str]) -> list[dict[str, str]]:
    with progress_bar("Lowering kernels", len(sources)) as advance:
        return POOL.ask_all([protocol.ShowKernel(it) for it in sources], advance)


def _pack(packing: Packing, weights: Mapping[str, Array]) -> Array:
    if packing.values is not None:
        return np.array(packing.values, packing.dtype).reshape(packing.shape)
    if packing.source not in weights:
        raise Error(f"there is no data for the constant {packing.source!r}")
    data = weights[packing.source]
    try:
        view = View(data.shape, packing.chain)
        fits = (view.shape, data.dtype) == (packing.shape, packing.dtype)
    except ShapeError:
        fits = False
    if not fits:
        raise Error(f"the data for the constant {packing.source!r} has another shape or type")
    return np.asarray(apply_view(data, view), order="C")
