"""The attributes of modules, kernels and calls, and the checks on IR that need the chip."""

from __future__ import annotations

from typing import Any, Literal, TypedDict

from mlir import ir

from rockfuse.build.options import Options
from rockfuse.hardware.chips import CHIPS
from rockfuse.lowering.analysis.body import LINK, Body
from rockfuse.lowering.emit.scalars import Role
from rockfuse.lowering.kernels.gemm.main_loops import config_space
from rockfuse.lowering.kernels.gemm.plan import GemmPlan
from rockfuse.lowering.kernels.reduce.config import ReduceConfig
from rockfuse.lowering.rewriting import (
    CONDITIONS,
    MAIN,
    OPTIONS,
    body_of,
    ops_named,
    options_of,
    top_level,
)
from rockfuse.tiling.attention import AttentionConfig
from rockfuse.tiling.configs import GemmConfig
from rockfuse.tiling.recurrence import RnnConfig, WeightPlacement
from rockfuse_dialects import attributes, declarations, hints, verifier
from rockfuse_dialects.attributes import element_of
from rockfuse_dialects.declarations import Counts, Declarations, Declared, Pairs
from rockfuse_dialects.elements import is_float8
from rockfuse_dialects.hints import Count, Positive
from rockfuse_dialects.sizes import Condition, Shape, Size
from rockfuse_dialects.verifier import VerificationError
from rockfuse_runtime.errors import unknown
from rockfuse_runtime.program import Fp16Alt, NoRoom


class _Scalar(TypedDict):
    size: Size
    role: Role
    bits: Literal[32, 64]


class _Block(TypedDict):
    nbytes: Size
    below: Counts


class _AtMost(TypedDict):
    name: Literal["at_most"]
    size: Size
    limit: int


class _Launch(TypedDict):
    name: str
    threads: Positive
    grid: Shape
    cooperative: bool
    rounds: Size
    scalars: tuple[_Scalar, ...]
    narrowed: Shape
    lds_bytes: Count
    fused: tuple[str, ...]
    solver: str
    config: dict[str, Any]


def _upstream(names: str) -> dict[str, Declared]:
    return dict.fromkeys(names.split(), Declared(Any, "MLIR's own"))


DECLARATIONS: Declarations = {
    **declarations.OPS,
    "rock.rnn": {**declarations.OPS["rock.rnn"], "config": Declared(RnnConfig, "as planned")},
    "builtin.module": {
        **_upstream("sym_name"),
        OPTIONS: Declared(Options, "the target, and the user's choices"),
        CONDITIONS: Declared(tuple[Condition, ...], "what each call checks of its sizes"),
        "rock.workspace_bytes": Declared(Count, "the size of the arena, if that is fixed"),
        "rock.blocks": Declared(tuple[_Block, ...], "the parts of an arena that follows the call"),
        "rock.signal_bytes": Declared(Count, "the size of all signals"),
        "rock.spill_retries": Declared(Count, "how many attempts at this kernel have spilled"),
    },
    "func.func": {
        **_upstream("sym_name sym_visibility function_type"),
        "fused": Declared(tuple[str, ...], "the user's ops that the kernel computes"),
        "aliased": Declared(Counts, "the arguments that may share memory"),
        "reuses": Declared(Pairs, "an argument that it reads, and one that may take its memory"),
        "config": Declared(
            GemmConfig | AttentionConfig | ReduceConfig, "how threads share the work"
        ),
        "configs": Declared(tuple[GemmConfig, ...], "one for each GEMM of a chain"),
        "link": Declared(bool, "it is no kernel, but a part of the chains that call it"),
        "descends": Declared(bool, "its workgroups take its tiles from the last to the first"),
        "plan": Declared(GemmPlan, "the order in which workgroups take a GEMM's tiles"),
        "weight_placements": Declared(tuple[WeightPlacement, ...], "one for each rnn product"),
    },
    "func.call": _upstream("callee"),
    "rock.alternative": {
        "when": Declared(tuple[Fp16Alt | NoRoom | _AtMost, ...], "conditions, all to hold")
    },
    "gpu.module": {
        **_upstream("sym_name llvm.data_layout"),
        "rock.launch": Declared(_Launch, "how to launch the kernel, and how to show it"),
    },
}


def verify(module: ir.Operation) -> None:
    verifier.verify(module, DECLARATIONS)
    functions = ops_named(top_level(module), "func.func")
    for function in functions:
        if len(function.regions[0].blocks) != 1:
            raise verifier.fault(function, "it must have a body of one block")
        if attributes.get(function, "sym_name") != MAIN:
            _kernel(function)
    if OPTIONS not in module.attributes:
        return
    options = options_of(module)
    if options.target not in CHIPS:
        raise VerificationError(f"{OPTIONS}: {unknown('target', options.target, CHIPS)}")
    if options.gemm_config:
        named = dict(zip(GemmConfig.__dataclass_fields__, options.gemm_config, strict=False))
        if misfit := next(hints.misfits("gemm_config", named, GemmConfig), None):
            raise VerificationError(f"{OPTIONS}: {misfit}")
    for function in functions:
        for op in ops_named(body_of(function), "rock.gemm", "rock.rnn", "rock.attention"):
            _precision(op, options)
        if "plan" in function.attributes and not options.gemm_config:
            _gemm_config(function, options)


def _kernel(function: ir.OpView) -> None:
    if "fused" not in function.attributes or not Body.of(function).written:
        raise verifier.fault(function, "a kernel needs the attribute `fused`, and a rock.store")
    body, config = Body.of(function), attributes.get(function, "config")
    if any(
        link.body.kind != "gemm" or LINK not in link.body.function.attributes for link in body.links
    ):
        raise verifier.fault(function, "a kernel may call only GEMMs with the attribute `link`")
    if len(attributes.get(function, "configs", body.links)) != len(body.links):
        raise verifier.fault(function, "`configs` needs one config for each call")
    for op, needed in ((body.multiplier, "precision"), (body.rnn, "config")):
        if op is not None and needed not in op.attributes:
            raise verifier.fault(op, f"in a kernel, it needs the attribute `{needed}`")
    as_gemm = {"block_m" in (config or ()), "plan" in function.attributes}
    if (config or True in as_gemm) and as_gemm != {body.kind == "gemm"}:
        raise verifier.fault(function, "a GEMM's `config` and `plan` go together, on a GEMM alone")
    if (plan := attributes.get(function, "plan")) and sorted(plan["order"]) != [0, 1, 2]:
        raise verifier.fault(function, f"plan.order {plan['order']} is no order of 0, 1 and 2")


def _gemm_config(function: ir.OpView, options: Options) -> None:
    config = GemmConfig(**attributes.get(function, "config"))
    precision = attributes.get(Body.of(function).gemm, "precision")
    if not config_space(options.chip).has_room_for(config, precision):
        raise verifier.fault(function, f"no main loop on {options.target} takes {config}")


def _precision(op: ir.OpView, options: Options) -> None:
    """f16 may also be multiplied as bf16, which is FP16 ALT."""
    element = element_of(op.operands[0])
    if element not in options.chip.instructions:
        if is_float8(element) and "precision" not in op.attributes:  # it has yet to be widened
            return
        raise verifier.fault(op, f"{options.target} cannot multiply {element}")
    precision = attributes.get(op, "precision", element)
    wanted = (element, "bf16") if element == "f16" else (element,)
    known = [key for key, one in options.chip.instructions.items() if one.element in wanted]
    if precision not in known:
        what = f"precision for {element} on {options.target}:"
        raise verifier.fault(op, unknown(what, precision, known))
