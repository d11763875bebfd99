"""The backend of `torch.compile`. PyTorch derives the backward graph, and both become programs."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

from functorch.compile import min_cut_rematerialization_partition
from torch import fx
from torch._dynamo.backends.common import aot_autograd
from torch._functorch import config

from rockfuse.torch import (
    conversion,
    counts,
    fakes,
    freezing,
    saving,
    scalars,
    sharing,
    tracing,
    written_attention,
)
from rockfuse.torch.aten import resampling
from rockfuse.torch.aten.windows import PLACES_OF_MAXIMA
from rockfuse.torch.bounds import Bounds
from rockfuse.torch.runner import Settings
from rockfuse.torch.schedule import Preview, Schedule
from rockfuse.torch.tracing.attention import math_kept_whole


def compile_graph(
    module: fx.GraphModule,
    example_inputs: Sequence[Any],
    *,
    options: Mapping[str, object] | None = None,
    mode: str | None = None,
) -> Callable[..., Any]:
    """`options` are the fields of `Settings`. `mode="max-autotune"` tunes."""
    settings = Settings.of({"tune": str(mode).startswith("max-autotune"), **(options or {})})
    return trace(module, example_inputs, settings)


def trace(
    module: fx.GraphModule,
    example_inputs: Sequence[Any],
    settings: Settings,
    observe: Callable[[str, Callable[[], Preview]], None] = lambda role, preview: None,
) -> Callable[..., Any]:
    """`observe` is given a way to preview each pass."""
    written_attention.fuse(module)
    bounds = Bounds(module, example_inputs, settings.max_size)
    held = freezing.held_by_modules(module) if settings.freeze else set()

    def compiler(role: str, traced: fx.GraphModule, _: object) -> Callable[..., Any]:
        scalars.normalize_casts(traced.graph)
        if role == "inference":
            _warn(traced)
        elif role == "forward" and held:
            advice = "for inference, call it under torch.no_grad()"
            warnings.warn(f"rockfuse freezes no graph that has gradients: {advice}", stacklevel=2)
        counts.expose(traced.graph)
        schedule = partial(Schedule, traced, settings, bounds)
        if held and role == "inference" and (weights := freezing.weights_of(traced, held)):
            examples = {node: example_inputs[at] for node, at in weights.items()}
            observe(role, lambda: schedule(list(weights)).preview(examples))
            return _boxed(freezing.Frozen(traced, list(weights), schedule))
        plain = schedule(())
        observe(role, partial(plain.preview, {}))
        return _boxed(plain)

    # PyTorch copies an output's gradient into that output's strides, even where they overlap.
    outputs = [
        node.meta.get("example_value") for node in module.graph.output_node().all_input_nodes
    ]
    overlaps = any(y.requires_grad and fakes.may_overlap(y) for y in fakes.tensors_in(outputs))
    tangents = config.patch({"guess_tangent_strides_as_outputs": False} if overlaps else {})
    # Ahead of `kept_whole`: torch.export caches what it finds here, and would miss those ops later.
    decompositions = tracing.decompositions()
    with resampling.kept_whole(), math_kept_whole(), tangents:
        return aot_autograd(
            fw_compiler=partial(compiler, "forward"),
            bw_compiler=partial(compiler, "backward"),
            inference_compiler=partial(compiler, "inference"),
            partition_fn=_partition,
            decompositions=decompositions,
        )(module, example_inputs)


def _boxed(run: Callable[[Sequence[Any]], Any]) -> Callable[..., Any]:
    """AOT autograd then passes the inputs as one list, and unpacks nothing."""
    boxed = partial(run)
    boxed._boxed_call = True  # type: ignore[attr-defined]
    return boxed


# `torch.compiler.reset` calls this.
compile_graph.reset = sharing.forget_programs  # type: ignore[attr-defined]


def _partition(joint: fx.GraphModule, *arguments: Any, **keywords: Any) -> Any:
    """Our gradient of a maximum finds its place again, so the forward pass need not store it."""
    scalars.normalize_casts(joint.graph)
    for node in joint.graph.nodes:
        if node.target in PLACES_OF_MAXIMA and not conversion.obstacle(node):
            node.update_arg(len(node.args) - 1, None)
    joint.graph.eliminate_dead_code()
    _warn(joint)
    saving.recompute_views(joint.graph)
    forward, backward = min_cut_rematerialization_partition(joint, *arguments, **keywords)
    saving.store_cheaply(forward, backward, keywords["num_fwd_outputs"])
    return forward, backward


def _warn(module: fx.GraphModule) -> None:
    calls = [node for node in module.graph.nodes if node.op == "call_function"]
    on_host = set(scalars.on_host(calls))
    on_tensors = (node for node in calls if fakes.tensors_of(node) and node not in on_host)
    if missing := set(map(conversion.obstacle, on_tensors)) - {""}:
        listed = "; ".join(sorted(missing))
        warnings.warn(f"rockfuse leaves these ops to PyTorch: {listed}", stacklevel=2)
