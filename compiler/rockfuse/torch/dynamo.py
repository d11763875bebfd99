"""Lets Dynamo trace recurrent modules and the CTC loss, as ops of ours.

Dynamo breaks its graph at both before a backend sees anything, and has no hook for that. Its own
`allow_rnn` would hold for every backend, and unrolls the steps. So two of its methods are wrapped.
ATen's ops have our rules only while it traces for our backend: kernels that stayed would keep
torch.export from preserving those ops.
"""

from __future__ import annotations

import threading
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import cache, partial, wraps
from typing import Any

import torch
from torch import Tensor, nn
from torch._C import DispatchKey
from torch._dynamo import config, disallow_in_graph
from torch._dynamo.eval_frame import skip_code
from torch._dynamo.symbolic_convert import InstructionTranslator
from torch._dynamo.variables.builder import VariableBuilder
from torch.nn.utils.rnn import PackedSequence

from rockfuse.torch import ctc, fakes, layers

_MODES = {"lstm": "LSTM", "gru": "GRU", "rnn_tanh": "RNN_TANH", "rnn_relu": "RNN_RELU"}
# Where PyTorch's wrappers of a backend keep the next one.
_WRAPPED = ("_torchdynamo_orig_backend", "compiler_fn", "backend", "__self__", "backend_compile_fn")


@cache
def install() -> None:
    run, wrap_module = InstructionTranslator.run, VariableBuilder.wrap_module
    flatten = nn.RNNBase.flatten_parameters

    @wraps(run)
    def run_with_rules(tracer: Any) -> Any:
        with _rules() if _is_ours(tracer) else nullcontext():
            return run(tracer)

    @wraps(wrap_module)
    def admit_module(builder: Any, module: nn.Module) -> Any:
        admitted = isinstance(module, nn.RNN | nn.GRU | nn.LSTM) and _admits(module, builder.tx)
        with config.patch(allow_rnn=True) if admitted else nullcontext():
            return wrap_module(builder, module)

    def flatten_unless_traced(module: nn.RNNBase) -> None:
        """Models call it at each step. On a GPU it reads addresses, which would break the graph."""
        if not torch.compiler.is_dynamo_compiling():
            flatten(module)

    skip_code(flatten_unless_traced.__code__)  # a call from eager code starts no trace
    nn.RNNBase.flatten_parameters = wraps(flatten)(flatten_unless_traced)
    InstructionTranslator.run, VariableBuilder.wrap_module = run_with_rules, admit_module
    # PyTorch 2.11 fails on this op's fake tensors, in frames that it used to skip for their RNN.
    disallow_in_graph(torch._pad_packed_sequence)


def _is_ours(tracer: Any) -> bool:
    backend = tracer.output.compiler_fn
    while backend is not None:
        if str(getattr(backend, "__module__", None)).partition(".")[0] == "rockfuse":
            return True
        backend = next((getattr(backend, it) for it in _WRAPPED if hasattr(backend, it)), None)
    return False


@contextmanager
def _rules() -> Iterator[None]:
    """Only tracing consults `py_kernels`, so eager code never meets these."""
    networks = {getattr(torch.ops.aten, name).input: mode for name, mode in _MODES.items()}
    rules = {op: partial(_network, mode) for op, mode in networks.items()} | ctc.RULES
    before, thread = {op: dict(op.py_kernels) for op in rules}, threading.get_ident()

    def dispatch(op: Any, key: DispatchKey, *arguments: Any, **keywords: Any) -> Any:
        x = arguments[0]
        if (
            threading.get_ident() == thread
            and fakes.is_supported(x)
            and 0 not in fakes.hints(x.shape)
        ):
            return rules[op](*arguments, **keywords)
        kernel = before[op].get(DispatchKey.Autograd) or partial(op._op_dk, key)
        return kernel(*arguments, **keywords)

    for op in rules:
        keys = (DispatchKey.AutogradCPU, DispatchKey.AutogradCUDA)
        _set_kernels(op, before[op] | {key: partial(dispatch, op, key) for key in keys})
    try:
        yield
    finally:
        for op, kernels in before.items():
            _set_kernels(op, kernels)


def _set_kernels(op: Any, kernels: dict[DispatchKey, Callable[..., Any]]) -> None:
    op.py_kernels.clear()
    op.py_kernels.update(kernels)
    op._dispatch_cache.clear()


def _admits(module: nn.RNNBase, tracer: Any) -> bool:
    if getattr(module, "_is_rockfuse", False):
        return True
    if not _is_ours(tracer):
        return False
    left = f"rockfuse leaves {type(module).__name__} to PyTorch"
    if unsupported := [it.dtype for it in module.parameters() if not fakes.is_supported(it)]:
        warnings.warn(f"{left}: it lacks {unsupported[0]}", stacklevel=2)
        return False
    if any(isinstance(it, PackedSequence) for it in tracer.f_locals.values()):
        advice = "call rockfuse.torch.convert(model) first"
        warnings.warn(f"{left}, since a PackedSequence cannot be traced: {advice}", stacklevel=2)
        return False
    return True


def _network(
    mode: str,
    x: Tensor,
    state: Tensor | Sequence[Tensor],
    weights: Sequence[Tensor],
    has_biases: bool,
    count: int,
    dropout: float,
    training: bool,
    bidirectional: bool,
    batch_first: bool,
) -> tuple[Tensor, ...]:
    states = [state] if isinstance(state, Tensor) else state
    x, *others = layers.autocast([x.transpose(0, int(batch_first)), *states, *weights])
    states, weights = others[: len(states)], others[len(states) :]
    settings = count, 1 + bidirectional, dropout * training
    y, *finals = layers.network(mode, x, states, weights, *settings)
    return y.transpose(0, int(batch_first)), *finals
