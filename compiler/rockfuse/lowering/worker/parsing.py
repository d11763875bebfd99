"""IR as text: parses what a user gave, and finds the stage that it is at."""

from __future__ import annotations

import re

from mlir import ir

from rockfuse.build.workers.protocol import SEPARATOR
from rockfuse.lowering.analysis.body import Body
from rockfuse.lowering.rewriting import MAIN, find_all, main_of, ops_named, top_level
from rockfuse.lowering.verification import verify
from rockfuse_dialects import attributes, rock
from rockfuse_dialects.sizes import Symbol
from rockfuse_dialects.verifier import VerificationError
from rockfuse_runtime import Error

# The attribute that the `solved` stage gives each of these ops.
_SOLVED = {"rock.gemm": "precision", "rock.rnn": "config", "rock.attention": "precision"}
# How release 0.1 wrote an open size.
_FIRST_SYMBOLS = re.compile(r'\{max = (\d+) : i64, scale = (\d+) : i64, symbol = ("[^"]*")\}')
# It also gave an rnn two slots for states, of 15 for operands and 6 for results. Each pattern ends
# where the third belongs.
_FIRST_RNN_SLOTS = re.compile(
    r"operandSegmentSizes = array<i32: (?:\d, ){4}(?=(?:\d, ){10}\d>)"
    r"|resultSegmentSizes = array<i32: (?:\d, ){2}(?=(?:\d, ){3}\d>)"
)


def parse(text: str) -> ir.Module:
    text = _FIRST_RNN_SLOTS.sub(r"\g<0>0, ", text)
    try:
        return ir.Module.parse(_FIRST_SYMBOLS.sub(_as_expression, text))
    except ir.MLIRError as error:
        raise Error(f"the IR does not parse: {_summary(error)}") from None


def _as_expression(match: re.Match[str]) -> str:
    most, name = int(match[1]), ir.StringAttr(ir.Attribute.parse(match[3])).value
    return str(attributes.encode(int(match[2]) * Symbol(name, 1, most, 1, most).size))


def parse_all(text: str) -> list[ir.Module]:
    """Modules that `SEPARATOR` parts, or that just follow one another."""
    modules, lines_before = [], 0
    for part in re.split(rf"^{SEPARATOR}[ \t]*$", text, flags=re.MULTILINE):
        module = parse("\n" * lines_before + part)
        lines_before += part.count("\n")
        if {rock.name_of(op) for op in module.body} == {"builtin.module"}:
            modules += [parse(op.operation.get_asm(use_local_scope=True)) for op in module.body]
        elif len(module.body.operations):
            modules.append(module)
    return modules


def check(module: ir.Module, what: str = "the IR") -> None:
    try:
        verify(module.operation)
    except VerificationError as error:
        raise Error(f"{what} is not valid: {error}") from None


def with_labels(module: ir.Module) -> str:
    return module.operation.get_asm(enable_debug_info=True, use_local_scope=True)


def _summary(error: ir.MLIRError) -> str:
    def placed(message: str, at: ir.Location) -> str:
        return f"line {at.start_line}: {message}" if at.is_a_file() else message

    found = (placed(each.message, each.location) for each in error.error_diagnostics)
    return "; ".join(found) or str(error)


def kernels_of(module: ir.Operation) -> list[ir.OpView]:
    functions = ops_named(top_level(module), "func.func")
    return [function for function in functions if attributes.get(function, "sym_name") != MAIN]


def is_program(module: ir.Operation) -> bool:
    return len(ops_named(top_level(module), "func.func")) > len(kernels_of(module))


def stages_of(module: ir.Operation) -> tuple[str, ...]:
    """Each that the module may be at. A stage with nothing to do leaves no trace."""
    if ops_named(top_level(module), "gpu.module"):
        return ("gpu",) if find_all(module, "gpu.func".__eq__) else ("llvm",)
    if not is_program(module):
        return _stages_of_kernels(kernels_of(module))
    if kernels_of(module) or "rock.signal_bytes" in module.attributes:
        return ("fused",)
    products = ops_named(main_of(module), *_SOLVED)
    unsolved = [op for op in products if _SOLVED[rock.name_of(op)] not in op.attributes]
    if unsolved or ops_named(main_of(module), *rock.CONVOLUTIONS):
        return ("rock", "arranged")
    return ("solved", "split") if products else ("rock", "arranged", "solved", "split")


def _stages_of_kernels(kernels: list[ir.OpView]) -> tuple[str, ...]:
    def is_scheduled(kernel: ir.OpView) -> bool:
        if (rnn := Body.of(kernel).rnn) is None:
            return "config" in kernel.attributes
        steps = attributes.get(rnn, "config")["strategy"] == "step"
        return steps or "weight_placements" in kernel.attributes

    if not kernels:
        return ()
    # A kernel may be scheduled again.
    return ("scheduled", "fused") if all(map(is_scheduled, kernels)) else ("fused",)
