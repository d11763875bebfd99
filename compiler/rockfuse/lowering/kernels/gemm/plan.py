"""Which way round a GEMM's tiles lie, and the order in which they are numbered."""

from __future__ import annotations

from dataclasses import dataclass

from rockfuse.lowering.analysis import access
from rockfuse.lowering.analysis.body import Body
from rockfuse.tiling.configs import GemmConfig
from rockfuse_dialects import attributes
from rockfuse_dialects.elements import element_bytes
from rockfuse_dialects.sizes import Shape, Size, ceil_div


@dataclass(frozen=True)
class GemmPlan:
    """If `swapped`, a and b change places, so that results are always contiguous along n.

    `order` lists the axes (0 for g, 1 for m, 2 for n) as workgroups count them, slowest first.
    """

    swapped: bool
    order: tuple[int, ...]

    def oriented(self, space: Shape) -> Shape:
        return (space[0], space[2], space[1]) if self.swapped else space

    def grid(self, space: Shape, config: GemmConfig) -> list[Size]:
        """The tiles along each axis, in that order."""
        oriented, blocks = self.oriented(space), (1, config.block_m, config.block_n)
        return [ceil_div(oriented[axis], blocks[axis]) for axis in self.order]


def plan_of(body: Body) -> GemmPlan:
    """Tiles that share rows of a run together."""
    at = access.axes(body.space)
    widest = max(body.writes(at), key=lambda write: element_bytes(write.element))
    batch_stride, m_stride, n_stride = map(widest.stride, at)
    swapped = 0 < m_stride < n_stride
    batch_inside_rows = 0 < batch_stride < max(m_stride, n_stride)
    order = (1, 0, 2) if batch_inside_rows or attributes.get(body.gemm, "k_limits") else (0, 1, 2)
    return GemmPlan(swapped, order)
