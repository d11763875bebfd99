"""Which way round a GEMM's tiles lie, and the order in which they are numbered."""

from __future__ import annotations

from dataclasses import dataclass

from rockfuse.lowering.analysis import access
from rockfuse.lowering.analysis.body import Body
from rockfuse.lowering.analysis.gemm_problems import covered_elements
from rockfuse.tiling.configs import GemmConfig
from rockfuse_dialects import attributes, rock
from rockfuse_dialects.attributes import shape_of
from rockfuse_dialects.elements import element_bytes
from rockfuse_dialects.sizes import Shape, Size, ceil_div, typical

# A shorter b may stay in LDS. Past this ratio, the other order was up to 11% faster on an H100.
_LONG_K, _LARGER = 2048, 1.5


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
    """Tiles that share rows of a run together, unless a long b is the larger operand."""
    assert body.gemm is not None
    at = access.axes(body.space)
    widest = max(body.writes(at), key=lambda write: element_bytes(write.element))
    batch_stride, m_stride, n_stride = map(widest.stride, at)
    swapped = 0 < m_stride < n_stride
    batch_inside_rows = 0 < batch_stride < max(m_stride, n_stride)
    if batch_inside_rows or attributes.get(body.gemm, "k_limits"):
        return GemmPlan(swapped, (1, 0, 2))
    a, b = list(body.gemm.operands)[:: -1 if swapped else 1]
    is_long = typical(shape_of(b)[2]) >= _LONG_K
    of_a, of_b = (covered_elements(rock.split_view(it)[1]) for it in (a, b))
    shares_b = is_long and of_b > _LARGER * of_a
    return GemmPlan(swapped, (0, 2, 1) if shares_b else (0, 1, 2))
