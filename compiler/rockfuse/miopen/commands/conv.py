"""`conv` lines."""

from __future__ import annotations

import re
import warnings

from rockfuse.graph.ops.convolution import geometry_of, upsampled
from rockfuse.miopen import flags
from rockfuse.miopen.arrangement import Arrangement
from rockfuse.miopen.command import FLOAT_SUFFIXES, Command, Line
from rockfuse.miopen.conv_problem import DIRECTIONS, ConvProblem
from rockfuse.miopen.flags import Flag, Values
from rockfuse_dialects.sizes import ShapeError, bounds
from rockfuse_runtime import Error, dtypes
from rockfuse_runtime.dtypes import DType
from rockfuse_runtime.settings import check_fp16_alt

ALT_VARIABLE = "MIOPEN_DEBUG_CONVOLUTION_ATTRIB_FP16_ALT_IMPL"
SOLVER_VARIABLE = "MIOPEN_DEBUG_FIND_ONLY_SOLVER"
_OUTPUT_TYPES = {"": None, "int32": dtypes.INT32, "int8": dtypes.INT8, "float": dtypes.FLOAT32}
_CASTS = {"in_cast_type": "U", "out_cast_type": "T", "wei_cast_type": "R"}
_ALLOWS_TF32 = 0


# What CBAInfer lines take too.
SHAPE_FLAGS = (
    Flag("n", "batchsize", 100, minimum=0),
    Flag("c", "in_channels", 3, minimum=1),
    Flag("k", "out_channels", 32, minimum=1),
    *flags.per_axis("!HW", "in", 32),
    *flags.per_axis("@yx", "fil", 3),
    *flags.per_axis("$pq", "pad", 0),
    *flags.per_axis("#uv", "conv_stride", 1),
    *flags.per_axis("^lj", "dilation", 1),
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
    *flags.per_axis("%YX", "trans_output_pad", 0),
    Flag("m", "mode", "conv", choices=("conv", "trans")),
    Flag("b", "bias", 0),
    Flag("F", "forw", 0, choices=range(8)),
    Flag("", "output_type", "", choices=tuple(_OUTPUT_TYPES)[1:]),
    Flag("M", "math_type", 1, choices=(-1, _ALLOWS_TF32, 1)),
    *(Flag(short, name, "-1") for name, short in _CASTS.items()),
    *flags.ignored(gpualloc="G", verification_cache="C", init_output_nan="N", dump_output="o"),
    *flags.ignored(in_data="d", weights="e", in_bias="a", dout_data="D"),
)


def read(line: Line, values: Values, dtype: DType) -> ConvProblem:
    if casts := [name for name in _CASTS if values[name] != "-1"]:
        raise Error(f"{values.show(*casts)} is for 8-bit floats, which rockfuse does not have")
    if dtype == dtypes.INT8 and values["forw"] > 1:
        raise Error(
            f"{values.show('forw')} asks for a gradient, but int8 has only the forward direction"
        )
    if values["output_type"] and dtype != dtypes.INT8:
        raise Error(f"{values.show('output_type')} is for convint8 alone")
    return problem(
        line,
        values,
        dtype,
        directions=values.directions(tuple(DIRECTIONS), default=1 if dtype == dtypes.INT8 else 7),
        transposed=values["mode"] == "trans",
        bias=bool(values["bias"]),
        out_dtype=_OUTPUT_TYPES[values["output_type"]],
        allow_tf32=values["math_type"] == _ALLOWS_TF32 and dtype == dtypes.FLOAT32,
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
    allow_tf32: bool = False,
) -> ConvProblem:
    axes, groups = "dhw"[-values["spatial_dim"] :], values["group_count"]

    def each(name: str, minimum: int = 1) -> tuple[int, ...]:
        return tuple(values.at_least(f"{name}_{axis}", minimum) for axis in axes)

    channels, filters = _channels(line, values, transposed)
    x = (values["batchsize"], channels, *each("in"))
    w = ((channels, filters // groups) if transposed else (filters, channels // groups)) + each(
        "fil"
    )
    stride, dilation, padding = each("conv_stride"), each("dilation"), each("pad", 0)
    extra = each("trans_output_pad", 0) if transposed else ()
    # MIOpen applies a padding mode only to a plain convolution whose taps are neighbours.
    if not transposed and (max(dilation) == 1 or max(w[2:]) == 1):
        if values["pad_mode"] == "valid":
            padding = (0,) * len(axes)
        elif values["pad_mode"] == "same":  # unlike ours, it leaves out an odd total's last unit
            padding = bounds(geometry_of(x, w, stride, "same", dilation, groups).pads_before)
    try:
        if transposed:
            y, geometry = upsampled(x, w, stride, padding, extra, dilation, groups)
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
    # A number is the log's record of what MIOpen ran, and means nothing outside its release.
    solver = "" if re.fullmatch(r"-?\d+", values["solution"]) else values["solution"]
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
        allow_tf32=allow_tf32,
    )


def _channels(line: Line, values: Values, transposed: bool) -> tuple[int, int]:
    """Those of the input and of the output, over all groups."""
    channels, filters, groups = values["in_channels"], values["out_channels"], values["group_count"]
    if channels % groups:
        raise Error(f"{values.show('group_count')} does not divide {values.show('in_channels')}")
    if transposed and groups > 1 and (line.logged or filters % groups):
        warnings.warn(
            f"-k {filters} -g {groups} is read as {filters * groups} output channels: "
            "for a transposed convolution, MIOpen logs those of one group",
            stacklevel=1,
        )
        return channels, filters * groups
    if filters % groups:
        raise Error(f"{values.show('group_count')} does not divide {values.show('out_channels')}")
    return channels, filters


COMMAND = Command(("conv",), FLAGS, read, FLOAT_SUFFIXES | {"int8": dtypes.INT8})
