"""What the solvers and the cost model have to offer for a site."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Iterator
from dataclasses import asdict
from typing import TypeVar

from mlir import ir

from rockfuse.build.workers.protocol import Choice, Offer
from rockfuse.lowering import solvers
from rockfuse.lowering.analysis.gemm_problems import problem_of
from rockfuse.lowering.kernels.gemm.main_loops import config_space
from rockfuse.lowering.kernels.rnn.cell import Cell
from rockfuse.lowering.passes.apply_choices import TUNABLE
from rockfuse.lowering.passes.apply_solvers import apply_solvers
from rockfuse.lowering.passes.pack_weights import pack_weights
from rockfuse.lowering.passes.plan_recurrences import allowed_configs
from rockfuse.lowering.passes.split_k import may_split
from rockfuse.lowering.rewriting import main_of, ops_named, options_of
from rockfuse.lowering.solvers.problem import Convolution
from rockfuse.tiling.recurrence import RnnConfig
from rockfuse_dialects import attributes, rock
from rockfuse_dialects.rnn import Rnn

T = TypeVar("T")
# The model tells tiles apart less well than stages or splits, so no tile may crowd others out.
_PER_TILE = 3
# A solver whose estimate is more than this many times the best one's is not tried.
_MAX_SLOWDOWN = 2.5
_TURNS_OF_THE_FAVOURITE = 3


def candidates(module: ir.Operation) -> list[Choice]:
    """For a program of one site, in the order in which to try them."""
    (op,), options = ops_named(main_of(module), *TUNABLE), options_of(module)
    if rock.name_of(op) == "rock.rnn":
        configs = allowed_configs(op, Cell(Rnn.of(op)).problem, options)
        return [Choice("", asdict(config)) for config in _varied(configs, _kind_of_rnn)]
    if rock.name_of(op) == "rock.gemm":
        return list(_of_solver(module, ""))
    convolution = Convolution.of(op, options)
    ranked = solvers.ranked(convolution)
    limit = ranked[0].seconds(convolution) * _MAX_SLOWDOWN
    best, *others = (
        _of_solver(module, it.name) for it in ranked if it.seconds(convolution) <= limit
    )
    turns = itertools.zip_longest(*[best] * _TURNS_OF_THE_FAVOURITE, *others)
    return [choice for turn in turns for choice in turn if choice]


def offers(module: ir.Operation) -> dict[str, list[Offer]]:
    """Every solver's answer to each distinct convolution."""
    found = {}
    for op in ops_named(main_of(module), *rock.CONVOLUTIONS):
        convolution = Convolution.of(op, options_of(module))
        chosen = solvers.ranked(convolution)[0]
        found[str(convolution)] = [
            Offer(name, False, False, obstacle, None)
            if (obstacle := solver.obstacle(convolution))
            else Offer(
                name,
                True,
                solver is chosen,
                solver.drawback(convolution),
                solver.seconds(convolution),
            )
            for name, solver in solvers.SOLVERS.items()
        ]
    return found


def _of_solver(module: ir.Operation, solver: str) -> Iterator[Choice]:
    solved = ir.Module.parse(str(module))
    attributes.put(ops_named(main_of(solved.operation), *TUNABLE)[0], solver=solver)
    apply_solvers(solved.operation)
    pack_weights(solved.operation)
    gemms, options = ops_named(main_of(solved.operation), "rock.gemm"), options_of(module)
    if not gemms:
        return iter([Choice(solver, {})])
    problem = problem_of(gemms[0])
    splits = may_split(gemms[0], options)
    varied = _varied(
        config_space(options.chip).ranked(problem, split=splits, for_tuning=True),
        lambda config: (config.block_m, config.block_n),
    )
    return iter([Choice(solver, asdict(config), problem) for config in varied])


def _kind_of_rnn(config: RnnConfig) -> tuple[object, ...]:
    form = (config.strategy, config.polls, config.split_k, config.interleaved)
    return (*form, config.block_b, config.slices.bit_length())


def _varied(configs: Iterable[T], kind: Callable[[T], Hashable]) -> Iterator[T]:
    seen: Counter[Hashable] = Counter()
    for config in configs:
        seen[kind(config)] += 1
        if seen[kind(config)] <= _PER_TILE:
            yield config
