"""Chooses where a persistent rnn keeps its weights. Its config is older: it shaped the weights."""

from __future__ import annotations

from dataclasses import astuple, replace

from rockfuse.build.options import Options
from rockfuse.lowering.analysis.body import Body
from rockfuse.lowering.kernels.gemm.main_loops import config_space
from rockfuse.lowering.kernels.rnn.cell import Cell
from rockfuse.tiling.configs import GemmConfig
from rockfuse.tiling.recurrence import RnnConfig, weight_placements
from rockfuse_dialects import attributes
from rockfuse_dialects.rnn import Rnn


def schedule(body: Body, options: Options, spill_retries: int) -> None:
    problem, config = (
        Cell(Rnn.of(body.rnn)).problem,
        RnnConfig(**attributes.get(body.rnn, "config")),
    )
    if config.strategy != "step":
        placements = weight_placements(problem, config, options.chip, spill_retries)
        attributes.put(body.function, weight_placements=placements)
    elif spill_retries:  # a shorter K needs fewer registers, and is all that the weights allow
        tiles, space = GemmConfig(*config.gemm), config_space(options.chip)
        for _ in range(spill_retries):
            shorter = replace(tiles, block_k=tiles.block_k // 2)
            tiles = shorter if space.has_room_for(shorter, problem.precision) else tiles
        attributes.put(body.rnn, config=replace(config, gemm=astuple(tiles)))
