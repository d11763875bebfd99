"""How PyTorch breaks its ops down into those that we convert, as it traces."""

from __future__ import annotations

from functools import cache, partial
from typing import Any

import torch
from torch._decomp import core_aten_decompositions, get_decompositions

from rockfuse.torch import aten
from rockfuse.torch.tracing import attention, norms, pairs, transformers
from rockfuse.torch.tracing.results import Rule, as_in_eager

# Not in PyTorch's core set, or in it but without a converter of ours.
_ALSO_DECOMPOSED = """_log_softmax_backward_data _native_batch_norm_legit
    _native_batch_norm_legit_functional _native_batch_norm_legit_no_training
    _softmax_backward_data _batch_norm_with_update
    _batch_norm_with_update_functional _batch_norm_no_update batch_norm_backward cudnn_batch_norm
    cudnn_batch_norm_backward miopen_batch_norm miopen_batch_norm_backward native_batch_norm
    native_batch_norm_backward native_layer_norm
    native_layer_norm_backward max_pool2d_backward linalg_vector_norm"""


@cache
def decompositions() -> dict[Any, Rule]:
    packets = (getattr(torch.ops.aten, name, None) for name in _ALSO_DECOMPOSED.split())
    rules = {**core_aten_decompositions(), **get_decompositions(list(filter(None, packets)))}
    rules |= attention.RULES | transformers.RULES | pairs.RULES | norms.RULES
    rules |= dict.fromkeys(aten.overloads())
    return {op: partial(as_in_eager, op, rule) for op, rule in rules.items()}
