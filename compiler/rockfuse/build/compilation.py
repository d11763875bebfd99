"""A compile, as the user's process sees it: ask the workers, and pack the weights."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from rockfuse.build.linking import link
from rockfuse.build.options import Options
from rockfuse.build.progress import progress_bar
from rockfuse.build.tuning_database import Choices, Database
from rockfuse.build.workers import protocol
from rockfuse.build.workers.pool import POOL
from rockfuse.build.workers.protocol import Packing, Plan
from rockfuse.graph.graph import Graph
from rockfuse.graph.nodes import Network
from rockfuse.graph.numpy_views import apply_view
from rockfuse.graph.partition import Script, partition
from rockfuse.graph.simplify import simplify
from rockfuse.hardware.chips import CHIPS
from rockfuse_dialects.sizes import ShapeError
from rockfuse_dialects.transforms import View
from rockfuse_runtime import Error, Program
from rockfuse_runtime.dtypes import INT8, UINT8, Array


@dataclass(frozen=True)
class Source:
    """A network, or IR of the `rock` stage, with the data of the constants that it names.

    A network with host nodes has a `script`, and `code` is only its last part.
    """

    code: Network | str
    weights: Mapping[str, Array]
    earlier: tuple[Source, ...] = ()
    script: Script | None = None

    @property
    def parts(self) -> tuple[Source, ...]:
        return (*self.earlier, Source(self.code, self.weights))

    @staticmethod
    def of(graph: Graph, solver: str | None = None) -> Source:
        if not isinstance(graph, Graph):
            raise Error(f"expected an rf.Graph, but got a {type(graph).__name__}")
        network = graph.network()
        networks, script = partition(network) if network.host_nodes else ([network], None)
        *earlier, last = (
            Source(*simplify(part, graph.weights, keeps_convolutions=bool(solver)))
            for part in networks
        )
        return replace(last, earlier=tuple(earlier), script=script)


def build(source: Source, options: Options, choices: Choices | None = None) -> Program:
    """Without `choices`, it takes those of the user's tuning database."""
    choices = Database().choices(options.target) if choices is None else choices
    plans = _plans(source, options, choices)
    weights = [
        {name: _pack(packing, part.weights) for name, packing in plan.packings.items()}
        for part, plan in zip(source.parts, plans, strict=True)
    ]
    texts = _kernel_sources(plans)
    with progress_bar(f"Compiling for {options.target}", len(texts)) as advance:
        built = POOL.ask_all([protocol.BuildKernel(text) for text in texts], advance)
    kernels = dict(zip(texts, built, strict=True))
    programs = [
        replace(
            plan.skeleton, kernels=tuple(map(kernels.__getitem__, plan.kernel_sources)), weights=own
        )
        for plan, own in zip(plans, weights, strict=True)
    ]
    return programs[0] if source.script is None else link(programs, source.script)


def show(source: Source, options: Options, stage: str) -> str:
    """The program's text at a stage. The texts of its parts or its kernels follow one another."""
    choices = Database().choices(options.target)
    between = "\n" if stage in protocol.FINAL_STAGES else f"{protocol.SEPARATOR}\n"
    if stage in protocol.PROGRAM_STAGES:
        requests = (protocol.ShowProgram(it.code, options, choices, stage) for it in source.parts)
        return between.join(map(POOL.ask, requests))
    stages = kernel_stages(_kernel_sources(_plans(source, options, choices)))
    return between.join(texts[stage] for texts in stages)


def offers(source: Source, options: Options) -> dict[str, list[protocol.Offer]]:
    found: dict[str, list[protocol.Offer]] = {}
    for part in source.parts:
        found |= POOL.ask(protocol.ListSolvers(part.code, options))
    return found


def _plans(source: Source, options: Options, choices: Choices) -> list[Plan]:
    requests = [protocol.PlanProgram(part.code, options, choices) for part in source.parts]
    return POOL.ask_all(requests)


def _kernel_sources(plans: Sequence[Plan]) -> list[str]:
    return list(dict.fromkeys(text for plan in plans for text in plan.kernel_sources))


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
    data = data.view(INT8) if data.dtype == UINT8 else data  # MLIR's integers have no sign
    try:
        view = View(data.shape, packing.chain)
        fits = (view.shape, data.dtype) == (packing.shape, packing.dtype)
    except ShapeError:
        fits = False
    if not fits:
        raise Error(f"the data for the constant {packing.source!r} has another shape or type")
    return np.asarray(apply_view(data, view), order="C")
