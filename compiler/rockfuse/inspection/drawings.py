"""A program's data flow and its memory plan, as SVG."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass, field
from xml.etree.ElementTree import Element

from rockfuse.inspection import facts
from rockfuse.inspection.markup import tag
from rockfuse_runtime import Program
from rockfuse_runtime.program import Port

_LETTER, _PADDING, _HEIGHT, _GAP, _MARGIN = 7.3, 8, 44, 26, 70
_LONGEST_NAME = 48
_PLAN_WIDTH, _PLAN_HEIGHT = 900, 260


@dataclass(eq=False)
class _Box:
    """A launch with the ops that it fused, or a port. `sources` gives the bytes read from each."""

    kind: str
    title: str
    parts: tuple[str, ...]
    link: str = ""
    sources: dict[_Box, int] = field(default_factory=dict)
    x: float = 0
    row: int = 0

    @property
    def width(self) -> float:
        parts = sum(map(_width, self.parts)) + 4 * (len(self.parts) - 1)
        return max(parts, _width(self.title)) + 2 * _PADDING

    @property
    def y(self) -> float:
        return 4 + self.row * (_HEIGHT + _GAP)


def data_flow(program: Program) -> Element:
    boxes = _boxes(program)
    width = _arrange(boxes)
    height = max((box.y for box in boxes), default=0) + _HEIGHT + 4
    edges = (_edge(source, box) for box in boxes for source in box.sources)
    return tag("svg", *edges, *map(_draw, boxes), width=round(width), height=height, role="img")


def _boxes(program: Program) -> list[_Box]:
    """The first launch to name a buffer is the one that writes it."""
    writers = {("input", it.name): _port("input", it) for it in program.inputs}
    boxes = list(writers.values())
    for number, launch in enumerate(program.launches):
        kernel = program.kernels[launch.kernel]
        title = f"{number} {kernel.solver}".strip()
        boxes.append(box := _Box("launch", title, kernel.fused, f"#kernel-{launch.kernel}"))
        for argument in launch.arguments:
            if argument.space in ("input", "output", "workspace"):
                writer = writers.setdefault((argument.space, argument.name), box)
                box.sources[writer] = program.bytes_of(argument, program.typical_sizes)
        box.sources.pop(box, None)
    for port in program.outputs:
        boxes.append(box := _port("output", port))
        if last := writers.get(("output", port.name)):
            box.sources[last] = port.nbytes(program.typical_sizes)
    return boxes


def _port(kind: str, port: Port) -> _Box:
    name = port.name if len(port.name) <= _LONGEST_NAME else f"{port.name[:_LONGEST_NAME]}..."
    return _Box(kind, name, (f"{port.dtype}{list(port.shape)}",))


def _arrange(boxes: list[_Box]) -> float:
    """Each box goes below its sources, or just above its first reader if it has none."""
    readers: defaultdict[_Box, list[int]] = defaultdict(list)
    for box in boxes:
        box.row = max((source.row + 1 for source in box.sources), default=0)
        for source in box.sources:
            readers[source].append(box.row)
    rows: defaultdict[int, list[_Box]] = defaultdict(list)
    for box in boxes:
        box.row = box.row if box.sources else min(readers[box], default=1) - 1
        rows[box.row].append(box)
    widths = {row: sum(box.width + _GAP for box in own) for row, own in rows.items()}
    total = max(widths.values(), default=0) + 2 * _MARGIN
    for row, own in rows.items():
        x = (total - widths[row]) / 2
        for box in own:
            box.x, x = x, x + box.width + _GAP
    return total


def _edge(source: _Box, box: _Box) -> Element:
    """One that skips rows, as a residual does, swings around the right side."""
    if box.row == source.row + 1:
        x0, y0, x1, y1 = (
            source.x + source.width / 2,
            source.y + _HEIGHT,
            box.x + box.width / 2,
            box.y,
        )
        curve = f"{x0:.0f} {y1} {x1:.0f} {y0}"
    else:
        x0, x1 = source.x + source.width, box.x + box.width
        y0, y1, far = source.y + _HEIGHT * 0.75, box.y + _HEIGHT * 0.25, max(x0, x1) + _MARGIN
        curve = f"{far:.0f} {y0} {far:.0f} {y1}"
    path = f"M{x0:.0f} {y0} C{curve} {x1:.0f} {y1}"
    return tag("path", tag("title", facts.size(box.sources[source])), d=path, class_="edge")


def _draw(box: _Box) -> Element:
    shapes = [tag("rect", width=round(box.width), height=_HEIGHT, rx=7, class_=box.kind)]
    shapes.append(tag("text", box.title, x=_PADDING + 4, y=15, class_="title"))
    x: float = _PADDING
    for part in box.parts:
        if box.link:
            shapes.append(tag("rect", x=x, y=20, width=_width(part), height=19, rx=4, class_="op"))
        shapes.append(tag("text", part, x=x + 4, y=34))
        x += _width(part) + 4
    group = tag("g", *shapes, transform=f"translate({box.x:.0f} {box.y})")
    return tag("a", group, href=box.link) if box.link else group


def _width(text: str) -> int:
    return round(len(text) * _LETTER) + 8


def memory_plan(program: Program) -> Element:
    """Launches run to the right, and offsets downwards."""
    step = _PLAN_WIDTH / max(len(program.launches), 1)
    scale = _PLAN_HEIGHT / max(facts.typical_workspace(program), 1)
    blocks = [
        tag(
            "rect",
            tag(
                "title", f"{facts.size(it.nbytes)}, launches {it.first_launch} to {it.last_launch}"
            ),
            x=f"{it.first_launch * step:.1f}",
            y=f"{it.offset * scale:.1f}",
            width=f"{(it.last_launch - it.first_launch + 1) * step:.1f}",
            height=f"{max(it.nbytes * scale, 1):.1f}",
            class_="buffer",
        )
        for it in facts.memory_plan(program)
    ]
    frame = tag("rect", width=_PLAN_WIDTH, height=_PLAN_HEIGHT, class_="arena")
    return tag("svg", frame, *blocks, viewBox=f"0 0 {_PLAN_WIDTH} {_PLAN_HEIGHT}", role="img")
