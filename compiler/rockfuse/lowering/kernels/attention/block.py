"""A workgroup's share of an attention: the rows that it holds, and the steps that it takes."""

from __future__ import annotations

from dataclasses import dataclass

from mlir import ir

from rockfuse.hardware.instructions import Instruction
from rockfuse.lowering.analysis import access
from rockfuse.lowering.analysis.access import Guards
from rockfuse.lowering.analysis.body import Body
from rockfuse.lowering.emit.kernel import KernelBuilder
from rockfuse.lowering.emit.tensors import Tensors
from rockfuse.lowering.emit.tiles import GlobalTile, Tile
from rockfuse.lowering.kernels.launch import Buffers
from rockfuse.tiling.attention import AttentionConfig
from rockfuse_dialects import attributes, index, rock
from rockfuse_dialects.attributes import element_of, shape_of
from rockfuse_dialects.elements import element_bytes
from rockfuse_dialects.index import Index
from rockfuse_dialects.sizes import Size, ceil_div, known_divisor, maximum, typical_volume
from rockfuse_dialects.transforms import Coordinates

# Heads that run together should keep their keys and values in the last-level cache.
_SECTION_BYTES = 16 << 20


class Matrix(GlobalTile):
    """It is zero past the end of both axes, since products sum over either."""

    def locate(self, at: Coordinates) -> tuple[Coordinates, Guards, Guards]:
        moved = self._moved(at)
        return moved, access.inside(moved[-2:], shape_of(self.tensor)[-2:]), ()


@dataclass(frozen=True)
class Step:
    """Where a step's tile of scores begins."""

    group: Index
    query: Index
    key: Index


def grid_of(op: ir.OpView, config: AttentionConfig) -> list[Size]:
    """(part, section of heads, block of rows, head in the section, group, slice)

    A causal mask makes blocks unequal. The heavy ones go first, of as many heads as fit the cache.
    """
    attention, operands = rock.attention_of(op)
    batch, heads, group, rows, _ = shape_of(_held_by(op))
    section = 1
    if attention.causal:
        per_head = sum(typical_volume(shape_of(x)[-2:]) for x in (operands.key, operands.value))
        most = _SECTION_BYTES // (per_head * element_bytes(element_of(operands.key)))
        section = max(
            n for n in range(1, min(most, 256) + 2) if known_divisor(batch * heads) % n == 0
        )
    parts, blocks = attributes.get(op, "parts", 1), ceil_div(rows, config.rows)
    return [parts, batch * heads // section, blocks, section, group, config.slices]


def _held_by(op: ir.OpView) -> ir.Value:
    return op.operands[1 if attributes.get(op, "direction") == "key_value" else 0]


class Block:
    """If it `holds_keys`, its tiles of scores are transposed: their rows are the keys."""

    def __init__(
        self,
        kernel: KernelBuilder,
        buffers: Buffers,
        body: Body,
        config: AttentionConfig,
        instruction: Instruction,
    ) -> None:
        op = body.attention
        assert op is not None
        self.kernel, self.config, self.instruction = kernel, config, instruction
        self.attention, self.operands = rock.attention_of(op)
        self.holds_keys = attributes.get(op, "direction") == "key_value"
        self._op, self._buffers = op, buffers
        self._stores = [
            [store for store in body.stores if _follows(store, result)] for result in op.results
        ]
        batches, heads, self._groups, queries, _ = shape_of(self.operands.query)
        self.keys = shape_of(self.operands.key)[-2]

        grid = grid_of(op, config)
        self._part, section, block, head, self._group, self.slice = kernel.digits_of_workgroup(grid)
        number = section * grid[3] + head
        self._head = tuple(
            map(self._bound, index.delinearize(number, (batches, heads)), (batches, heads))
        )
        if self.attention.causal and not self.holds_keys:
            block = self._bound(grid[2] - 1 - block, grid[2])
        self._row = block * config.rows
        self._find_steps(
            ceil_div(queries if self.holds_keys else self.keys, config.columns), grid[0]
        )

    def _find_steps(self, blocks: Size, parts: Size) -> None:
        """Leaves out the blocks of other parts, and those that the causal mask hides whole."""
        kernel, config, diagonal = self.kernel, self.config, self.attention.diagonal
        share = ceil_div(blocks, parts)
        self._blocks = maximum(share * parts, 1)
        repeats = self._groups if self.holds_keys else 1
        skips = self.attention.causal and not self.wants_score_gradient
        if parts == 1 and not skips:
            self._first, self.steps = index.ZERO, index.constant(blocks * repeats)
            return
        first = kernel.emit(self._part * share, "i32")
        stop = kernel.emit(self._part * share + share, "i32")
        stop = stop.minimum(kernel.emit(index.constant(blocks), "i32"))
        if skips and self.holds_keys:
            first = first.maximum(kernel.emit((self._row - diagonal) // config.columns, "i32"))
        elif skips:
            last_key = self._row + (config.rows - 1) + diagonal
            stop = stop.minimum(kernel.emit(last_key // config.columns + 1, "i32"))
        self.steps = kernel.as_index((stop - first).maximum(0), share + 1) * repeats
        last = kernel.emit(index.constant(self._blocks - 1), "i32")
        self._first = kernel.as_index(first.minimum(last), self._blocks)

    @property
    def wants_score_gradient(self) -> bool:
        return attributes.get(self._op, "direction") == "query" and any(self._stores[1:])

    def step(self, number: Index) -> Step:
        """One of `steps`, or the first if there are none."""
        if not self.holds_keys:
            block = self._bound(self._first + number, self._blocks)
            return Step(self._group, self._row, block * self.config.columns)
        block = self._bound(self._first + number // self._groups, self._blocks)
        return Step(number % self._groups, block * self.config.columns, self._row)

    def after(self, number: Index) -> Index:
        """The step to prefetch: the next, or at the end the last again."""
        last = self.kernel.emit(self.steps - 1, "i32")
        following = self.kernel.emit(number + 1, "i32").minimum(last)
        return self.kernel.as_index(following, maximum(index.ends(self.steps)[1], 1))

    def of_queries(self, tensor: ir.Value, step: Step) -> Matrix:
        return self._matrix(tensor, step.group, step.query, index.ZERO)

    def of_keys(self, tensor: ir.Value, step: Step) -> Matrix:
        return self._matrix(tensor, index.ZERO, step.key, index.ZERO)

    def of_scores(self, tensor: ir.Value, step: Step) -> Matrix:
        return self._matrix(tensor, step.group, step.query, step.key)

    def held(self, tensor: ir.Value) -> Matrix:
        return self._matrix(tensor, self._group, self._row, index.ZERO)

    def streamed(self, tensor: ir.Value, number: Index) -> Matrix:
        return (self.of_queries if self.holds_keys else self.of_keys)(tensor, self.step(number))

    def store_slice(self, result: int, tile: Tile) -> None:
        self._store(result, tile, self.slice * tile.layout.shape[1], ())

    def store_once(self, result: int, tile: Tile, column: Index = index.ZERO) -> None:
        """For what the workgroups of all slices have."""
        self._store(result, tile, column, index.undecided([0 - self.slice]))

    def _store(self, number: int, tile: Tile, column: Index, guards: Guards) -> None:
        result, stores, writes = self._op.results[number], self._stores[number], []
        part = [self._part] * ("parts" in self._op.attributes)
        for place, values in tile.pieces() if stores else ():
            at = (*part, *self._head, self._group, self._row + place.at[0], column + place.at[1])
            inside = access.inside(at[-2:], shape_of(result)[-2:]) + place.owned + guards
            epilogue = Tensors(self.kernel, self._buffers, place.thread_tile, {result: values})
            writes += epilogue.results(stores, at, inside)
        for write in writes:
            write.commit()

    def _matrix(self, tensor: ir.Value, *origin: Index) -> Matrix:
        return Matrix(self.kernel, self._buffers, tensor, (*self._head, *origin))

    def _bound(self, number: Index, extent: Size) -> Index:
        """The same number, now known to be under `extent`, which spares masks."""
        if not number.terms:
            return number
        return self.kernel.as_index(self.kernel.emit(number, "i32"), extent)


def _follows(store: ir.OpView, result: ir.Value) -> bool:
    """Whether it is the epilogue of this result."""
    pending, seen = [store.operands[0]], set()
    while pending:
        if (value := pending.pop()) == result:
            return True
        if value not in seen and rock.producer(value) not in ("", "rock.attention"):
            seen.add(value)
            pending += value.owner.operands
    return False
