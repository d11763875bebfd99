"""The flags of `conv` lines, and the problem that they describe."""

from __future__ import annotations

from rockfuse.graph.ops.convolution import geometry_of, upsampled
from rockfuse.miopen import flags
from rockfuse.miopen.arrangement import Arrangement
from rockfuse.miopen.conv_problem import DIRECTIONS, ConvProblem
from rockfuse.miopen.flags import Flag, Values
from rockfuse.miopen.lines import Line
from rockfuse_dialects.sizes import ShapeError, bounds
from rockfuse_runtime import Error, dtypes
from rockfuse_runtime.dtypes import DType
from rockfuse_runtime.settings import check_fp16_alt

ALT_VARIABLE = "MIOPEN_DEBUG_CONVOLUTION_ATTRIB_FP16_ALT_IMPL"
SOLVER_VARIABLE = "MIOPEN_DEBUG_FIND_ONLY_SOLVER"
_OUTPUT_TYPES = {"": None, "int32": dtypes.INT32, "int8": dtypes.INT8, "float": dtypes.FLOAT32}


def _per_axis(shorts: str, name: str, default: int, minimum: int) -> list[Flag]:
    return [
        Flag(short, f"{name}_{axis}", default, minimum)
        for short, axis in zip(shorts, "dhw", strict=True)
    ]


# What CBAInfer lines take too.
SHAPE_FLAGS = (
    *flags.COMMON,
    Flag("n", "batchsize", 100, minimum=0),
    Flag("c", "in_channels", 3, minimum=1),
    Flag("k", "out_channels", 32, minimum=1),
    *_per_axis("!HW", "in", 32, 1),
    *_per_axis("@yx", "fil", 3, 1),
    *_per_axis("$pq", "pad", 0, 0),
    *_per_axis("#uv", "conv_stride", 1, 1),
    *_per_axis("^lj", "dilation", 1, 1),
    Flag("g", "group_count", 1, minimum=1),
    Flag("_", "spatial_dim", 2, choices=(1, 2, 3)),
    Flag("z", "pad_mode", "default", choices=("default", "valid", "same", "conv")),
    Flag("r", "pad_val", 0, choices=(0,)),
    Flag("I", "in_layout", ""),
    Flag("f", "fil_layout", ""),
    Flag("O", "out_layout", ""),
    Flag("Z", "tensor_vect", 0, choices=(0, 1)),
    Flag("L", "vector_length", 1, minimum=1),
    Flag("S", "solution", "-1"),
)
FLAGS = (
    *SHAPE_FLAGS,
    *_per_axis("%YX", "trans_output_pad", 0, 0),
    Flag("m", "mode", "conv", choices=("conv", "trans")),
    Flag("b", "bias", 0),
    Flag("F", "forw", 0, choices=range(8)),
    Flag("", "output_type", "", choices=tuple(_OUTPUT_TYPES)[1:]),
)


def read(line: Line, values: Values, dtype: DType) -> ConvProblem:
    mask = values["forw"] or (1 if dtype == dtypes.INT8 else 7)
    if dtype == dtypes.INT8 and mask != 1:
        raise Error(
            f"{values.show('forw')} asks for a gradient, but int8 has only the forward direction"
        )
    if values["output_type"] and dtype != dtypes.INT8:
        raise Error(f"{values.show('output_type')} is for convint8 alone")
    return problem(
        line,
        values,
        dtype,
        directions=tuple(name for bit, name in enumerate(DIRECTIONS) if mask >> bit & 1),
        transposed=values["mode"] == "trans",
        bias=bool(values["bias"]),
        out_dtype=_OUTPUT_TYPES[values["output_type"]],
    )


def problem(
    line: Line,
    values: Values,
    dtype: DType,
    *,
    directions: tuple[str, ...],
    transposed: bool = False,
    bias: bool = False,
    out_dtype: DType | None = None,
) -> ConvProblem:
    axes, groups = "dhw"[-values["spatial_dim"] :], values["group_count"]

    def each(name: str) -> tuple[int, ...]:
        return tuple(values[f"{name}_{axis}"] for axis in axes)

    for name in ("in_channels", "out_channels"):
        if values[name] % groups:
            raise Error(f"{values.show('group_count')} does not divide {values.show(name)}")
    channels, filters = values["in_channels"], values["out_channels"]
    x = (values["batchsize"], channels, *each("in"))
    w = ((channels, filters // groups) if transposed else (filters, channels // groups)) + each(
        "fil"
    )
    stride, dilation, padding = each("conv_stride"), each("dilation"), each("pad")
    if values["pad_mode"] == "valid":
        padding = (0,) * len(axes)
    elif values["pad_mode"] == "same":  # unlike ours, MIOpen's leaves out an odd total's last unit
        padding = geometry_of(x, w, stride, "same", dilation, groups).pads_before
    try:
        if transposed:
            y, geometry = upsampled(
                x, w, stride, padding, each("trans_output_pad"), dilation, groups
            )
        else:
            geometry = geometry_of(x, w, stride, padding, dilation, groups)
            y = geometry.output_shape(x, w)
    except (Error, ShapeError) as error:
        kinds = (
            "in",
            "fil",
            "pad",
            "dilation",
            *(("conv_stride", "trans_output_pad") if transposed else ()),
        )
        shown = values.show(*(f"{kind}_{axis}" for kind in kinds for axis in axes))
        raise Error(f"impossible shape: {error}; see {shown}") from None

    block = values["vector_length"] if values["tensor_vect"] else 1
    arrangements = []
    for name in ("in_layout", "fil_layout", "out_layout"):
        try:
            arrangements.append(
                Arrangement.parse(
                    values[name], len(axes), groups, block, is_filter=name == "fil_layout"
                )
            )
        except Error as error:
            raise Error(f"{values.show(name)}: {error}") from None
    solver = "" if values["solution"] in ("-1", "0") else values["solution"]
    return ConvProblem(
        (x, w, bounds(y)),
        tuple(arrangements),
        geometry,
        dtype,
        out_dtype or (dtypes.INT32 if dtype == dtypes.INT8 else dtype),
        directions,
        transposed,
        bias,
        fp16_alt=check_fp16_alt(line.variables.get(ALT_VARIABLE, -1), ALT_VARIABLE),
        solver=line.variables.get(SOLVER_VARIABLE, solver),
    )
