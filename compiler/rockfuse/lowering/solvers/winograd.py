"""Winograd's minimal filtering (Lavin and Gray, 2015), at the points 0, 1, -1 and infinity."""

from __future__ import annotations

import functools

import numpy as np

from rockfuse.lowering.named import spatial
from rockfuse.lowering.solvers.problem import Convolution
from rockfuse.lowering.solvers.transformed import Basis, Table, Transformed
from rockfuse_runtime.dtypes import Array

_POINTS = (0, 1, -1)


def _evaluation(coefficients: int) -> Array:
    """From a polynomial's coefficients to its values. At infinity, that is the leading one."""
    return np.vstack([np.vander(_POINTS, coefficients, increasing=True), np.eye(coefficients)[-1]])


def _on_each_axis(matrix: Array, rank: int) -> Array:
    rows, columns = matrix.shape
    return functools.reduce(np.kron, [matrix] * rank).reshape((rows,) * rank + (columns,) * rank)


class _Winograd(Transformed):
    """A correlation is the transpose of a product of polynomials, which four values determine."""

    outputs: int
    taps: int
    for_weights = False

    def obstacle(self, convolution: Convolution) -> str:
        if convolution.is_backward_weight != self.for_weights:
            return (
                "is for the weights' gradient"
                if self.for_weights
                else "is not for the weights' gradient"
            )
        return super().obstacle(convolution) or (
            "needs 1 or 2 spatial axes" if convolution.rank > 2 else ""
        )

    def basis(self, conv: Convolution) -> Basis:
        points = spatial("f", conv.rank)
        interpolation = np.linalg.inv(_evaluation(len(_POINTS) + 1))

        def table(matrix: Array, makes: str, takes: str) -> list[Table]:
            return [
                Table(
                    _on_each_axis(matrix, conv.rank),
                    spatial(makes, conv.rank),
                    spatial(takes, conv.rank),
                )
            ]

        return Basis(
            self.outputs,
            self.taps,
            points,
            of_tile=table(interpolation.T, "f", "e"),
            of_filter=table(_evaluation(self.taps), "f", "t"),
            back=table(_evaluation(self.outputs).T, "u", "f"),
        )


class Winograd2x3(_Winograd):
    name, outputs, taps = "winograd_f2x3", 2, 3


class Winograd3x2(_Winograd):
    name, outputs, taps = "winograd_f3x2", 3, 2


class WinogradMultipass(_Winograd):
    name, outputs, taps, for_weights = "winograd_multipass", 3, 2, True
