"""Connectionist temporal classification (Graves et al., 2006).

A target of n labels has 2n + 1 states: the labels, with a blank before and after each. An alignment
is a path through them, and the `trellis` primitive adds up the paths that arrive at each state and
step. Run on the flipped problem, it adds up those that leave.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

from rockfuse.graph.operation import is_integer, operation, require_at_most, tensor
from rockfuse.graph.ops.arithmetic import where
from rockfuse.graph.ops.indexing import integers, take_rows
from rockfuse.graph.ops.losses import reduced, reduction_of
from rockfuse.graph.ops.scans import cumsum
from rockfuse.graph.primitives import (
    agree,
    agree_along,
    elementwise,
    emit,
    gather_rows,
    in_float32,
    iota,
    is_real,
    scatter_rows,
    widen,
)
from rockfuse.graph.tensor import Tensor
from rockfuse_dialects.sizes import minimum
from rockfuse_runtime import Error, dtypes

Lengths = Tensor | Sequence[int] | int


@operation
@in_float32
def ctc_loss(
    log_probs: Tensor,
    targets: Tensor,
    input_lengths: Lengths,
    target_lengths: Lengths,
    blank: int = 0,
    reduction: str = "mean",
    zero_infinity: bool = False,
) -> Tensor:
    """`log_probs` is (steps, batch, classes). `targets` is (batch, labels), or all in one row.

    As in PyTorch, the gradient is that of the loss of a `log_softmax` of normalised `log_probs`.
    """
    kind, graph = reduction_of(None, None, reduction), tensor("log_probs", log_probs).graph
    frames, labels = (
        it if isinstance(it, Tensor) else graph.constant(it)
        for it in (input_lengths, target_lengths)
    )
    unbatched = log_probs.ndim == 2
    x = log_probs[:, None] if unbatched else log_probs
    paths = Alignments.of(x, targets, frames, labels, blank)
    graph.limit(frames, x.shape[0])
    graph.limit(labels, targets.shape[-1])

    arrivals = paths.arrivals()
    losses = paths.losses(arrivals)
    slopes = paths.gradient(arrivals, losses, zero_infinity)
    kept = where(losses == math.inf, 0, losses) if zero_infinity else losses
    kept = kept[None, :, None]
    losses = emit("derived", [x, slopes, kept], kept.shape, kept.dtype)[0, :, 0]
    if kind == "mean":
        losses = losses / labels.flatten().clamp(min=1)
    return reduced(losses[0] if unbatched else losses, None, None, kind)


@dataclass(frozen=True)
class Alignments:
    """Tensors are (batch, steps, states), or broadcast to that, but for `log_probs`."""

    log_probs: Tensor
    # Each state's class, as (batch, states).
    classes: Tensor
    last_state: Tensor
    # Whether a step is within the sample's length. Past it, a path waits in the last state.
    running: Tensor
    # Whether a sample's lengths fit its tensors, as (batch,).
    is_valid: Tensor

    @staticmethod
    def of(
        log_probs: Tensor, targets: Tensor, frames: Tensor, labels: Tensor, blank: int
    ) -> Alignments:
        if not is_real(log_probs) or log_probs.ndim != 3:
            raise Error(f"log_probs must be floats (steps, batch, classes), not {log_probs.type}")
        steps, batch, count = log_probs.shape
        require_at_most(log_probs, 1, steps, "log_probs must have a step")
        complaint = f"blank must be one of the {count} classes, not {blank!r}"
        if not is_integer(blank) or blank < 0:
            raise Error(complaint)
        require_at_most(log_probs, blank + 1, count, complaint)
        frames, labels = (
            agree(integers(name, it).flatten(), (batch,), f"{name} must have {batch} entries")
            for name, it in (("input_lengths", frames), ("target_lengths", labels))
        )
        if integers("targets", targets).ndim not in (1, 2):
            raise Error(f"targets must be (batch, labels) or one row, not {targets.shape}")

        room = targets.shape[-1]
        # In one row the longest is not known, but one with more labels than steps has no path.
        states = iota(targets, 2 * (room if targets.ndim == 2 else minimum(room, steps)) + 1)
        numbers = elementwise("shift_right", states, 1)
        ends = labels if targets.ndim == 2 else cumsum(labels, 0)
        if targets.ndim == 2:  # each label twice, as a view
            rows = agree_along(targets, {0: batch}, f"targets must have {batch} rows")
            named = rows.pad((0, 1))[..., None].expand(batch, room + 1, 2).flatten(1)
            named = named[:, : 2 * room + 1]
        else:
            named = take_rows(targets, (ends - labels)[:, None] + numbers)
        is_label = ((states & 1) == 1) & (numbers < labels[:, None])
        return Alignments(
            widen(log_probs),
            where(is_label, named, blank),
            2 * labels[:, None, None],
            iota(frames, steps)[:, None] < frames[:, None, None],
            (frames >= 0) & (frames <= steps) & (labels >= 0) & (ends <= room),
        )

    def arrivals(self) -> Tensor:
        """The log-probability of all paths to each state, without its own emission."""
        start = (self._states == 0).expand(self.classes.shape)
        return _trellis(self._emissions, self.classes, start)

    def losses(self, arrivals: Tensor) -> Tensor:
        distance = self.last_state - self._states
        last = (arrivals + self._emissions)[:, -1:]
        totals = where((distance >= 0) & (distance <= 1), last, -math.inf).logsumexp((1, 2))
        return where(self.is_valid, -totals, math.nan)

    def gradient(self, arrivals: Tensor, losses: Tensor, zero_infinity: bool) -> Tensor:
        """Of each sample's loss, in the shape of `log_probs`."""
        emissions, start = self._emissions, self._states == self.last_state[:, 0]
        departures = _trellis(emissions.flip((1, 2)), self.classes.flip(1), start.flip(1))
        arrivals, losses = agree(arrivals, emissions.shape), losses[:, None, None]
        shares = (arrivals + emissions + departures.flip((1, 2)) + losses).exp()
        by_class = scatter_rows(shares.transpose(1, 2), self.classes, self.log_probs.shape[2])
        slopes = self.log_probs.transpose(0, 1).exp() - by_class.transpose(1, 2)
        slopes = where(losses < math.inf, slopes, math.nan)
        counts = self.running & (losses != math.inf) if zero_infinity else self.running
        return where(counts, slopes, 0).transpose(0, 1)

    @property
    def _states(self) -> Tensor:
        return iota(self.classes, self.classes.shape[1])

    @property
    def _emissions(self) -> Tensor:
        picked = gather_rows(self.log_probs.permute(1, 2, 0), self.classes).transpose(1, 2)
        reachable = where(
            self.running, self._states <= self.last_state, self._states == self.last_state
        )
        return where(reachable, where(self.running, picked, 0), -math.inf)


def _trellis(emissions: Tensor, classes: Tensor, start: Tensor) -> Tensor:
    """A path may skip the blank between two labels that differ."""
    skips = classes != classes.pad((2, 0))[:, : classes.shape[1]]
    logs = where(start, 0.0, -math.inf)
    return emit("trellis", [emissions, skips, logs], emissions.shape, dtypes.FLOAT32)
