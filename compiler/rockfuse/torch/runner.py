"""Runs a program on PyTorch's tensors: in place on a GPU, and through copies from the CPU."""

from __future__ import annotations

import threading
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, fields

import torch

from rockfuse import api
from rockfuse.build.compilation import Source
from rockfuse.build.options import Options
from rockfuse.torch import sharing
from rockfuse_runtime import DeviceArray, Error, binding, forking
from rockfuse_runtime.arrays import ALIGNMENT
from rockfuse_runtime.errors import unknown
from rockfuse_runtime.executor import Executor
from rockfuse_runtime.program import Port, Program
from rockfuse_runtime.sizes import Extent, Requirement, Sizes, resolve

Strides = tuple[int, ...]

# A caller's graph holds the addresses of our kernels, and we cannot see when it goes.
_CAPTURED: set[Executor] = set()


@dataclass(frozen=True)
class Settings:
    """`device` runs CPU tensors. `max_size`, if given, is the first bound of an open size."""

    device: str = "auto"
    target: str | None = None
    allow_tf32: bool = False
    deterministic: bool = True
    solver: str | None = None
    tune: bool = False
    max_size: int | None = None
    freeze: bool = False

    @staticmethod
    def of(options: Mapping[str, object]) -> Settings:
        known = [field.name for field in fields(Settings)]
        for name in options.keys() - known:
            raise unknown("option", name, known)
        return Settings(**options)  # type: ignore[arg-type]

    def options(self, device: str) -> Options:
        target = api.resolve_target(self.target, device)
        return Options(target, self.allow_tf32, self.deterministic, self.solver or "")

    def device_for(self, place: torch.device) -> str:
        gpu = f"{'hip' if torch.version.hip else 'cuda'}:{place.index}"
        return gpu if place.type == "cuda" else self.device


@dataclass(frozen=True)
class _Form:
    """How a port's tensor lies in memory, at some sizes."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype

    @staticmethod
    def of(port: Port, sizes: Sizes) -> _Form:
        shape = resolve(port.shape, sizes)
        return _Form(shape, port.layout.strides(shape), getattr(torch, port.dtype))

    def empty(self, device: torch.device, strides: Strides | None = None) -> torch.Tensor:
        strides = self.strides if strides is None else strides
        return torch.empty_strided(self.shape, strides, dtype=self.dtype, device=device)

    def allows(self, strides: Strides) -> bool:
        return strides == self.strides or all(
            given == own or size == 1
            for given, own, size in zip(strides, self.strides, self.shape, strict=True)
        )

    def holding(self, tensor: torch.Tensor) -> torch.Tensor:
        """`tensor` itself, unless it is strided otherwise, misaligned, or a lazy negation."""
        assert tensor.shape == self.shape and tensor.dtype == self.dtype
        if (
            self.allows(tensor.stride())
            and not tensor.data_ptr() % ALIGNMENT
            and not tensor.is_neg()
        ):
            return tensor
        return self.empty(tensor.device).copy_(tensor)


@dataclass(frozen=True)
class Call:
    """What a runner needs at some sizes. `forms` has the inputs and then the outputs."""

    sizes: Sizes
    forms: list[_Form]
    # For each output: its form, the strides that it gets, and whether the program can write those.
    outputs: list[tuple[_Form, Strides | None, bool]]


class Runner:
    """Takes the program's inputs in order, with the shapes and types that it was built for.

    Empty inputs at the end may be left out. The caller checks the `requirements`.
    """

    def __init__(self, source: Source, place: torch.device, settings: Settings) -> None:
        if place.type not in ("cpu", "cuda"):
            raise Error(f"tensors must be on a GPU or the CPU, not on {place}")
        self._place, self._on_gpu = place, place.type == "cuda"
        device = settings.device_for(place)
        if is_capturing():
            raise Error("a capture cannot load a program: call with these sizes once before it")
        with torch.cuda.device(place) if self._on_gpu else nullcontext():
            options = settings.options(device)
            self.program = sharing.program_for(source, options, device if settings.tune else None)
            self._device = api.open_device(device, options.target)
            stream = torch.cuda.current_stream(place).cuda_stream if self._on_gpu else 0
            workspace = sharing.workspace_for(self._device, stream)
            self._executor = Executor(self.program, self._device, workspace=workspace)
        self.requirements = requirements_of(self.program)
        self._ports = (*self.program.inputs, *self.program.outputs)
        self._fixed_forms = [
            None if any(isinstance(size, Extent) for size in port.shape) else _Form.of(port, {})
            for port in self._ports
        ]
        self._lock = forking.freed_in_child(threading.Lock())
        # By port, from the last call: the array, and a CPU scalar's copy on the GPU.
        self._arrays: dict[int, DeviceArray] = {}
        self._scalars: dict[int, tuple[object, torch.Tensor]] = {}

    def prepare(self, sizes: Sizes, strides: Sequence[Strides | None] | None = None) -> Call:
        """The outputs get the `strides` that are given for them, and else the program's own."""
        forms = [
            fixed or _Form.of(port, sizes)
            for port, fixed in zip(self._ports, self._fixed_forms, strict=True)
        ]
        results = forms[len(self.program.inputs) :]
        outputs = [
            (form, wanted, wanted is None or form.allows(wanted))
            for form, wanted in zip(results, strides or [None] * len(results), strict=True)
        ]
        return Call({name: sizes[name] for name in self.program.symbols}, forms, outputs)

    def __call__(self, inputs: Sequence[torch.Tensor], call: Call) -> list[torch.Tensor]:
        outputs, written = [], []
        for form, strides, in_place in call.outputs:
            outputs.append(form.empty(self._place, strides))
            written.append(outputs[-1] if in_place else form.empty(self._place))
        with self._lock:
            if not self._on_gpu:
                self._run_on_copies(inputs, written, call)
            elif torch.cuda.current_device() == self._place.index:
                self._run_in_place(inputs, written, call)
            else:
                with torch.cuda.device(self._place):
                    self._run_in_place(inputs, written, call)
        for output, own in zip(outputs, written, strict=True):
            if own is not output:
                output.copy_(own)
        return outputs

    def _run_in_place(
        self, inputs: Sequence[torch.Tensor], outputs: list[torch.Tensor], call: Call
    ) -> None:
        # As Inductor's code does: `torch.cuda.current_stream` makes an object at each call.
        stream, arrays = torch._C._cuda_getCurrentRawStream(self._place.index), self._arrays
        captured = torch.cuda.is_current_stream_capturing()
        left_out = [None] * (len(self.program.inputs) - len(inputs))
        # The list keeps each copy alive until the launches are queued.
        tensors = [*inputs, *left_out, *outputs]
        for number, (form, tensor) in enumerate(zip(call.forms, tensors, strict=True)):
            address = 0
            if tensor is not None:
                if not tensor.is_cuda:
                    tensor = self._on_device(number, tensor, stream, captured)
                tensors[number] = tensor = form.holding(tensor)
                address = tensor.data_ptr()
            known = arrays.get(number)
            if known is None or known.address != address or known.shape != form.shape:
                port = self._ports[number]
                arrays[number] = DeviceArray(
                    self._device, form.shape, port.element, port.layout, address, None, stream
                )
        if captured:
            _CAPTURED.add(self._executor)
            self._executor.enqueue_for_capture(list(arrays.values()), call.sizes, stream)
        else:
            self._executor.enqueue(list(arrays.values()), call.sizes, stream)

    def _on_device(
        self, number: int, scalar: torch.Tensor, stream: int, captured: bool
    ) -> torch.Tensor:
        """A fill needs no copy and no wait, and a value that stays needs no fill."""
        value = scalar.item()
        key = (repr(value), stream)  # tells -0.0 from 0.0
        if not captured and number in self._scalars and self._scalars[number][0] == key:
            return self._scalars[number][1]
        filled = torch.full((), value, dtype=scalar.dtype, device=self._place)
        if not captured:
            self._scalars[number] = key, filled
        return filled

    def _run_on_copies(
        self, inputs: Sequence[torch.Tensor], outputs: list[torch.Tensor], call: Call
    ) -> None:
        arrays = [
            self._device.empty(form.shape, port.element, port.layout)
            for port, form in zip(self._ports, call.forms, strict=True)
        ]
        for array, form, tensor in zip(arrays, call.forms, inputs, strict=False):
            if tensor.numel():
                array.write(binding.on_host("an input", form.holding(tensor).detach()))
        self._executor.enqueue(arrays, call.sizes, 0)
        self._executor.signals.check()
        for array, tensor in zip(arrays[len(self.program.inputs) :], outputs, strict=True):
            if tensor.numel():
                binding.on_host("an output", tensor)[...] = array.numpy()


def requirements_of(program: Program) -> list[Requirement]:
    of_kernels = (own for kernel in program.kernels for own in kernel.requirements)
    return list(dict.fromkeys([*program.requirements, *of_kernels]))


def is_capturing() -> bool:
    """Whether the caller is recording the current stream into a graph."""
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


def random_state(place: torch.device) -> torch.Tensor:
    """A start for our generator, drawn from PyTorch's so that `torch.manual_seed` holds."""
    return torch.randint(1 << 62, (), device=place)
