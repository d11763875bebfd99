"""Convolution by Fourier transforms of overlapping tiles, one axis after the other."""

from __future__ import annotations

import numpy as np

from rockfuse.lowering.solvers.problem import Convolution
from rockfuse.lowering.solvers.transformed import Basis, Table, Transformed
from rockfuse_runtime.dtypes import Array

_SIDE = 16


def _parts(values: Array) -> Array:
    return np.stack([values.real, values.imag])


def _on_parts(matrix: Array) -> Array:
    """A complex matrix as a real one, with axes (part, row, part, column)."""
    return _parts(np.stack([matrix, 1j * matrix], 1))


class Fft(Transformed):
    name = "fft"

    def obstacle(self, convolution: Convolution) -> str:
        return super().obstacle(convolution) or (
            "needs 2 spatial axes" if convolution.rank != 2 else ""
        )

    def basis(self, conv: Convolution) -> Basis:
        if conv.is_backward_weight:
            taps = _SIDE + 1 - min(max(conv.taps), _SIDE // 2)
        else:
            taps = min(max(conv.taps), _SIDE // 2)
        outputs, waves = _SIDE + 1 - taps, np.fft.fft(np.eye(_SIDE))
        # Real values need only half of one axis's frequencies. The way back counts the rest twice.
        half = waves[: _SIDE // 2 + 1]
        counted = np.array([1, *[2] * (_SIDE // 2 - 1), 1]) / _SIDE**2
        back_across = (half.conj().T * counted)[:outputs]
        # A correlation multiplies by the filter's conjugate: U * z, for z of 1 and of i.
        down = waves[:, :taps].conj()
        return Basis(
            outputs,
            taps,
            ["f0", "f1"],
            of_tile=[
                Table(_parts(half), ["y", "f1"], ["e1"]),
                Table(_on_parts(waves), ["z", "f0"], ["y", "e0"]),
            ],
            of_filter=[
                Table(_parts(half[:, :taps].conj()), ["y", "f1"], ["t1"]),
                Table(
                    np.stack([_on_parts(down), _on_parts(1j * down)]),
                    ["z", "part", "f0"],
                    ["y", "t0"],
                ),
            ],
            back=[
                Table(_on_parts(waves.conj()[:outputs]), ["y", "u0"], ["part", "f0"]),
                Table(_on_parts(back_across)[0], ["u1"], ["y", "f1"]),
            ],
        )
