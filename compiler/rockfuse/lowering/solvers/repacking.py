"""When an operand cannot be loaded 16 bytes at a time, a copy that can is often worth a kernel."""

from __future__ import annotations

import math
from dataclasses import replace

from rockfuse.lowering.analysis.fusion import small_class
from rockfuse.lowering.kernels.gemm.main_loops import config_space
from rockfuse.lowering.named import Named, spatial
from rockfuse.lowering.solvers.problem import Convolution
from rockfuse.tiling import cost
from rockfuse_dialects import rock
from rockfuse_dialects.attributes import typical_bytes
from rockfuse_dialects.convolution import Geometry
from rockfuse_dialects.elements import element_bytes
from rockfuse_dialects.sizes import ceil_div, round_up

# What narrow loads add to a GEMM's time, as a share of it. f32 has more arithmetic to hide behind.
_NARROW_PENALTY = {1: 2.0, 2: 1.5, 4: 0.4}
# Copies of small weights share launches, as a rule among this many.
_MAX_SHARERS = 8


def worth_copying(conv: Convolution, operand: Named) -> bool:
    if operand.is_constant:
        return True
    chip, size = conv.options.chip, element_bytes(conv.element)
    problem = conv.as_gemm(conv.options.precision(conv.element))
    saved = config_space(chip).best_seconds(problem, split=True) * _NARROW_PENALTY[size]
    shares = rock.producer(operand.base) in rock.SOURCES and small_class(operand.base)
    spent = 2 * chip.launch_seconds / (min(conv.in_program, _MAX_SHARERS) if shares else 1)
    spent += cost.memory_seconds(2 * typical_bytes(operand.base), chip)
    return conv.options.helper_kernels and saved > spent


def is_wide(conv: Convolution, operand: Named, *axes: str) -> bool:
    """Whether loads are at least half as wide as they can be, along one of `axes`."""
    return any(2 * operand.width(axis) >= conv.vector for axis in axes)


def channels_last(conv: Convolution, image: Named, channel: str, pixel: str) -> Named:
    """A copy of x or y with its channels innermost, and padded to whole vectors."""
    padded = image.fit(channel, round_up(image.size(channel), conv.vector))
    return padded.order("n", *spatial(pixel, conv.rank), "g", channel).copied()


def space_to_depth(conv: Convolution) -> Convolution:
    """With so few bytes to a pixel, the pixels of one stride together make a single vector.

    That halves the loads of an 8-bit stem, whose vectors would else be mostly padding.
    """
    g, (x, w), rank = conv.geometry, conv.operands, conv.rank
    phases = math.prod(g.strides)
    suits = element_bytes(conv.element) == 1 and conv.groups == 1 and max(g.dilations) == 1
    if not suits or phases == 1 or not isinstance(conv.channels, int):
        return conv
    image = Named.of(x, ["n", "c", *spatial("i", rank)])
    if phases * conv.channels > conv.vector or not worth_copying(conv, image):
        return conv
    filters = Named.of(w, ["n", "c", *spatial("i", rank)])
    for axis, (stride, taps) in enumerate(zip(g.strides, conv.taps, strict=True)):
        count, pixel, phase = ceil_div(taps, stride), f"i{axis}", f"p{axis}"
        length = conv.y[2 + axis] - 1 + count
        image = image.fit(pixel, length * stride, g.pads_before[axis])
        image = image.split(pixel, **{pixel: length, phase: stride})
        filters = filters.fit(pixel, count * stride).split(pixel, **{pixel: count, phase: stride})
    axes = {"n": ["n"], "c": [*spatial("p", rank), "c"]}
    axes |= {pixel: [pixel] for pixel in spatial("i", rank)}
    image, filters = (operand.group(**axes).fit("c", conv.vector) for operand in (image, filters))
    stored = image.order("n", *spatial("i", rank), "c").copied().order(*axes)
    ones, zeros = (1,) * rank, (0,) * rank
    return replace(
        conv,
        operands=(stored.value, filters.value),
        x=stored.view.shape,
        w=filters.view.shape,
        geometry=Geometry(ones, ones, zeros, zeros, 1),
    )


def unfolded_input(conv: Convolution, x: Named) -> Named:
    """The windows of x, from a copy if that pays. Its c and its last tap may then be padded."""
    pixels, positions, taps = (spatial(letter, conv.rank) for letter in "iot")
    windows = x.windows(pixels, conv.taps, conv.geometry)
    matrix = windows.group(n=["n"], g=["g"], pixels=positions, gemm_k=[*taps, "c"])
    if is_wide(conv, matrix, "gemm_k", "pixels") or not worth_copying(conv, x):
        return windows
    return _stem_windows(conv, x) or channels_last(conv, x, "c", "i").windows(
        pixels, conv.taps, conv.geometry
    )


def _stem_windows(conv: Convolution, x: Named) -> Named | None:
    """With few channels, a vector spans neighbouring taps. The copy holds that axis's padding."""
    g, pixels = conv.geometry, spatial("i", conv.rank)
    if not isinstance(conv.channels, int):
        return None
    channels = round_up(conv.channels, conv.vector // math.gcd(conv.vector, g.strides[-1]))
    taps = round_up(conv.taps[-1], conv.vector // math.gcd(conv.vector, channels))
    plain = conv.taps[-1] * round_up(conv.channels, conv.vector)
    if conv.groups > 1 or g.dilations[-1] > 1 or taps * channels >= plain:
        return None
    reach = (conv.y[-1] - 1) * g.strides[-1] + taps
    padded = x.fit("c", channels).fit(pixels[-1], reach, g.pads_before[-1])
    unpadded = replace(g, pads_before=(*g.pads_before[:-1], 0), pads_after=(*g.pads_after[:-1], 0))
    return (
        padded.order("n", *pixels, "g", "c")
        .copied()
        .windows(pixels, (*conv.taps[:-1], taps), unpadded)
    )


def wide_matrix(conv: Convolution, matrix: Named) -> Named:
    """Weights as (batch, rows, K), from a copy if that pays."""
    rows, gemm_k = matrix.names[1:]
    if matrix.is_constant or is_wide(conv, matrix, rows, gemm_k) or not worth_copying(conv, matrix):
        return matrix
    return matrix.copied()
