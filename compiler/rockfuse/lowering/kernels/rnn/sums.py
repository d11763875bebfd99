"""How a product's sums get from the waves that multiply to the threads that run the cell."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from functools import partial

from rockfuse.hardware.tiled_mma import TiledMma
from rockfuse.lowering.analysis.access import Guards
from rockfuse.lowering.emit.ring import Ring, Slots
from rockfuse.lowering.emit.tiles import Place, SharedTile, Tile
from rockfuse.lowering.emit.values import Value
from rockfuse.lowering.kernels.rnn.units import Workgroup
from rockfuse.tiling.recurrence import Share
from rockfuse_dialects import index
from rockfuse_dialects.index import Index
from rockfuse_dialects.transforms import linearize

# By the first of an instruction's samples, the fragments of its accumulator.
Accumulators = dict[int, Sequence[Value]]


class ThroughLds:
    """`shared` is (sample, row of the weights, part of K), from the byte `start` of LDS on."""

    def __init__(self, group: Workgroup, share: Share, start: int) -> None:
        self._group, self._share = group, share
        self._layout = group.layout(share.product.units)
        strides = (4 * share.sum_stride, 4, 4 * share.sum_stride * group.config.block_b)
        self.shared = SharedTile(
            group.kernel, "f32", lambda *at: index.weighted_sum(at, strides, start)
        )

    def put(self, accumulators: Accumulators, tiled: TiledMma) -> None:
        for sample, fragments in accumulators.items():
            self.shared.window(sample, 0, 0).store(Tile(self._group.kernel, tiled.c, fragments))

    def gates(self, step: Index) -> list[Value]:
        """Each in the cell's layout. A barrier must come between `put` and this."""
        return self._added_up(index.ZERO)

    def _added_up(self, first_unit: Index) -> list[Value]:
        """Over the waves that shared K."""
        gates, share = [], self._share
        for gate in range(share.product.gates):
            first, *others = (
                self.shared.window(0, gate * share.units + first_unit, part).load(self._layout)
                for part in range(share.waves_k)
            )
            gates.append(first.map(lambda total, *parts: sum(parts, total), *others).vector)
        return gates


class ThroughTeam(ThroughLds):
    """For split-K: a workgroup mails the members of its team the partial sums of their units.

    In a grid they poll for them. Else a later launch reads them.
    """

    def __init__(self, group: Workgroup, share: Share, start: int, mail: Slots) -> None:
        super().__init__(group, share, start)
        self._mail, self._distances = mail, group.config.mail_distances
        # How far round the team each tile of sums is sent, and its gate.
        self._letters = list(itertools.product(self._distances, range(share.product.gates)))
        if isinstance(mail, Ring):
            for letter in self._letters:
                mail.clear(self._layout, partial(self._target, *letter))

    def send(self, step: Index) -> None:
        """A barrier must come between `put` and this."""
        for distance in self._distances:
            for gate, sums in enumerate(self._of_member(distance)):
                tile = Tile.of_vector(self._group.kernel, self._layout, sums)
                self._mail.write(step, tile, partial(self._target, distance, gate))

    def gates(self, step: Index) -> list[Value]:
        def read() -> list[Tile]:
            sources = (partial(self._source, *letter) for letter in self._letters)
            return [self._mail.read(step, self._layout, source) for source in sources]

        if isinstance(self._mail, Ring):
            self.send(step)
            like = [Tile.full(self._group.kernel, self._layout, 0, "f32")] * len(self._letters)
            parts = self._of_member(0) + [it.vector for it in self._mail.wait_for(read, like)]
        else:
            parts = [tile.vector for tile in read()]
        count = self._share.product.gates
        return [sum(parts[gate + count :: count], parts[gate]) for gate in range(count)]

    def _of_member(self, distance: int) -> list[Value]:
        return self._added_up(self._member(distance) * self._layout.shape[1])

    def _member(self, distance: int) -> Index:
        return (self._group.part_of_k + distance) % self._group.config.split_k

    def _target(self, distance: int, gate: int, place: Place) -> tuple[Index, Guards]:
        receiver = self._group.team * self._group.config.split_k + self._member(distance)
        return self._offset(receiver, distance, gate, place), place.owned

    def _source(self, distance: int, gate: int, place: Place) -> tuple[Index, Guards]:
        return self._offset(self._group.slice, distance, gate, place), ()

    def _offset(self, receiver: Index, distance: int, gate: int, place: Place) -> Index:
        letter = index.constant(self._letters.index((distance, gate)))
        shape = (self._group.config.slices, len(self._letters), *self._layout.shape)
        return linearize((receiver, letter, *place.at), shape)
