"""The products of a grid that polls its vectors."""

from __future__ import annotations

from functools import partial

from rockfuse.lowering.emit.ring import Arrival
from rockfuse.lowering.emit.tiles import Tile
from rockfuse.lowering.emit.values import Value
from rockfuse.lowering.kernels.rnn.products import Stationary
from rockfuse.lowering.kernels.rnn.sums import Accumulators
from rockfuse.lowering.kernels.rnn.vectors import InRing
from rockfuse_dialects.index import Index


class Polling(Stationary):
    """A short vector is polled whole. Of a long one, a wave polls one element of each writer.

    It then multiplies as it loads, and starts over if something was still missing.
    """

    vector: InRing
    _arrival: Arrival | None = None

    def _add_product(self, step: Index, sums: Accumulators) -> Accumulators:
        multiply = self._after_arrival if self._share.polls_whole_vector else self._on_trust
        return multiply(step, sums)

    def _after_arrival(self, step: Index, sums: Accumulators) -> Accumulators:
        vector, layout, slabs = self.vector, self._tiled.a, self._slab_order()

        def read() -> list[Tile]:
            starts = map(self._start_of, slabs)
            return [vector.load(step, sample, k, layout) for k in starts for sample in sums]

        zeros = Tile.full(self._group.kernel, layout, 0, vector.ring.element)
        arrived = iter(vector.ring.wait_for(read, [zeros] * (len(slabs) * len(sums))))
        return self._accumulate(lambda sample, k: next(arrived), sums)

    def _on_trust(self, step: Index, sums: Accumulators) -> Accumulators:
        vector = self.vector

        def probe() -> tuple[list[Value], Value]:
            arrival = Arrival()
            arrival.note(vector.probe(step))
            return [], arrival.is_incomplete

        def multiply() -> tuple[list[Value], Value]:
            self._arrival = arrival = Arrival()
            found = self._accumulate(partial(vector.load, step, layout=self._tiled.a), sums)
            self._arrival = None
            return [fragment for own in found.values() for fragment in own], arrival.is_incomplete

        vector.ring.retry(probe, [])
        found = iter(vector.ring.retry(multiply, [it for own in sums.values() for it in own]))
        return {sample: [next(found) for _ in own] for sample, own in sums.items()}

    def _operand(self, loaded: Tile) -> Tile:
        if self._arrival is not None:
            self._arrival.note(loaded)
        return super()._operand(loaded)
