"""Small kernels over tiles. This imports MLIR, so tests reach it through `custom_kernels`.

Each takes the place of the kernel for `y = a + b`, and returns the tile that it stores as y.
"""

import operator
from contextlib import ExitStack
from functools import cache
from unittest import mock

from rockfuse.build.workers.protocol import BuildKernel
from rockfuse.hardware.layouts import Digit, Layout
from rockfuse.hardware.tiled_mma import TiledMma
from rockfuse.lowering.emit.tensors import Tensors
from rockfuse.lowering.emit.tiles import (
    Accumulator,
    GlobalTile,
    SharedTile,
    mma,
    reduce,
    to_layout,
)
from rockfuse.lowering.emit.values import apply
from rockfuse.lowering.kernels.launch import Launch
from rockfuse.lowering.passes import emit_kernels
from rockfuse.lowering.rewriting import body_of
from rockfuse.lowering.worker import requests
from rockfuse_dialects import index, rock

SIDE, THREADS = 32, 128


def _layout(threads, vector, fragments):
    digits = (tuple(Digit(*digit) for digit in group) for group in (threads, vector, fragments))
    return Layout((SIDE, SIDE), *digits)


# Digits are (axis, extent, stride), and the last of a thread's number count lanes.
LAYOUTS = {
    # Axis 1 lies in registers and across lanes; axis 0 in registers, across lanes and across waves.
    "rows": _layout([(0, 16, 1), (1, 8, 4)], [(1, 4, 1)], [(0, 2, 16)]),
    "columns": _layout([(1, 16, 1), (0, 8, 4)], [(0, 4, 1)], [(1, 2, 16)]),
    # "rows" with other fragments, and with a lane bit and a register bit exchanged.
    "regrouped": _layout([(0, 16, 1), (1, 8, 4)], [(0, 2, 16)], [(1, 4, 1)]),
    "swapped": _layout([(0, 16, 1), (1, 4, 8), (1, 2, 1)], [(1, 4, 2)], [(0, 2, 16)]),
    # A thread has a whole row, and four threads have the same.
    "whole": _layout([(None, 4), (0, 32, 1)], [(1, 4, 1)], [(1, 8, 4)]),
}


def centred(kernel, a, b, layout, axis):
    """a less its sum along the axis, times the largest of b along it."""
    x, y = a.load(LAYOUTS[layout]), b.load(LAYOUTS[layout])
    largest = reduce(y, axis, lambda p, q: apply("arith.maximumf", p, q))
    return x.map(lambda x, total, top: (x - total) * top, reduce(x, axis, operator.add), largest)


def converted(kernel, a, b, source, target):
    moved = to_layout(a.load(LAYOUTS[source]), LAYOUTS[target])
    return moved.map(operator.sub, b.load(LAYOUTS[target]))


def scoped(kernel, a, b):
    """a stays in LDS while b passes through a scope, twice. The result is a - b."""
    rows, columns = LAYOUTS["rows"], LAYOUTS["columns"]
    kept = SharedTile.allocate(kernel, "f32", rows.shape)
    kept.store(a.load(rows))
    moved = to_layout(to_layout(b.load(rows), columns), rows)
    return kept.load(rows).map(operator.sub, moved)


def product(kernel, a, b, precision):
    """a times the transpose of b, less the sum of each of its rows."""
    instruction = kernel.chip.instructions[precision]
    tiled = TiledMma(instruction, SIDE, SIDE, 2, THREADS // kernel.chip.wave_size // 2)
    sums = Accumulator.zeros(kernel, tiled)
    for k in range(0, SIDE, instruction.slab_k):
        sums = mma(a.window(k).load(tiled.a), b.window(k).load(tiled.b), sums)
    return sums.map(operator.sub, reduce(sums, 1, operator.add))


def _launch(function, arguments):
    def emit(body, kernel, buffers):
        origin, (a, b, _) = (index.ZERO, index.ZERO), body_of(body.function).arguments
        tiles = (GlobalTile(kernel, buffers, tensor, origin) for tensor in (a, b))
        for place, values in function(kernel, *tiles, *arguments).pieces():
            computed = {body.stores[0].operands[0]: values}
            tensors = Tensors(kernel, buffers, place.thread_tile, computed)
            for write in tensors.results(body.stores, place.at[:2], place.owned):
                write.commit()

    return lambda body, _: Launch(THREADS, [1], {}, lambda *given: emit(body, *given))


@cache
def _context():
    (stack := ExitStack()).enter_context(rock.context())
    return stack


def _build(source, launch):
    _context()
    with mock.patch.dict(emit_kernels._LAUNCHES, gemm=launch, reduce=launch):
        return requests.serve(BuildKernel(source))


def build_named(source, name, *arguments):
    return _build(source, _launch(globals()[name], arguments))


def build_from_code(source, code):
    exec(code, names := {})
    return _build(source, names["launch"])
