"""Mixed precision: PyTorch's CUDA autocast policy, applied to ops as they are built."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from rockfuse.graph import operation
from rockfuse.graph.primitives import convert, is_real, widest
from rockfuse_runtime import Error, dtypes
from rockfuse_runtime.dtypes import DType

# The type that an op's float inputs are cast to. Any other op keeps ordinary promotion.
_OPS = {
    "low": """
        conv1d conv2d conv3d conv_tbc conv_transpose1d conv_transpose2d conv_transpose3d convolution
        conv_backward_data conv_backward_weight linear prelu matmul mm mv bmm addmm addmv addr
        addbmm baddbmm chain_matmul lstm_cell gru_cell rnn_tanh_cell rnn_relu_cell lstm gru rnn
        scaled_dot_product_attention""",
    "float32": """
        acos asin cosh sinh tan erfinv exp expm1 log log2 log10 log1p reciprocal rsqrt pow softplus
        gelu softmax log_softmax logsumexp layer_norm group_norm norm renorm sum prod cumsum cumprod
        dist pdist cdist cosine_similarity pairwise_distance
        nll_loss cross_entropy l1_loss smooth_l1_loss mse_loss kl_div poisson_nll_loss
        cosine_embedding_loss hinge_embedding_loss margin_ranking_loss triplet_margin_loss
        soft_margin_loss multi_margin_loss multilabel_margin_loss
        binary_cross_entropy_with_logits ctc_loss""",
    "widest": """
        addcdiv addcmul atan2 bilinear cross dot tensordot index_put scatter_add cat stack equal
        grid_sample""",
    "refused": "binary_cross_entropy",
}
POLICY = {name: rule for rule, names in _OPS.items() for name in names.split()}


@contextmanager
def autocast(dtype: Any = "float16", enabled: bool = True) -> Iterator[None]:
    """Ops built in the block multiply in `dtype`, and keep float32 where they need its range."""
    low = dtypes.as_dtype(dtype)
    if low not in (dtypes.FLOAT16, dtypes.BFLOAT16):
        raise Error(f"autocast takes float16 or bfloat16, not {low}")
    token = operation.adapter.set(functools.partial(_cast, low) if enabled else None)
    try:
        yield
    finally:
        operation.adapter.reset(token)


def _cast(low: DType, name: str, arguments: Any) -> Any:
    rule, floats = POLICY.get(name), list(filter(is_real, operation.tensors_in(arguments)))
    if rule == "refused":
        raise Error(
            "its gradient can overflow under autocast; leave out the sigmoid before it, and use "
            "binary_cross_entropy_with_logits"
        )
    if rule is None or not floats:
        return arguments
    types = {"low": low, "float32": dtypes.FLOAT32, "widest": widest(*(it.dtype for it in floats))}
    return operation.map_tensors(
        lambda it: convert(it, types[rule]) if is_real(it) else it, arguments
    )
