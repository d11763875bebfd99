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
from rockfuse_runtime import DeviceArray, Error, binding, forking
from rockfuse_runtime.arrays import ALIGNMENT
from rockfuse_runtime.errors import unknown
from rockfuse_runtime.executor import Executor
from rockfuse_runtime.program import Port, resolve

Strides = tuple[int, ...]

# A caller's graph holds the addresses of our kernels and workspace, and we cannot see when it goes.
_CAPTURED: set[Executor] = set()


@dataclass(frozen=True)
class Settings:
    """`device` runs CPU tensors. `max_size` is the least bound of a size that varies."""

    device: str = "auto"
    target: str | None = None
    allow_tf32: bool = False
    deterministic: bool = True
    solver: str | None = None
    tune: bool = False
    max_size: int = 64

    @staticmethod
    def of(options: Mapping[str, object]) -> Settings:
        known = [field.name for field in fields(Settings)]
        for name in options.keys() - known:
            raise unknown("option", name, known)
        return Settings(**options)  # type: ignore[arg-type]


@dataclass(frozen=True)
class _Form:
    """How a port's tensor lies in memory, at some sizes."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype

    @staticmethod
    def of(port: Port, sizes: Mapping[str, int]) -> _Form:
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


class Runner:
    """Takes the program's inputs in order, with the shapes and types that it was built for."""

    def __init__(self, source: Source, place: torch.device, settings: Settings) -> None:
        if place.type not in ("cpu", "cuda"):
            raise Error(f"tensors must be on a GPU or the CPU, not on {place}")
        self._place, self._on_gpu = place, place.type == "cuda"
        gpu = f"{'hip' if torch.version.hip else 'cuda'}:{place.index}"
        device = gpu if self._on_gpu else settings.device
        if is_capturing():
            raise Error("a capture cannot load a program: call with these sizes once before it")
        with torch.cuda.device(place) if self._on_gpu else nullcontext():
            target = api.resolve_target(settings.target, device)
            options = Options(
                target, settings.allow_tf32, settings.deterministic, settings.solver or ""
            )
            self.program = api.build(source, options, device if settings.tune else None)
            self._device = api.open_device(device, target)
            self._executor = Executor(self.program, self._device)
        self._ports = (*self.program.inputs, *self.program.outputs)
        self._lock = forking.freed_in_child(threading.Lock())
        self._sizes: Mapping[str, int] | None = None
        self._forms: list[_Form] = []
        self._shared: dict[int, DeviceArray] = {}

    def __call__(
        self,
        inputs: Sequence[torch.Tensor],
        sizes: Mapping[str, int],
        strides: Sequence[Strides | None] | None = None,
    ) -> list[torch.Tensor]:
        """The outputs get the `strides` that are given for them, and else the program's own."""
        with self._lock:
            if sizes != self._sizes:
                self._forms = [_Form.of(port, sizes) for port in self._ports]
                self._sizes, self._shared = sizes, {}
            forms = self._forms[len(inputs) :]
            outputs, written = [], []
            for form, wanted in zip(forms, strides or [None] * len(forms), strict=True):
                outputs.append(form.empty(self._place, wanted))
                in_place = wanted is None or form.allows(wanted)
                written.append(outputs[-1] if in_place else form.empty(self._place))
            if self._on_gpu:
                with torch.cuda.device(self._place):
                    self._run_in_place([*inputs, *written], sizes)
            else:
                self._run_on_copies(inputs, written, sizes)
        for output, own in zip(outputs, written, strict=True):
            if own is not output:
                output.copy_(own)
        return outputs

    def _run_in_place(self, tensors: list[torch.Tensor], sizes: Mapping[str, int]) -> None:
        """DLPack takes longer than many kernels, so a tensor that has not moved skips it."""
        stream, shared = torch.cuda.current_stream(self._place).cuda_stream, self._shared
        for number, (form, tensor) in enumerate(zip(self._forms, tensors, strict=True)):
            if not tensor.is_cuda:  # a scalar: as a kernel's argument, it needs no copy and no wait
                tensor = form.empty(self._place).fill_(tensor.item())
            tensors[number] = tensor = form.holding(tensor)
            if number not in shared or shared[number].address != tensor.data_ptr():
                shared[number] = DeviceArray.borrow(self._device, tensor.detach(), stream).unowned()
        if torch.cuda.is_current_stream_capturing():
            _CAPTURED.add(self._executor)
            self._executor.enqueue_for_capture(list(shared.values()), sizes, stream)
        else:
            self._executor.enqueue(list(shared.values()), sizes, stream)

    def _run_on_copies(
        self, inputs: Sequence[torch.Tensor], outputs: list[torch.Tensor], sizes: Mapping[str, int]
    ) -> None:
        arrays = [
            self._device.empty(form.shape, port.element, port.layout)
            for port, form in zip(self._ports, self._forms, strict=True)
        ]
        for array, form, tensor in zip(arrays, self._forms, inputs, strict=False):
            if tensor.numel():
                array.write(binding.on_host("an input", form.holding(tensor).detach()))
        self._executor.enqueue(arrays, sizes, 0)
        self._executor.signals.check()
        for array, tensor in zip(arrays[len(inputs) :], outputs, strict=True):
            if tensor.numel():
                binding.on_host("an output", tensor)[...] = array.numpy()


def is_capturing() -> bool:
    """Whether the caller is recording the current stream into a graph."""
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


def random_state(place: torch.device) -> torch.Tensor:
    """A start for our generator, drawn from PyTorch's so that `torch.manual_seed` holds."""
    return torch.randint(1 << 62, (), device=place)
