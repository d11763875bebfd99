"""Small graphs for the kernels that no driver line reaches. Each fills an empty graph.

Sizes are odd where they may be, so that tiles have ragged edges.
"""

from __future__ import annotations

import numpy as np

import rockfuse as rf

# Integer inputs are drawn below this.
CLASSES = 10


def _weights(*shape: int) -> np.typing.NDArray[np.float64]:
    return np.random.default_rng(shape).normal(size=shape) / np.sqrt(np.prod(shape[1:]))


def prologue(g: rf.Graph) -> None:
    """A direct convolution adds the offset as it loads x, and must keep it out of the padding."""
    x, w = g.input("x", (2, 16, 9, 11), "float16", "nhwc"), _weights(16, 1, 3, 3)
    g.output("y", rf.conv2d(x + 0.5, g.constant(w, "float16"), padding=1, groups=16))


def residual_epilogue(g: rf.Graph) -> None:
    x, w = g.input("x", (150, 72), "bfloat16"), g.constant(_weights(72, 72), "bfloat16")
    g.output("y", rf.gelu(rf.linear(x, w, g.constant(_weights(72), "bfloat16")) + x))


def elementwise(g: rf.Graph) -> None:
    x, y = g.input("x", (37, 129)), g.input("y", (129,))
    for function in (rf.exp, rf.sin, rf.tanh, rf.erf, rf.sigmoid):
        g.output(function.__name__, function(x * 5 + y))
    g.output("mixed", rf.where(x > y, rf.log(abs(x) + 2), rf.sqrt(abs(y)) / (x * x + 1)))


def integers_and_casts(g: rf.Graph) -> None:
    x, small = g.input("x", (37, 33), "int64"), g.input("small", (33, 37), "int8")
    g.output("integers", rf.div(x * 5_000_000_000 + small.T, 97, rounding_mode="floor"))
    g.output("flags", x > small.T)
    g.output("halves", small.to("float16"))


def reductions(g: rf.Graph) -> None:
    x = g.input("x", (67, 300))
    g.output("rows", x.sum(1))
    g.output("columns", rf.amax(x, 0))
    g.output("places", rf.argmax(x, 1))


def long_reduction(g: rf.Graph) -> None:
    x = g.input("x", (2, 300_001))
    g.output("y", (x * x).sum(1))


def gather_and_scatter(g: rf.Graph) -> None:
    table, rows = g.input("table", (CLASSES, 40)), g.input("rows", (75,), "int64")
    y = rf.embedding(rows, table)
    g.output("y", y)
    g.output("dtable", rf.grad(y, table, g.input("dy", y.shape))[0])


def sorted_and_atomic_scatters(g: rf.Graph) -> None:
    """Large enough that no result looks through all terms."""
    high, low = (g.input(name, (3000,), "int64") for name in ("high", "low"))
    x, values, rows = g.input("x", (400, 8)), g.input("values", (3000, 8)), high * 37 + low
    g.output("sums", rf.index_put(x, [rows], values, accumulate=True))
    g.output("last", rf.index_put(g.input("long", (2000, 8)), [rows], values))


def lstm(g: rf.Graph, strategy: str, hidden: int = 64, backward: bool = False) -> None:
    x = g.input("x", (5, 3, 16), "float16")
    weights = {
        name: g.constant(_weights(4 * hidden, width), "float16")
        for name, width in (("weight_ih_l0", 16), ("weight_hh_l0", hidden))
    }
    y, _ = rf.lstm(x, weights, strategy=strategy)
    g.output("y", y)
    if backward:
        g.output("dx", rf.grad(y, x, g.input("dy", y.shape, "float16"))[0])


def training_step(g: rf.Graph) -> None:
    x, labels = g.input("x", (8, 4, 6, 6)), g.input("labels", (8,), "int64")
    y = rf.conv2d(x, g.parameter("filters", _weights(8, 4, 3, 3)))
    running = g.parameter("mean", np.zeros(8)), g.parameter("variance", np.ones(8))
    y = rf.dropout(rf.tanh(rf.batch_norm(y, *running, training=True)), 0.25)
    logits = rf.linear(y.flatten(1), g.parameter("head", _weights(CLASSES, 128)))
    loss = rf.cross_entropy(logits, labels)
    rf.optim.sgd(loss, lr=0.1, momentum=0.9)
    g.output("loss", loss)


def classifier(g: rf.Graph, batch: int | rf.Dim) -> None:
    """Several kernels, each of which needs the one before."""
    x = g.input("x", (batch, 8, 8, 8), "float16", "nhwc")
    y = rf.relu(rf.conv2d(x, g.constant(_weights(16, 8, 3, 3), "float16"), padding=1))
    y = rf.linear(rf.max_pool2d(y, 2).flatten(1), g.constant(_weights(CLASSES, 256), "float16"))
    g.output("y", rf.softmax(y, 1))


def attention(g: rf.Graph) -> None:
    query, key, value = (g.input(name, (1, 2, 77, 64), "float16") for name in "qkv")
    g.output("y", y := rf.scaled_dot_product_attention(query, key, value, is_causal=True))
    for name, gradient in zip("qkv", rf.grad(y, [query, key, value], value), strict=True):
        g.output(f"d{name}", gradient)


def quantized(g: rf.Graph, dtype: str) -> None:
    """Small integers and scales that are powers of two make every value exact, in any such type."""
    zero = 3 * (dtype == "int8")
    x = rf.quantize(g.input("x", (2, 32, 9, 11), "int32", "nhwc") - 5, 1.0, zero, dtype)
    w = g.constant(np.random.default_rng(0).integers(-4, 5, (24, 32, 3, 3)), dtype)
    g.output("y", rf.conv2d(rf.dequantize(x, 0.5, zero), rf.dequantize(w, 0.25), padding=1))


def sorting_and_read_back(g: rf.Graph) -> None:
    x = g.input("x", (5, 301))
    g.output("places", rf.topk(x, 40)[1])
    g.output("median", (kept := rf.sort(x[x > 0.3])[0])[kept.shape[0] // 2])


def ctc(g: rf.Graph) -> None:
    x, labels = g.input("x", (21, 3, CLASSES + 1)), g.input("labels", (3, 6), "int64")
    steps, counts = g.constant(np.array([21, 17, 20])), g.constant(np.array([6, 2, 5]))
    g.output("loss", loss := rf.ctc_loss(x.log_softmax(2), labels + 1, steps, counts))
    g.output("dx", rf.grad(loss, x)[0])
