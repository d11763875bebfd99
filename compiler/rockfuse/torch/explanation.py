"""What `torch.compile` makes of a model, found without running a kernel."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import fx
from torch._functorch import config

from rockfuse.torch import backend, fakes
from rockfuse.torch.runner import Settings
from rockfuse.torch.schedule import Preview
from rockfuse_runtime import Error, Program


@dataclass(frozen=True)
class _Part:
    graph: int
    role: str
    program: Program
    workspace: int


@dataclass(repr=False)
class Explanation:
    """`left` names each op that PyTorch runs, with the reason where it has one."""

    left: list[str] = field(default_factory=list)
    _graphs: int = 0
    _breaks: list[str] = field(default_factory=list)
    _parts: list[_Part] = field(default_factory=list)

    @property
    def programs(self) -> list[Program]:
        """Graph by graph: those of the forward pass, and then those of the backward pass."""
        return [part.program for part in self._parts]

    def _add(self, previews: Mapping[str, Callable[[], Preview]], end: Any) -> None:
        """One graph's passes. `end` is Dynamo's reason for ending it."""
        self._graphs += 1
        for role, preview in previews.items():
            programs, left = preview()
            self._parts += [_Part(self._graphs, role, *it) for it in programs]
            self.left = list(dict.fromkeys(self.left + left))
        if end.graph_break:
            places = [f"{Path(it.filename).name}:{it.lineno}: " for it in end.user_stack[-1:]]
            self._breaks.append("".join(places) + end.reason.strip().partition("\n")[0])

    def __repr__(self) -> str:
        launches = sum(len(it.launches) for it in self.programs)
        counts = {"graph": self._graphs, "program": len(self._parts), "launch": launches}
        listed = [_counted(count, noun) for noun, count in counts.items()]
        return f"{', '.join(listed)}, {_counted(len(self.left), 'op')} left to PyTorch"

    def __str__(self) -> str:
        lines = [repr(self)]
        for part in self._parts:
            launches = _counted(len(part.program.launches), "launch")
            lines.append(
                f"graph {part.graph}, {part.role}, for {part.program.target}: {launches}, "
                f"{part.workspace:,} bytes of workspace"
            )
            lines += str(part.program).splitlines()[1:]
        for title, items in [("left to PyTorch:", self.left), ("graph breaks:", self._breaks)]:
            lines += [title, *(f"  {it}" for it in items)] if items else []
        if self._breaks or self._graphs != 1:
            lines.append("PyTorch runs all code outside of graphs; fullgraph=True shows the cause")
        return "\n".join(lines)


def explain(model: Callable[..., Any], *inputs: Any, **options: Any) -> Explanation:
    """`options` are the backend's, and `dynamic` and `fullgraph` of `torch.compile`.

    No graph runs: code after a graph break sees zeros. Like `torch._dynamo.explain`, this makes
    PyTorch forget what it has traced.
    """
    if not callable(model):
        raise Error(f"explain: needs a module or a function, but got a {type(model).__name__}")
    keywords = {name: options.pop(name) for name in ("dynamic", "fullgraph") if name in options}
    settings, found = Settings.of(options), Explanation()
    settings.options("auto")  # a bad target is refused here, and not wrapped by PyTorch

    def compile_only(module: fx.GraphModule, examples: Sequence[Any]) -> Callable[..., Any]:
        results = [node.meta["example_value"] for node in module.graph.output_node().args[0]]
        previews: dict[str, Callable[[], Preview]] = {}
        with config.patch(force_non_lazy_backward_lowering=True):
            backend.trace(module, examples, settings, previews.__setitem__)
        # Only now, since tracing may make Dynamo start again.
        found._add(previews, module.compile_subgraph_reason)
        return lambda *_: tuple(map(_stand_in, results))

    torch.compiler.reset()
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "rockfuse leaves these ops")
            torch.compile(_uncompiled(model), backend=compile_only, **keywords)(*inputs)
    except torch._dynamo.exc.BackendCompilerFailed as failure:
        raise failure.inner_exception from None
    finally:
        torch.compiler.reset()
    return found


def _uncompiled(model: Any) -> Any:
    return getattr(model, "_orig_mod", model)


def _stand_in(fake: Any) -> Any:
    if not isinstance(fake, torch.Tensor):
        (fake,) = fakes.hints([fake])
        return (fake.node.hint or 0) if isinstance(fake, fakes.SYMBOLIC) else fake
    shape, strides = (
        [it or 0 for it in fakes.hints(sizes)] for sizes in (fake.shape, fake.stride())
    )
    zeros = torch.empty_strided(shape, strides, dtype=fake.dtype, device=fake.device).zero_()
    return zeros.requires_grad_().clone() if fake.requires_grad else zeros


def _counted(count: int, noun: str) -> str:
    plural = "es" if noun.endswith("ch") else "s"
    return f"{count} {noun}{plural * (count != 1)}"
