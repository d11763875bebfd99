"""Every direction of every convolution as one GEMM over views."""

from __future__ import annotations

import itertools
import math

from mlir import ir

from rockfuse.hardware.chips import ON_VECTOR_UNIT
from rockfuse.hardware.memory import ACCESS_BYTES
from rockfuse.lowering.analysis import rebasing
from rockfuse.lowering.kernels.gemm.main_loops import config_space
from rockfuse.lowering.named import Named, spatial
from rockfuse.lowering.solvers import operands, phases, repacking
from rockfuse.lowering.solvers.problem import Convolution, Solver
from rockfuse.tiling import cost
from rockfuse_dialects import rock
from rockfuse_dialects.elements import element_bytes
from rockfuse_dialects.sizes import bound, is_open, known_divisor, volume

# A tile narrower than this takes about as long as one of this width.
_EFFICIENT_COLUMNS = 64
_SAMPLES_PER_RUN = 32
# A group's channels that fill less of a cache line are slower to load, by up to this share on
# an H100. Less than a sector takes as long as a whole one.
_LINE_BYTES, _SECTOR_BYTES, _SHORT_RUN_PENALTY = 128, 32, 0.25


class ImplicitGemm(Solver):
    name = "implicit_gemm"

    def precision(self, conv: Convolution) -> str:
        return conv.options.precision(conv.element)

    def obstacle(self, convolution: Convolution) -> str:
        chip = convolution.options.chip
        if chip.instructions[self.precision(convolution)].is_matrix:
            return ""
        return f"needs a matrix instruction for {convolution.element}, and {chip.name} has none"

    def seconds(self, convolution: Convolution) -> float:
        problem, chip = convolution.as_gemm(self.precision(convolution)), convolution.options.chip
        seconds = config_space(chip).best_seconds(problem, split=True)
        if convolution.groups > 1:
            run_bytes = min(convolution.widths) * element_bytes(convolution.element)
            seconds *= 1 + _SHORT_RUN_PENALTY * max(1 - run_bytes / _LINE_BYTES, 0)
            seconds *= max(_SECTOR_BYTES / max(run_bytes, ACCESS_BYTES), 1)
        return max(seconds, cost.memory_seconds(convolution.nbytes, chip))

    def forward(self, convolution: Convolution) -> ir.Value:
        """y[g, (n, o), k] = sum over (t, c) of x[g, (n, o), (t, c)] * w[g, k, (t, c)]"""
        conv = repacking.space_to_depth(convolution)
        x, w = conv.operands
        positions, gemm_k = spatial("o", conv.rank), [*spatial("t", conv.rank), "c"]
        windows = repacking.unfolded_input(conv, operands.input_of(conv, x))
        weights = operands.weights_of(conv, w)
        for name in gemm_k:
            weights = weights.fit(name, windows.size(name))
        a = windows.group(batch=["g"], rows=["n", *positions], gemm_k=gemm_k)
        b = repacking.wide_matrix(conv, weights.group(batch=["g"], rows=["k"], gemm_k=gemm_k))
        y = self._gemm(conv, a, b, ["g", "pixels", "k"])
        sizes = dict(zip(positions, conv.y[2:], strict=True))
        return operands.as_output(conv, y.split("pixels", n=conv.y[0], **sizes))

    def backward_weight(self, convolution: Convolution) -> ir.Value:
        """dw[g, k, (t, c)] = sum over (n, o) of dy[g, k, (n, o)] * x[g, (t, c), (n, o)]"""
        conv, (dy, x) = convolution, convolution.operands
        pixels, columns = ["n", *spatial("o", conv.rank)], [*spatial("t", conv.rank), "c"]
        windows = repacking.unfolded_input(conv, operands.input_of(conv, x))
        gradient = self._gradient(conv, dy, may_run_along_pixels=True)
        if run := self._samples_per_run(conv, windows):
            split = {"n": conv.x[0] // run, "sample": run}
            gradient, windows = gradient.split("n", **split), windows.split("n", **split)
            pixels.append("sample")
        a = gradient.group(batch=["g"], rows=["k"], gemm_k=pixels)
        b = windows.group(batch=["g"], rows=columns, gemm_k=pixels)
        dw = self._gemm(conv, a, b, ["g", "k", "columns"])
        dw = dw.split("columns", **{name: windows.size(name) for name in columns})
        for name, size in zip(
            ["k", *columns], [conv.filters, *conv.taps, conv.channels], strict=True
        ):
            dw = dw.crop(name, size)
        return operands.as_weights(conv, dw)

    def _samples_per_run(self, conv: Convolution, windows: Named) -> int:
        """A thread that transposes a tile takes a run of K. If that run is one pixel of
        several samples, it has one position to work out and one padding test."""
        staged = not conv.options.chip.instructions[self.precision(conv)].reads_lds
        plain = conv.x[2:] == conv.y[2:] and math.prod(conv.taps) == 1
        if not staged or plain or windows.width("c") == 1:
            return 0
        run = math.gcd(known_divisor(conv.x[0]), _SAMPLES_PER_RUN)
        sample_bytes = max(volume(conv.x[1:]), volume(conv.y[1:])) * element_bytes(conv.element)
        # Past 2 GiB, the lanes of a wave must stay near one another.
        too_far = min(bound(conv.x[0]), 2 * run) * sample_bytes >= rebasing.REACH
        return 0 if too_far or (run == 1 and is_open(conv.x[0])) else run

    def backward_data(self, convolution: Convolution) -> ir.Value:
        conv, axes = convolution, phases.phases_of(convolution)
        channels, _ = conv.widths
        stacked = max(math.prod(conv.geometry.strides) * channels, _EFFICIENT_COLUMNS)
        stacked *= math.prod(axis.slots for axis in axes)
        by_phases = max(channels, _EFFICIENT_COLUMNS) * math.prod(conv.taps)
        if stacked <= by_phases or is_open(conv.filters):
            return phases.as_one_convolution(conv, self.forward)
        return self._by_phases(conv, axes)

    def _by_phases(self, conv: Convolution, axes: list[phases.AxisPhases]) -> ir.Value:
        """dx[(g, p), (n, o), c] = sum over (j, k) of dy[.., (n, o), (j, k)] * w[.., c, (j, k)]

        j counts the taps of phase p, and each phase's sum stops after its own.
        """
        positions, taps = spatial("o", conv.rank), spatial("t", conv.rank)
        slots_of, taps_of = _tables(conv, axes)
        dy = self._gradient(conv, conv.operands[0], may_run_along_pixels=False)
        filters, longest = bound(dy.size("k")), max(map(len, taps_of))

        def by_phase(operand: Named, rows: list[str], tables: list[list[int]]) -> Named:
            operand = operand.group(g=["g"], rows=rows, taps=taps, k=["k"])
            table = [at for own in tables for at in [*own, *[0] * longest][:longest]]
            operand = operand.take("taps", table).split("taps", p=len(tables), j=longest)
            return operand.group(batch=["g", "p"], rows=["rows"], gemm_k=["j", "k"])

        windows = dy.windows(
            positions, [axis.slots for axis in axes], phases.geometry_over_dy(conv, axes)
        )
        weights = operands.weights_of(conv, conv.operands[1]).fit("k", filters)
        if not repacking.is_wide(conv, weights, "c", "k") and repacking.worth_copying(
            conv, weights
        ):
            weights = weights.order("g", "c", *taps, "k").copied()
        a, b = by_phase(windows, ["n", *positions], slots_of), by_phase(weights, ["c"], taps_of)
        k_limits = [len(own) * filters for own in taps_of] * conv.groups
        dx = self._gemm(conv, a, b, ["batch", "pixels", "c"], k_limits)
        counts = dict(zip(spatial("p", conv.rank), conv.geometry.strides, strict=True))
        lengths = {name: axis.length for name, axis in zip(positions, axes, strict=True)}
        dx = dx.split("batch", g=conv.groups, **counts).split("pixels", n=conv.x[0], **lengths)
        return phases.interleave(conv, dx)

    def _gradient(self, conv: Convolution, dy: ir.Value, *, may_run_along_pixels: bool) -> Named:
        """dy, from a copy if that pays. Its k may then be padded."""
        gradient = operands.output_of(conv, dy)
        flat = gradient.group(n=["n"], g=["g"], k=["k"], pixels=spatial("o", conv.rank))
        axes = ["k", "pixels"] if may_run_along_pixels else ["k"]
        if repacking.is_wide(conv, flat, *axes) or not repacking.worth_copying(conv, gradient):
            return gradient
        return repacking.channels_last(conv, gradient, "k", "o")

    def _gemm(
        self,
        conv: Convolution,
        a: Named,
        b: Named,
        names: list[str],
        k_limits: list[int] | None = None,
    ) -> Named:
        settings = {
            "solver": self.name,
            "precision": self.precision(conv),
            "k_limits": k_limits,
            **conv.inherited,
        }
        return Named.of(rock.gemm(a.value, b.value, conv.result_element, **settings), names)


class ImplicitGemmFma(ImplicitGemm):
    name = "implicit_gemm_fma"

    def precision(self, conv: Convolution) -> str:
        return conv.element + ON_VECTOR_UNIT

    def obstacle(self, convolution: Convolution) -> str:
        return ""

    def drawback(self, convolution: Convolution) -> str:
        return "" if ImplicitGemm().obstacle(convolution) else "is slower than matrix instructions"


def _tables(
    conv: Convolution, axes: list[phases.AxisPhases]
) -> tuple[list[list[int]], list[list[int]]]:
    """For each phase, the flat numbers of its slots in dy's window, and of its taps in w."""
    slots_of, taps_of = [], []
    for rows in itertools.product(*(axis.taps for axis in axes)):
        slots, taps = [0], [0]
        for row, count in zip(rows, conv.taps, strict=True):
            used = [(slot, tap) for slot, tap in enumerate(row) if tap is not None]
            slots = [outer * len(row) + slot for outer in slots for slot, _ in used]
            taps = [outer * count + tap for outer in taps for _, tap in used]
        slots_of.append(slots)
        taps_of.append(taps)
    return slots_of, taps_of
