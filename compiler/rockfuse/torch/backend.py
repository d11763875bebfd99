"""The backend of `torch.compile`. PyTorch derives the backward graph, and both become programs."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Mapping, Sequence
from functools import cache, partial
from typing import Any

import torch
from functorch.compile import make_boxed_func, min_cut_rematerialization_partition
from torch import fx
from torch._decomp import core_aten_decompositions, get_decompositions
from torch._dynamo.backends.common import aot_autograd

from rockfuse.torch import aten, conversion, fakes
from rockfuse.torch.runner import Settings
from rockfuse.torch.schedule import Schedule

# Not in PyTorch's core set, or in it but without a converter of ours.
_ALSO_DECOMPOSED = """_log_softmax_backward_data _native_batch_norm_legit
    _native_batch_norm_legit_functional _native_batch_norm_legit_no_training
    _softmax_backward_data _batch_norm_with_update
    _batch_norm_with_update_functional _batch_norm_no_update batch_norm_backward cudnn_batch_norm
    cudnn_batch_norm_backward miopen_batch_norm miopen_batch_norm_backward native_batch_norm
    native_batch_norm_backward native_group_norm native_group_norm_backward native_layer_norm
    native_layer_norm_backward max_pool2d_backward reflection_pad1d reflection_pad2d
    reflection_pad3d replication_pad1d replication_pad2d replication_pad3d upsample_bicubic2d
    upsample_bilinear2d upsample_linear1d upsample_nearest1d upsample_nearest2d upsample_nearest3d
    upsample_trilinear3d linalg_vector_norm"""


def compile_graph(
    module: fx.GraphModule,
    example_inputs: Sequence[Any],
    *,
    options: Mapping[str, object] | None = None,
    mode: str | None = None,
) -> Callable[..., Any]:
    """`options` are the fields of `Settings`. `mode="max-autotune"` tunes."""
    settings = Settings.of({"tune": str(mode).startswith("max-autotune"), **(options or {})})

    def compiler(traced: fx.GraphModule, _: object, warns: bool = False) -> Callable[..., Any]:
        if warns:
            _warn(traced)
        return make_boxed_func(Schedule(traced, settings))

    return aot_autograd(
        fw_compiler=compiler,
        inference_compiler=partial(compiler, warns=True),
        partition_fn=_partition,
        decompositions=_decompositions(),
    )(module, example_inputs)


@cache
def _decompositions() -> dict[Any, Callable[..., Any]]:
    packets = (getattr(torch.ops.aten, name, None) for name in _ALSO_DECOMPOSED.split())
    table = {**core_aten_decompositions(), **get_decompositions(list(filter(None, packets)))}
    return {op: rule for op, rule in table.items() if not aten.has(op)}


def _partition(joint: fx.GraphModule, *arguments: Any, **keywords: Any) -> Any:
    """Our gradient of a maximum finds its place again, so the forward pass need not store it."""
    for node in joint.graph.nodes:
        if "_with_indices_backward" in str(node.target) and not conversion.obstacle(node):
            node.update_arg(len(node.args) - 1, None)
    joint.graph.eliminate_dead_code()
    _warn(joint)
    return min_cut_rematerialization_partition(joint, *arguments, **keywords)


def _warn(module: fx.GraphModule) -> None:
    calls = (it for it in module.graph.nodes if it.op == "call_function")
    if missing := {conversion.obstacle(it) for it in calls if fakes.tensors_of(it)} - {""}:
        listed = "; ".join(sorted(missing))
        warnings.warn(f"rockfuse leaves these ops to PyTorch: {listed}", stacklevel=2)
