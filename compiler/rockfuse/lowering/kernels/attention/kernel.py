"""The launch of an attention, in any direction."""

from __future__ import annotations

from rockfuse.hardware.chips import Chip
from rockfuse.lowering.analysis.body import Body
from rockfuse.lowering.emit.chiplets import order_for_chiplets
from rockfuse.lowering.emit.kernel import KernelBuilder
from rockfuse.lowering.kernels.attention import backward, forward
from rockfuse.lowering.kernels.attention.block import Block, grid_of
from rockfuse.lowering.kernels.attention.schedule import problem_of
from rockfuse.lowering.kernels.launch import Buffers, Launch
from rockfuse.tiling.attention import AttentionConfig, occupancy
from rockfuse_dialects import attributes, rock
from rockfuse_dialects.sizes import product

_SHOWN = ("rows", "columns", "waves", "slices", "stages")
_DIRECTIONS = {
    "forward": forward.emit,
    "query": backward.emit_query,
    "key_value": backward.emit_key_value,
}


def launch(body: Body, chip: Chip) -> Launch:
    config = AttentionConfig(**attributes.get(body.function, "config"))
    instruction = chip.instructions[attributes.get(body.attention, "precision")]

    def emit(kernel: KernelBuilder, buffers: Buffers) -> None:
        # A causal grid has its heavy blocks first, which would all fall to one chiplet.
        if not rock.attention_of(body.attention)[0].causal:
            order_for_chiplets(kernel, product(grid))
        block = Block(kernel, buffers, body, config, instruction)
        _DIRECTIONS[attributes.get(body.attention, "direction")](block)

    shown = {name: getattr(config, name) for name in _SHOWN}
    together = occupancy(problem_of(body.attention), config, chip)
    grid = grid_of(body.attention, config)
    return Launch(config.threads(instruction), grid, shown, emit, occupancy=together)
