"""A call of each op, written once for rockfuse and for PyTorch.

A case is a function of `ops` and its tensors, followed by those: a shape stands for normal values.
"""

import numpy as np

import support


def uniform(low, high, *shape):
    return np.random.default_rng(len(shape)).uniform(low, high, shape).astype(np.float32)


def labels(count, *shape):
    return np.random.default_rng(count).integers(count, size=shape)


def call(name, *tensors, **keywords):
    return (lambda ops, *xs: getattr(ops, name)(*xs, **keywords), *tensors)


V, M = (37,), (6, 5)
UNIT, POSITIVE = uniform(-0.95, 0.95, 37), uniform(0.1, 4, 37)
SIGNS = (labels(2, 6) * 2 - 1).astype(np.int32)
WITH_ZEROS = uniform(0.5, 1.5, 4, 5) * (labels(4, 4, 5) > 0)
LABEL_LISTS = np.array([[3, 0, -1, 1], [2, -1, 0, 0], [-1, 1, 2, 3], [1, 1, 3, 2]])
CELL = lambda gates: ((3, 7), (3, 5), (5 * gates, 7), (5 * gates, 5), (5 * gates,), (5 * gates,))  # noqa: E731

LOW = {
    "conv1d": call("conv1d", (2, 4, 9), (6, 2, 3), (6,), stride=2, groups=2),
    "conv2d": call("conv2d", (2, 3, 7, 6), (4, 3, 3, 2), (4,), padding=(1, 2), dilation=(2, 1)),
    "conv3d": call("conv3d", (1, 2, 4, 5, 4), (3, 2, 2, 2, 2), stride=2, padding=1),
    "conv_tbc": call("conv_tbc", (7, 2, 3), (3, 3, 4), (4,), pad=1),
    "conv_transpose1d": call("conv_transpose1d", (2, 4, 5), (4, 3, 3), stride=3, output_padding=2),
    "conv_transpose2d": call(
        "conv_transpose2d", (1, 4, 3, 4), (4, 1, 3, 3), (2,), groups=2, stride=2, padding=1
    ),
    "conv_transpose3d": call("conv_transpose3d", (1, 2, 2, 3, 2), (2, 3, 2, 2, 2), stride=2),
    "convolution": (
        lambda o, x, w: o.convolution(x, w, None, [2], [1], [1], True, [1], 1),
        (2, 3, 5),
        (3, 2, 3),
    ),
    "linear": call("linear", (2, 3, 5), (4, 5), (4,)),
    "prelu": call("prelu", (2, 3, 5), (3,)),
    "matmul": call("matmul", (2, 1, 4, 5), (3, 5, 2)),
    "@": (lambda _, a, b: a @ b, (5,), (5, 3)),
    "mm": call("mm", M, (5, 3)),
    "mv": call("mv", M, (5,)),
    "bmm": call("bmm", (2, 3, 4), (2, 4, 5)),
    "addmm": call("addmm", (3,), M, (5, 3), beta=0.5, alpha=2),
    "addmv": call("addmv", (6,), M, (5,), alpha=-1),
    "addr": call("addr", M, (6,), (5,), beta=3),
    "addbmm": call("addbmm", (3, 5), (2, 3, 4), (2, 4, 5), alpha=0.5),
    "baddbmm": call("baddbmm", (1, 5), (2, 3, 4), (2, 4, 5), beta=2),
    "scaled_dot_product_attention": call(
        "scaled_dot_product_attention", (2, 3, 4), (2, 5, 4), (2, 5, 6)
    ),
    "chain_matmul": call("chain_matmul", (9, 2), (2, 8), (8, 3), (3, 4)),
    "lstm_cell": (lambda o, c, x, h, *w: o.lstm_cell(x, (h, c), *w), (3, 5), *CELL(4)),
    "gru_cell": call("gru_cell", *CELL(3)),
    "rnn_tanh_cell": call("rnn_tanh_cell", *CELL(1)),
    "rnn_relu_cell": call("rnn_relu_cell", *CELL(1)[:4]),
}
FLOAT32 = {
    **{name: call(name, UNIT) for name in "acos asin tan erfinv".split()},
    **{name: call(name, V) for name in "cosh sinh exp expm1 softplus gelu".split()},
    **{name: call(name, POSITIVE) for name in "log log2 log10 log1p reciprocal rsqrt".split()},
    "pow": call("pow", POSITIVE, V),
    "**": (lambda _, x: (x**2, x**-1.5, 2**x), POSITIVE),
    "softmax": call("softmax", M, dim=0),
    "log_softmax": call("log_softmax", M, dim=-1),
    "logsumexp": call("logsumexp", M, dim=1),
    "layer_norm": (
        lambda o, x, w, b: o.layer_norm(x, (6, 5), w, b),
        uniform(99, 101, 3, 6, 5),
        M,
        M,
    ),
    "group_norm": (lambda o, x, w, b: o.group_norm(x, 2, w, b), (2, 6, 5), (6,), (6,)),
    "norm": (
        lambda o, x: [o.norm(x), o.norm(x, 1, 0), o.norm(x, 3, 1, True), o.norm(x, np.inf, 1)],
        WITH_ZEROS,
    ),
    "renorm": call("renorm", M, p=2, dim=0, maxnorm=2),
    "sum": call("sum", (3, 4, 5), dim=(0, 2)),
    "prod": call("prod", WITH_ZEROS, dim=1),
    "cumsum": (lambda o, x, y: (o.cumsum(x, 0), o.cumsum(y, -1)), M, (2, 700)),
    "cumprod": (
        lambda o, x, y: (o.cumprod(x, 1), o.cumprod(y, 0)),
        WITH_ZEROS,
        uniform(0.9, 1.1, 50),
    ),
    "dist": call("dist", M, (5,), p=1.5),
    "pdist": call("pdist", M),
    "cdist": (lambda o, a, b: (o.cdist(a, b), o.cdist(a, a, 1)), (2, 4, 5), (3, 5)),
    "cosine_similarity": call("cosine_similarity", M, (1, 5)),
    "pairwise_distance": call("pairwise_distance", M, M),
    "nll_loss": (
        lambda o, x, y, maps, z: (
            o.nll_loss(x, y, x[0].detach().abs(), ignore_index=2),
            o.nll_loss(maps, z, reduction="none"),
        ),
        M,
        labels(5, 6),
        (2, 3, 4, 5),
        labels(3, 2, 4, 5),
    ),
    "cross_entropy": (
        lambda o, x, y, odds: (
            o.cross_entropy(x, y, odds[0].detach(), ignore_index=1, label_smoothing=0.2),
            o.cross_entropy(x, odds, reduction="sum"),
            o.cross_entropy(x[0], y[0]),
        ),
        M,
        labels(5, 6),
        uniform(0, 1, *M),
    ),
    "l1_loss": call("l1_loss", M, M, reduction="sum"),
    "smooth_l1_loss": call("smooth_l1_loss", M, M, beta=0.7),
    "mse_loss": call("mse_loss", M, M),
    "kl_div": (
        lambda o, x, y: (
            o.kl_div(x, y, reduction="batchmean"),
            o.kl_div(x, y, reduction="sum", log_target=True),
        ),
        M,
        uniform(0.1, 1, *M),
    ),
    "ctc_loss": (
        lambda o, x, y: o.ctc_loss(x.log_softmax(2), y, (7, 5), (3, 2), blank=4),
        (7, 2, 5),
        labels(4, 2, 3),
    ),
    "poisson_nll_loss": call(
        "poisson_nll_loss", POSITIVE, uniform(0, 5, 37), log_input=False, full=True
    ),
    "cosine_embedding_loss": call("cosine_embedding_loss", M, M, SIGNS, margin=-0.2),
    "hinge_embedding_loss": call("hinge_embedding_loss", (6,), SIGNS),
    "margin_ranking_loss": call("margin_ranking_loss", (6,), (6,), SIGNS, margin=0.5),
    "triplet_margin_loss": call("triplet_margin_loss", M, M, M, swap=True),
    "soft_margin_loss": (lambda o, x, y: o.soft_margin_loss(x, y.detach()), V, UNIT),
    "multi_margin_loss": (
        lambda o, x, y: (
            o.multi_margin_loss(x, y),
            o.multi_margin_loss(x, y, 2, 0.5, x[0].detach()),
        ),
        M,
        labels(5, 6),
    ),
    "multilabel_margin_loss": call("multilabel_margin_loss", (4, 4), LABEL_LISTS, reduction="none"),
    "binary_cross_entropy_with_logits": (
        lambda o, x, y, w: o.binary_cross_entropy_with_logits(
            x * 9, y, w.detach(), pos_weight=w.detach() * 2
        ),
        M,
        uniform(0, 1, *M),
        uniform(0, 1, 5),
    ),
}
# In each of these, the last float is the one that the test leaves in float32.
WIDEST = {
    "addcdiv": call("addcdiv", V, V, POSITIVE, value=2),
    "addcmul": call("addcmul", M, (5,), M, value=0.3),
    "atan2": call("atan2", V, V),
    "bilinear": call("bilinear", (2, 3, 4), (2, 3, 5), (6, 4, 5), (6,)),
    "cross": call("cross", (4, 3), (1, 3), dim=1),
    "dot": call("dot", V, V),
    "tensordot": call("tensordot", (3, 4, 5, 2), (4, 6, 3, 2), dims=([1, 0], [0, 2])),
    "scatter_add": (lambda o, x, i, v: o.scatter_add(x, 1, i, v), M, labels(5, 4, 3), (4, 3)),
    "index_put": (
        lambda o, x, i, j, v: (
            o.index_put(x, (i, j), v[:, 0]),
            o.index_put(x, (j,), v, accumulate=True),
            o.index_put(x, (x > 0,), v[0, 0]),
            o.index_put(x, (x[:, 0] > -9,), v[:1].expand(6, 5)),
        ),
        M,
        np.array([5, 0, -2, 1]),
        np.array([1, 1, 4, 1]),
        (4, 5),
    ),
    "grid_sample": call("grid_sample", (1, 2, 4, 5), (1, 3, 2, 2), align_corners=False),
    "cat": (lambda o, a, b: o.cat([a, b, a], 1), M, (6, 2)),
    "stack": (lambda o, a, b: o.stack([a, b]), M, M),
}
PROMOTED = {name: call(name, M, (5,)) for name in ("add", "mul", "div")}
BOOLEAN = {
    name: call(name, labels(3, *M).astype("f4"), labels(3, 5).astype("f4"))
    for name in "eq ne lt le gt ge".split()
}
OTHERS = {
    "binary_cross_entropy": call(
        "binary_cross_entropy", uniform(0.01, 0.99, 37), uniform(0, 1, 1, 37)[0]
    ),
    "activations": (
        lambda o, x: [
            getattr(o, name)(x * 3)
            for name in (
                "relu relu6 leaky_relu elu sigmoid tanh silu hardswish mish logsigmoid"
            ).split()
        ],
        V,
    ),
    "functions": (
        lambda o, x: [getattr(o, it)(x) for it in "sin cos atan erf abs sqrt floor sign".split()],
        POSITIVE,
    ),
    "ties": (
        lambda o, x, y: (
            o.maximum(x, y),
            o.minimum(x, y),
            x.amax(1),
            x.amin(),
            o.clamp(x, 0.5, 1.5),
        ),
        labels(3, *M).astype("f4"),
        labels(3, 5).astype("f4"),
    ),
    "statistics": (lambda o, x: (x.mean(0), x.var(1), x.std(), o.normalize(x)), M),
    "argmax": (
        lambda o, x, n: (x.argmax(), x.argmin(0), n.argmax(1, True), n.argmin()),
        labels(3, *M).astype("f4") - 1,
        labels(4, *M),
    ),
    "slices": (
        lambda o, x: (x[1:, ::2], x.flip((0, 1))[::4], x[2, None].expand(3, 5), x.T.reshape(3, 10)),
        M,
    ),
    "pad": (
        lambda o, x: [o.pad(x, (2, -1, 1, 3), it) for it in ("constant", "reflect", "replicate")],
        (2, 6, 5),
    ),
    "max_pool": (
        lambda o, x: (
            o.max_pool2d(x, 3, 2, 1),
            o.max_pool2d(x, 2, 3, 0, 2, True),
            o.max_pool1d(x[0], 4, 1),
        ),
        labels(5, 2, 3, 9, 8).astype("f4"),
    ),
    "avg_pool": (
        lambda o, x: (
            o.avg_pool2d(x, 3, 2, 1, True, False),
            o.avg_pool3d(x, 2),
            o.adaptive_avg_pool2d(x, (2, 3)),
        ),
        (2, 3, 9, 8),
    ),
    "batch_norm": (
        lambda o, x, w, b: o.batch_norm(x, None, None, w, b, True),
        uniform(99, 101, 4, 3, 5),
        (3,),
        (3,),
    ),
    "embedding": (
        lambda o, i, w: (o.embedding(i, w), o.embedding(i[0], w, 3)),
        labels(9, 3, 20),
        (9, 24),
    ),
    "gather": (
        lambda o, x, i: (
            o.gather(x, 0, i),
            o.gather(x, 1, i),
            o.index_select(x, 1, i[0]),
            o.one_hot(i, 5),
        ),
        M,
        labels(5, 4, 3),
    ),
}
CASES = LOW | FLOAT32 | WIDEST | PROMOTED | BOOLEAN | OTHERS


def arrays_of(name):
    tensors = enumerate(CASES[name][1:])
    return [support.random(it, seed=seed) if isinstance(it, tuple) else it for seed, it in tensors]
