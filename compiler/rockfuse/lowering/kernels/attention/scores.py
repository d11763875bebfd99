"""From a tile of products to weights: the scale, the masks, the exponential and dropout."""

from __future__ import annotations

import math

from rockfuse.hardware.layouts import Layout
from rockfuse.lowering.emit.tiles import Tile, positions
from rockfuse.lowering.emit.values import Value, concat, fma, where
from rockfuse.lowering.kernels.attention.block import Block, Step
from rockfuse_dialects import index
from rockfuse_dialects.attention import HASH_ROUNDS, KEY_STEP
from rockfuse_dialects.attributes import element_of
from rockfuse_dialects.elements import element_bytes, is_float

LOG2_E = math.log2(math.e)


class Scores:
    """A weight is a power of how far a logit lies below a level, such as its row's maximum.

    If `fused`, a logit is the bare product and a level counts bits, so that one FMA scales and
    subtracts. Otherwise both are natural logarithms, and the subtraction comes first: that is exact
    for f32's sake, and survives a mask that holds the least float.
    """

    def __init__(self, block: Block, layout: Layout) -> None:
        self._block, self._layout, self._kernel = block, layout, block.kernel
        self._attention, self._mask = block.attention, block.operands.mask
        self._query_axis, self._key_axis = (1, 0) if block.holds_keys else (0, 1)
        additive = self._mask is not None and is_float(element_of(self._mask))
        is_narrow = element_bytes(element_of(block.operands.query)) < 4
        self.fused = is_narrow and not additive and self._attention.scale > 0

    def load_mask(self, step: Step) -> Tile | None:
        if self._mask is None:
            return None
        mask = self._block.of_scores(self._mask, step)
        if self._block.holds_keys:
            return mask.load(self._layout.transposed).transposed
        return mask.load(self._layout)

    def logits(self, products: Tile, mask: Tile | None, step: Step) -> Tile:
        """They are -inf where a query does not see a key."""
        scale, logits = self._attention.scale, products
        if mask is not None and is_float(mask.element):
            logits = logits.map(lambda x, added: fma(x, scale, added.astype("f32")), mask)
        elif not self.fused:
            logits = logits.map(lambda x: x * scale)
        if mask is not None and not is_float(mask.element):
            logits = logits.map(lambda x, seen: where(seen, x, -math.inf), mask)
        return self._without_hidden_keys(logits, step)

    def level_of(self, logit: Value) -> Value:
        return logit * (self._attention.scale * LOG2_E) if self.fused else logit

    def from_logarithm(self, logarithm: Value) -> Value:
        return logarithm * LOG2_E if self.fused else logarithm

    def to_logarithm(self, level: Value) -> Value:
        return level * math.log(2) if self.fused else level

    def weight(self, logit: Value, level: Value, remainder: Value | None = None) -> Value:
        if self.fused:
            return self._exp2(fma(logit, self._attention.scale * LOG2_E, -level))
        if remainder is None:
            return self.ratio(logit, level)
        return self._exp2(fma(logit - level, LOG2_E, remainder * -LOG2_E))

    def ratio(self, lower: Value, upper: Value) -> Value:
        """What turns weights below the `lower` level into those below the `upper`."""
        return self._exp2(lower - upper if self.fused else (lower - upper) * LOG2_E)

    def kept(self, seeds: Tile | None, step: Step) -> Tile | None:
        """Which weights dropout keeps, given each query's seed. None stands for all."""
        if seeds is None:
            return None

        def hashed(bits: Value, seed: Value) -> Value:
            bits += seed
            for shift, multiplier in HASH_ROUNDS:
                bits = (bits ^ bits.shift_right_unsigned(shift)) * multiplier
            return bits >= self._attention.threshold

        keys = self._positions(self._key_axis, step.key).map(lambda key: key * KEY_STEP)
        return keys.broadcast(self._layout).map(hashed, seeds)

    def _without_hidden_keys(self, logits: Tile, step: Step) -> Tile:
        """Those past the end, or past the diagonal. Most tiles have none, and skip this."""
        block, kernel, diagonal = self._block, self._kernel, self._attention.diagonal
        # Held keys past the end may stay, since they give only results that are not stored.
        limits = [index.constant(block.keys - 1)] * (not block.holds_keys)
        limits += [step.query + diagonal] * self._attention.causal
        last_key = step.key + (self._layout.shape[self._key_axis] - 1)
        all_seen = kernel.test(index.undecided(limit - last_key for limit in limits))
        if all_seen is None:
            return logits

        def masked() -> list[Value]:
            end = kernel.emit(index.constant(block.keys - 1), "i32")
            last = self._positions(self._query_axis, step.query + diagonal)
            last = last.map(
                lambda key: key.minimum(end) if self._attention.causal else key.like(end)
            )
            keys = self._positions(self._key_axis, step.key)
            seen = logits.map(lambda x, key, last: where(key <= last, x, -math.inf), keys, last)
            return list(seen.fragments)

        return logits.holding(kernel.choose_all(all_seen ^ 1, masked, logits.fragments))

    def _positions(self, axis: int, first: index.Index) -> Tile:
        return positions(self._kernel, self._layout.without(1 - axis), axis, first)

    def _exp2(self, x: Value) -> Value:
        return concat(list(map(self._kernel.intrinsics.quick_exp2, x.split(1))))


def only(kept: Tile | None, tile: Tile) -> Tile:
    return tile if kept is None else tile.map(lambda x, keeps: where(keeps, x, 0.0), kept)


def finite(level: Value) -> Value:
    """A level for a row that has seen no key, below which its weights are zero and not NaN."""
    return where(level.equals(-math.inf), 0.0, level)
