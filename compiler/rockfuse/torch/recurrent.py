"""torch.nn's recurrent modules, with their forward and backward passes compiled."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch.nn.utils.rnn import PackedSequence, pack_padded_sequence, pad_packed_sequence

import rockfuse as rf
from rockfuse.build.compilation import Source
from rockfuse.graph.cutting import cut
from rockfuse.graph.nodes import Network
from rockfuse.graph.simplify import simplify
from rockfuse.torch.runner import Runner, Settings, random_state
from rockfuse_runtime import Error

_STEPS_BOUND = 1024
# The workspace follows the bound, so past this many hidden values it stays near the real steps.
_MAX_SPARE_VALUES = 1 << 28
# A program also serves a smaller batch, filled up with zeros, if that wastes little.
_SMALL_BATCH, _MAX_FILLING = 64, 4
_STATES = ("h", "c")
_LAYERS: dict[str, Callable[..., Any]] = {
    "LSTM": lambda x, weights, state, **options: rf.lstm(x, weights, state or None, **options),
    "GRU": lambda x, weights, state, **options: rf.gru(x, weights, *state, **options),
    "RNN_TANH": lambda x, weights, state, **options: rf.rnn(x, weights, *state, **options),
    "RNN_RELU": lambda x, weights, state, **options: rf.rnn(
        x, weights, *state, nonlinearity="relu", **options
    ),
}

Tensors = dict[str, torch.Tensor]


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
    """The forward program, and the backward one where something needs a gradient."""

    def __init__(self, kind: _Kind, tensors: Tensors, steps: int, batch: int) -> None:
        self.kind, self.steps, self.batch = kind, steps, batch
        graph = rf.Graph()
        self.results = self._build(graph, tensors)
        self.forward, self.backward = (
            self._runner(network, graph) for network in cut(graph.network(), self.results)
        )

    def _build(self, graph: rf.Graph, tensors: Tensors) -> list[str]:
        shapes: dict[str, Any] = {name: it.shape for name, it in tensors.items()}
        shapes["x"] = (rf.Dim("steps", self.steps), *shapes["x"][1:])
        given = {name: graph.input(name, shapes[name], it.dtype) for name, it in tensors.items()}
        graph.random_state = given.get("random")
        weights = {name: it for name, it in given.items() if name.startswith(("weight", "bias"))}
        y, finals = _LAYERS[self.kind.mode](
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


def _run(runner: Runner | None, tensors: Mapping[str, torch.Tensor], steps: int) -> Tensors:
    assert runner is not None
    outputs = runner([tensors[it.name] for it in runner.program.inputs], {"steps": steps})
    return {it.name: tensor for it, tensor in zip(runner.program.outputs, outputs, strict=True)}


class _Function(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(context: Any, passes: _Passes, *inputs: torch.Tensor) -> tuple[torch.Tensor, ...]:
        tensors = dict(zip(passes.kind.names, inputs, strict=True))
        context.passes, context.steps = passes, len(tensors["x"])
        tensors |= _run(passes.forward, tensors, context.steps)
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
        gradients = _run(passes.backward, tensors, context.steps)
        return None, *(gradients.get(f"d {name}") for name in passes.kind.names)


class _Compiled(torch.nn.RNNBase):  # type: ignore[misc]
    """Programs take any number of steps up to a bound of 1024 or more, which grows as needed."""

    def __getstate__(self) -> dict[str, Any]:
        return {key: it for key, it in super().__getstate__().items() if key != "_passes"}

    def flatten_parameters(self) -> None:
        """The kernels read each weight where it is."""

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def forward(self, input: Any, hx: Any = None) -> tuple[Any, Any]:
        state = [] if hx is None else list(hx) if isinstance(hx, tuple | list) else [hx]
        if isinstance(input, PackedSequence):
            x, lengths = pad_packed_sequence(PackedSequence(input.data, input.batch_sizes))
            order, back = input.sorted_indices, input.unsorted_indices
            y, *finals = self._layers(x, state, lengths, order)
            y = input._replace(data=pack_padded_sequence(y, lengths).data)
            finals = finals if back is None else [it.index_select(1, back) for it in finals]
        elif input.ndim == 2:
            results = self._layers(input[:, None], [it.unsqueeze(1) for it in state])
            y, *finals = (it[:, 0] for it in results)
        else:
            y, *finals = self._layers(input.transpose(0, int(self.batch_first)), state)
            y = y.transpose(0, int(self.batch_first))
        return y, tuple(finals) if self.mode == "LSTM" else finals[0]

    def _layers(
        self,
        x: torch.Tensor,
        state: list[torch.Tensor],
        lengths: torch.Tensor | None = None,
        order: torch.Tensor | None = None,
    ) -> list[torch.Tensor]:
        tensors = {"x": x, **dict(zip(_STATES, state, strict=False))}
        tensors |= {name: getattr(self, name) for name in self._flat_weights_names}
        if torch.is_autocast_enabled(x.device.type):
            low = torch.get_autocast_dtype(x.device.type)
            tensors = {name: it.to(low) for name, it in tensors.items()}
        self._check(tensors, len(state))
        if order is not None:
            tensors |= {it: tensors[it].index_select(1, order) for it in _STATES[: len(state)]}
        if lengths is not None:
            tensors["lengths"] = lengths.to(x.device)
        if dropout := self.dropout * (self.training and self.num_layers > 1):
            tensors["random"] = random_state(x.device)
        wanted = [it for it in tensors if tensors[it].requires_grad and torch.is_grad_enabled()]
        kind = _Kind(
            self.mode, x.device, tensors["x"].dtype, tuple(tensors), tuple(wanted), dropout
        )
        passes, batch = self._passes_for(kind, tensors), x.shape[1]
        results = _Function.apply(passes, *_filled(tensors, passes.batch).values())
        return [it if batch == passes.batch else it[:, :batch].contiguous() for it in results]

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

    def _passes_for(self, kind: _Kind, tensors: Tensors) -> _Passes:
        steps, batch = tensors["x"].shape[:2]
        known: dict[tuple[_Kind, int], _Passes] = self.__dict__.setdefault("_passes", {})
        room = range(batch, max(_SMALL_BATCH, _MAX_FILLING * batch) + 1)
        batch = min(
            (size for other, size in known if other == kind and size in room), default=batch
        )
        if (kind, batch) not in known or known[kind, batch].steps < steps:
            spare = min(_STEPS_BOUND, _MAX_SPARE_VALUES // (batch * self.hidden_size))
            bound = max(spare, 1 << (steps - 1).bit_length())
            known[kind, batch] = _Passes(kind, _filled(tensors, batch), bound, batch)
        return known[kind, batch]


def _filled(tensors: Tensors, batch: int) -> Tensors:
    if not (more := batch - tensors["x"].shape[1]):
        return tensors
    amounts = {"lengths": (0, more)} | dict.fromkeys(("x", *_STATES), (0, 0, 0, more))
    return {
        name: torch.nn.functional.pad(it, amounts[name]) if name in amounts else it
        for name, it in tensors.items()
    }


class LSTM(_Compiled, torch.nn.LSTM):  # type: ignore[misc]
    """Stands in for `torch.nn.LSTM`."""


class GRU(_Compiled, torch.nn.GRU):  # type: ignore[misc]
    """Stands in for `torch.nn.GRU`."""


class RNN(_Compiled, torch.nn.RNN):  # type: ignore[misc]
    """Stands in for `torch.nn.RNN`."""
