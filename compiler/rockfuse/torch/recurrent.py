"""torch.nn's recurrent modules, with their forward and backward passes compiled."""

from __future__ import annotations

import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch.nn.utils.rnn import PackedSequence, pack_padded_sequence, pad_packed_sequence

import rockfuse as rf
from rockfuse.build.compilation import Source
from rockfuse.graph.cutting import cut
from rockfuse.graph.nodes import Network
from rockfuse.graph.simplify import simplify
from rockfuse.torch import dynamo, layers
from rockfuse.torch.aten.recurrent import NETWORKS
from rockfuse.torch.runner import Runner, Settings, random_state
from rockfuse_runtime import Error
from rockfuse_runtime.sizes import Sizes

_BOUND = 1 << 24
_STATES = ("h", "c")

Tensors = dict[str, torch.Tensor]
Module = TypeVar("Module", bound=torch.nn.Module)


@dataclass(frozen=True)
class _Kind:
    """All that a program depends on, but for the steps and the batch."""

    mode: str
    place: torch.device
    dtype: torch.dtype
    names: tuple[str, ...]
    differentiated: tuple[str, ...]
    dropout: float


class _Passes:
    """The forward program, and the backward one where something needs a gradient.

    Both take any steps and any batch, and are tuned for those of `tensors`.
    """

    def __init__(self, kind: _Kind, tensors: Tensors) -> None:
        self.kind = kind
        graph = rf.Graph()
        self.results = self._build(graph, tensors)
        self.forward, self.backward = (
            self._runner(network, graph) for network in cut(graph.network(), self.results)
        )

    def _build(self, graph: rf.Graph, tensors: Tensors) -> list[str]:
        shapes: dict[str, Any] = {name: it.shape for name, it in tensors.items()}
        steps, batch = (
            rf.Dim(name, _BOUND, typical=size) for name, size in _sizes_of(tensors["x"]).items()
        )
        shapes["x"] = (steps, batch, shapes["x"][2])
        shapes["lengths"] = (batch,)
        for name in shapes.keys() & _STATES:
            shapes[name] = (shapes[name][0], batch, shapes[name][2])
        given = {name: graph.input(name, shapes[name], it.dtype) for name, it in tensors.items()}
        graph.random_state = given.get("random")
        weights = {name: it for name, it in given.items() if name.startswith(("weight", "bias"))}
        y, finals = NETWORKS[self.kind.mode](
            given["x"],
            weights,
            [given[name] for name in _STATES if name in given],
            lengths=given.get("lengths"),
            dropout=self.kind.dropout,
        )
        values = [y, *finals] if isinstance(finals, tuple) else [y, finals]
        results = dict(zip(["y", "final h", "final c"], values, strict=False))
        for name, value in results.items():
            graph.output(name, value)
        if names := self.kind.differentiated:
            seeds = [graph.input(f"d {name}", it.shape, it.dtype) for name, it in results.items()]
            gradients = rf.grad(values, [given[name] for name in names], seeds)
            for name, gradient in zip(names, gradients, strict=True):
                graph.output(f"d {name}", gradient)
        return list(results)

    def _runner(self, network: Network, graph: rf.Graph) -> Runner | None:
        if not network.outputs:
            return None
        return Runner(Source(*simplify(network, graph.weights)), self.kind.place, Settings())


def _sizes_of(x: torch.Tensor) -> dict[str, int]:
    return {"steps": x.shape[0], "batch": x.shape[1]}


def _run(runner: Runner | None, tensors: Mapping[str, torch.Tensor], sizes: Sizes) -> Tensors:
    assert runner is not None
    for requirement in runner.requirements:
        requirement.check(sizes)
    outputs = runner([tensors[it.name] for it in runner.program.inputs], runner.prepare(sizes))
    return {it.name: tensor for it, tensor in zip(runner.program.outputs, outputs, strict=True)}


class _Function(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(context: Any, passes: _Passes, *inputs: torch.Tensor) -> tuple[torch.Tensor, ...]:
        tensors = dict(zip(passes.kind.names, inputs, strict=True))
        context.passes, context.sizes = passes, _sizes_of(tensors["x"])
        tensors |= _run(passes.forward, tensors, context.sizes)
        if passes.backward is not None:
            context.names = [it.name for it in passes.backward.program.inputs if it.name in tensors]
            context.save_for_backward(*map(tensors.__getitem__, context.names))
        return tuple(tensors[name] for name in passes.results)

    @staticmethod
    @torch.autograd.function.once_differentiable  # type: ignore[untyped-decorator]
    def backward(context: Any, *seeds: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        passes = context.passes
        tensors = dict(zip(context.names, context.saved_tensors, strict=True))
        tensors |= {f"d {name}": it for name, it in zip(passes.results, seeds, strict=True)}
        gradients = _run(passes.backward, tensors, context.sizes)
        return None, *(gradients.get(f"d {name}") for name in passes.kind.names)


class _Compiled(torch.nn.RNNBase):  # type: ignore[misc]
    """In eager mode it has programs of its own, which take any number of steps and any batch."""

    _is_rockfuse = True

    def __getstate__(self) -> dict[str, Any]:
        return {key: it for key, it in super().__getstate__().items() if key != "_passes"}

    def flatten_parameters(self) -> None:
        """The kernels read each weight where it is."""

    def forward(self, input: Any, hx: Any = None) -> tuple[Any, Any]:
        if _needs_aten_ops():
            return super().forward(input, hx)
        state = [] if hx is None else list(hx) if isinstance(hx, tuple | list) else [hx]
        if isinstance(input, PackedSequence):
            y, *finals = self._packed(input, state)
        elif input.ndim == 2:
            results = self._layers(input[:, None], [it.unsqueeze(1) for it in state])
            y, *finals = (it[:, 0] for it in results)
        else:
            y, *finals = self._layers(input.transpose(0, int(self.batch_first)), state)
            y = y.transpose(0, int(self.batch_first))
        return y, tuple(finals) if self.mode == "LSTM" else finals[0]

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _packed(self, input: PackedSequence, state: list[torch.Tensor]) -> list[Any]:
        x, lengths = pad_packed_sequence(PackedSequence(input.data, input.batch_sizes))
        tensors = self._operands(x, state)
        order, back = input.sorted_indices, input.unsorted_indices
        if order is not None:
            tensors |= {it: tensors[it].index_select(1, order) for it in _STATES[: len(state)]}
        y, *finals = self._eagerly(tensors | {"lengths": lengths.to(x.device)})
        finals = finals if back is None else [it.index_select(1, back) for it in finals]
        return [input._replace(data=pack_padded_sequence(y, lengths).data), *finals]

    def _layers(self, x: torch.Tensor, state: list[torch.Tensor]) -> list[torch.Tensor]:
        tensors = self._operands(x, state)
        if not torch.compiler.is_dynamo_compiling():
            return self._eagerly(tensors)
        x, *others = tensors.values()
        settings = self.num_layers, 1 + self.bidirectional, self.dropout * self.training
        return layers.network(self.mode, x, others[: len(state)], others[len(state) :], *settings)

    def _operands(self, x: torch.Tensor, state: list[torch.Tensor]) -> Tensors:
        tensors = {"x": x, **dict(zip(_STATES, state, strict=False))}
        tensors.update({name: getattr(self, name) for name in self._flat_weights_names})
        tensors = dict(zip(tensors, layers.autocast(list(tensors.values())), strict=True))
        self._check(tensors, len(state))
        return tensors

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _eagerly(self, tensors: Tensors) -> list[torch.Tensor]:
        x = tensors["x"]
        if max(x.shape[:2]) > _BOUND:
            raise Error(f"the steps and the batch must be at most {_BOUND:,}, not {x.shape[:2]}")
        if dropout := self.dropout * (self.training and self.num_layers > 1):
            tensors["random"] = random_state(x.device)
        wanted = [it for it in tensors if tensors[it].requires_grad and torch.is_grad_enabled()]
        kind = _Kind(self.mode, x.device, x.dtype, tuple(tensors), tuple(wanted), dropout)
        known: dict[_Kind, _Passes] = self.__dict__.setdefault("_passes", {})
        if kind not in known:
            known[kind] = _Passes(kind, tensors)
        return list(_Function.apply(known[kind], *tensors.values()))

    def _check(self, tensors: Tensors, states: int) -> None:
        x = tensors["x"]
        if x.ndim != 3 or x.shape[2] != self.input_size or not x.numel():
            raise Error(
                f"the input must be (steps, batch, {self.input_size}) and not empty, "
                f"but its shape is {tuple(x.shape)}"
            )
        widths = [self.proj_size or self.hidden_size, self.hidden_size][: 1 + (self.mode == "LSTM")]
        front = (self.num_layers * (1 + self.bidirectional), x.shape[1])
        shapes = [tuple(tensors[name].shape) for name in _STATES[:states]]
        if states and (states != len(widths) or shapes != [(*front, it) for it in widths]):
            raise Error(
                f"the state must have the shapes {[(*front, it) for it in widths]}, not {shapes}"
            )
        for name, it in tensors.items():
            if (it.dtype, it.device) != (x.dtype, x.device):
                raise Error(
                    f"the input is {x.dtype} on {x.device}, but {name} is {it.dtype} on {it.device}"
                )


class LSTM(_Compiled, torch.nn.LSTM):  # type: ignore[misc]
    """Stands in for `torch.nn.LSTM`."""


class GRU(_Compiled, torch.nn.GRU):  # type: ignore[misc]
    """Stands in for `torch.nn.GRU`."""


class RNN(_Compiled, torch.nn.RNN):  # type: ignore[misc]
    """Stands in for `torch.nn.RNN`."""


_OURS = {torch.nn.LSTM: LSTM, torch.nn.GRU: GRU, torch.nn.RNN: RNN}


def convert(model: Module) -> Module:
    """Makes each LSTM, GRU and RNN of torch.nn in `model` one of ours, and returns `model`.

    They stay the same objects with the same parameters, so optimizers and hooks still hold.
    """
    if not isinstance(model, torch.nn.Module):
        raise Error(f"convert: needs a torch.nn.Module, but got a {type(model).__name__}")
    for name, module in model.named_modules():
        if type(module) in _OURS:
            module.__class__ = _OURS[type(module)]
        elif isinstance(module, tuple(_OURS)) and not isinstance(module, _Compiled):
            warnings.warn(
                f"rockfuse does not convert {name or 'the model'}, a {type(module).__name__}: "
                "derive that class from rockfuse.torch's module in place of torch.nn's",
                stacklevel=2,
            )
    return model


def _needs_aten_ops() -> bool:
    """Exporters and torch.func know only those, so they get the forward pass of torch.nn."""
    if torch.compiler.is_dynamo_compiling():
        return False
    if torch.compiler.is_exporting() or (torch.jit.is_tracing() and torch.onnx.is_in_onnx_export()):
        return True
    if torch.jit.is_tracing() or torch._C._are_functorch_transforms_active():
        left = "rockfuse leaves a recurrent module to PyTorch under torch.jit.trace and torch.func"
        warnings.warn(left, stacklevel=2)
        return True
    return False


dynamo.install()
