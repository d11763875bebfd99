"""One page about a program, which needs no other file and runs no script."""

from __future__ import annotations

import warnings
from pathlib import Path
from xml.etree.ElementTree import Element, tostring

from rockfuse.build import compilation
from rockfuse.inspection import drawings, facts
from rockfuse.inspection.markup import tag
from rockfuse_runtime import Error, Program


def render(program: Program, title: str) -> str:
    head = tag(
        "head",
        tag("meta", charset="utf-8"),
        tag("meta", name="viewport", content="width=device-width, initial-scale=1"),
        tag("title", title),
        tag("style", Path(__file__).with_name("page.css").read_text()),
    )
    sections = {
        "Graph": [
            tag(
                "p", "Each box is one launch, with the ops that it fused. Click one for its kernel."
            ),
            tag("div", drawings.data_flow(program), class_="flow"),
        ],
        "Launches": [tag("div", _launches(program), class_="wide")],
        "Memory": [
            *(tag("p", line) for line in facts.memory_summary(program)),
            drawings.memory_plan(program),
            tag("p", "The workspace: launches run to the right, and offsets downwards."),
        ],
        "Kernels": [_kernel(program, *it) for it in enumerate(_stages(program))],
    }
    body = tag(
        "body",
        tag("h1", title),
        tag("p", repr(program)[1:-1]),
        *(tag("p", line) for line in facts.size_summary(program)),
        tag("nav", *(tag("a", name, href=f"#{name}") for name in sections)),
        *(tag("section", tag("h2", name), *parts, id=name) for name, parts in sections.items()),
    )
    return "<!doctype html>\n" + tostring(
        tag("html", head, body, lang="en"), "unicode", method="html"
    )


def _stages(program: Program) -> list[dict[str, str]]:
    """The program holds each kernel's first and last text. Those between are made again."""
    try:
        between = compilation.kernel_stages([kernel.source for kernel in program.kernels])
    except Error:
        warnings.warn(
            "this compiler cannot lower the program's IR, so stages are left out", stacklevel=2
        )
        between = [{} for _ in program.kernels]
    pairs = zip(program.kernels, between, strict=True)
    return [{"fused": kernel.source, **texts, "asm": kernel.assembly} for kernel, texts in pairs]


def _launches(program: Program) -> Element:
    table = tag("table")
    for number, (launch, row) in enumerate(facts.launch_rows(program)):
        if not number:
            table.append(tag("tr", *(tag("th", name) for name in row)))
        cells: list[Element | str] = ["-" if it is None else str(it) for it in row.values()]
        cells[1] = tag("a", cells[1], href=f"#kernel-{launch.kernel}")
        table.append(tag("tr", *(tag("td", cell) for cell in cells)))
    return table


def _kernel(program: Program, number: int, stages: dict[str, str]) -> Element:
    kernel = program.kernels[number]
    settings = {"threads": kernel.threads, **vars(kernel.resources), **kernel.config}
    listed = (f"{key.replace('_', ' ')} {it}" for key, it in settings.items() if it is not None)
    texts = (
        tag("details", tag("summary", name), tag("pre", text)) for name, text in stages.items()
    )
    return tag(
        "article",
        tag("h3", kernel.name),
        tag("p", ", ".join(listed)),
        *texts,
        id=f"kernel-{number}",
    )
