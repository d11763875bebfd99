"""Picks each rnn's strategy, orders its weights by workgroup, and gives it scratch memory."""

from __future__ import annotations

from mlir import ir

from rockfuse.build.options import Options
from rockfuse.hardware.chips import Chip
from rockfuse.hardware.memory import ACCESS_BYTES
from rockfuse.lowering.kernels.gemm.main_loops import config_space
from rockfuse.lowering.kernels.rnn.cell import Cell
from rockfuse.lowering.named import Named
from rockfuse.lowering.rewriting import (
    before,
    canonicalize,
    main_of,
    ops_named,
    options_of,
    replace_results,
)
from rockfuse.tiling import recurrence_cost
from rockfuse.tiling.recurrence import (
    COUNTER_STRIDE,
    PLAIN_SLOTS,
    RING_SLOTS,
    RnnConfig,
    RnnProblem,
    Share,
    streams_weights,
)
from rockfuse_dialects import attributes, rock
from rockfuse_dialects.attributes import element_of
from rockfuse_dialects.rnn import Rnn
from rockfuse_dialects.sizes import Shape, bound, ceil_div
from rockfuse_runtime import Error

# Marks a grid rnn whose user did not insist on that strategy.
MAY_STEP = "may_step"


def plan_recurrences(module: ir.Operation) -> None:
    main, options = main_of(module), options_of(module)
    for op in ops_named(main, "rock.rnn"):
        if "config" in op.attributes:
            continue
        rnn = Rnn.of(op)
        cell, element = Cell(rnn), element_of(rnn.weights[0])
        config = choose_config(op, cell.problem, options)
        weights, shares = list(rnn.weights), Share.all_of(cell.problem, config, options.chip)
        streams = streams_weights(cell.problem, config, options.chip)
        with before(op):
            for number, share in zip(rnn.weight_order, shares, strict=True):
                weights[number] = _laid_out(weights[number], share, streams=streams)
            scratch = scratch_for(cell, config, element, options.chip)
            planned = rnn.rebuilt(weights=weights, scratch=scratch).op
        attributes.put(
            planned,
            reuses=attributes.get(op, "reuses", ()),
            fp16_alt=attributes.get(op, "fp16_alt", False),
            precision=element,
            config=config,
            solver=f"rnn_{config.strategy}",
        )
        for name in {"strategy", "tiles"} & set(planned.attributes):
            del planned.attributes[name]
        if config.strategy == "grid" and attributes.get(op, "strategy", "auto") == "auto":
            attributes.put(planned, **{MAY_STEP: True})
        replace_results(op, planned.results)
    canonicalize(main)


def choose_config(op: ir.OpView, problem: RnnProblem, options: Options) -> RnnConfig:
    allowed, tuned = allowed_configs(op, problem, options), tuned_config(op)
    return tuned if tuned and tuned in allowed else allowed[0]


def configs_to_compare(
    op: ir.OpView, fused: RnnProblem, apart: RnnProblem, options: Options
) -> tuple[RnnConfig, RnnConfig] | None:
    """The config with a fusion and the one without, if it fits. What tuning has measured stays."""
    fitting = fitting_configs(op, fused, options)
    if not fitting:
        return None
    without = choose_config(op, apart, options)
    if without != tuned_config(op):
        return fitting[0], without
    return (without, without) if without in fitting else None


def tuned_config(op: ir.OpView) -> RnnConfig | None:
    return RnnConfig.stored(attributes.get(op, "tiles", {}))


def fitting_configs(op: ir.OpView, problem: RnnProblem, options: Options) -> list[RnnConfig]:
    """Those of the user's strategy, from the fastest."""
    strategy = attributes.get(op, "strategy", "auto")
    ranked = recurrence_cost.ranked(problem, config_space(options.chip))
    forced = [*options.rnn_config, *[("strategy", strategy)] * (strategy != "auto")]
    return [it for it in ranked if all(getattr(it, field) == value for field, value in forced)]


def allowed_configs(op: ir.OpView, problem: RnnProblem, options: Options) -> list[RnnConfig]:
    if allowed := fitting_configs(op, problem, options):
        return allowed
    strategy = attributes.get(op, "strategy")
    if options.rnn_config:
        raise Error(f"no config of a recurrent layer has {dict(options.rnn_config)}")
    raise Error(
        f"strategy={strategy!r} does not fit a layer of {problem.products[0].units} units with a "
        f"batch of {problem.batch} on {options.target}; leave it at 'auto'"
    )


def _laid_out(weights: ir.Value, share: Share, *, streams: bool) -> ir.Value:
    product = share.product
    named = Named.of(weights, ["direction", "gate", "unit", "vector_gate", "vector_unit"])
    named = named.fit("vector_unit", product.k // product.vector_gates).group(
        direction=["direction"], gate=["gate"], unit=["unit"], k=["vector_gate", "vector_unit"]
    )
    named = by_slice(named, share)
    if streams:
        return _by_fragment(named, share).value
    wide = named.width("k") * share.element_bytes == ACCESS_BYTES
    return (named if wide and not named.is_constant else named.copied()).value


def _by_fragment(weights: Named, share: Share) -> Named:
    """The same weights, stored so that a wave's load of a fragment takes whole cache lines."""
    k, slab_k, n = bound(weights.size("k")), share.instruction.slab_k, share.instruction.n
    slabs = ceil_div(k, slab_k)
    named = weights.fit("k", slabs * slab_k).split("k", slab=slabs, k=slab_k)
    named = named.split("row", tile=weights.size("row") // n, row=n)
    named = named.order("direction", "tile", "slab", "row", "k").copied()
    return named.group(direction=["direction"], row=["tile", "row"], k=["slab", "k"]).crop("k", k)


def by_slice(weights: Named, share: Share) -> Named:
    """(direction, row, k), where each team's rows are its units of every gate."""
    slices, units = share.teams, share.units
    named = weights.fit("unit", slices * units).split("unit", slice=slices, unit=units)
    named = named.group(direction=["direction"], slice=["slice"], row=["gate", "unit"], k=["k"])
    return named.fit("row", share.rows).group(
        direction=["direction"], row=["slice", "row"], k=["k"]
    )


def by_gate(weights: ir.Value, share: Share) -> Named:
    """Undoes `by_slice`, and gives (direction, gate, unit, k)."""
    gates, units = share.product.gates, share.units
    named = Named.of(weights, ["direction", "row", "k"])
    named = named.split("row", slice=share.teams, row=share.rows)
    named = named.crop("row", gates * units).split("row", gate=gates, unit=units)
    return named.group(direction=["direction"], gate=["gate"], unit=["slice", "unit"], k=["k"])


def scratch_for(cell: Cell, config: RnnConfig, element: str, chip: Chip) -> list[ir.Value]:
    """Room for each product's vector; then barriers' counters, or what outlasts a launch."""
    if config.strategy == "batch":
        return []
    problem, (blocks, directions, slices) = cell.problem, cell.grid(config)
    shares, sets = Share.all_of(problem, config, chip), blocks * directions
    shapes: list[tuple[Shape, str]]
    if config.strategy == "grid":
        slots = RING_SLOTS if config.polls else PLAIN_SLOTS
        shapes = [((sets, slots, share.vector_slot), element) for share in shares]
    else:
        front = (2 * directions, blocks * config.block_b)
        shapes = [((*front, product.k), element) for product in problem.products]
    if config.split_k > 1:
        slots = RING_SLOTS if config.strategy == "grid" else PLAIN_SLOTS
        shapes.append(((sets, slots, shares[0].mail_slot), "f32"))
    vectors = [rock.create("rock.alloc", [], *signature) for signature in shapes]
    if config.strategy == "grid":
        # A grid runs only if all of it is resident, however large the batch's bound is.
        resident = chip.compute_units * chip.simds_per_unit * chip.max_waves_per_simd
        counters = (min(bound(sets), resident), COUNTER_STRIDE)
        return [*vectors, rock.create("rock.alloc", [], counters, "i64", signals=True)]
    held = (blocks * directions * slices, max(cell.held_floats(config), 1), config.threads)
    return [*vectors, rock.create("rock.alloc", [], held, "f32")]
