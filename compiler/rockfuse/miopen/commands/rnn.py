"""`rnn` lines, which give the batch of each step."""

from __future__ import annotations

from itertools import pairwise

from rockfuse.miopen import flags
from rockfuse.miopen.command import Command, Line
from rockfuse.miopen.flags import Flag, Values
from rockfuse.miopen.rnn_problem import DIRECTIONS, GATES, RnnProblem
from rockfuse_runtime import Error
from rockfuse_runtime.dtypes import DType

MAX_LISTED = 1 << 24
# What `rnn_seq` lines take too.
NETWORK_FLAGS = (
    Flag("m", "mode", "tanh", choices=tuple(GATES)),
    Flag("W", "in_h", 32, minimum=1, also=("--in_vec",)),
    Flag("H", "hid_h", 32, minimum=1),
    Flag("l", "num_layer", 1, minimum=1, maximum=256),
    Flag("r", "bidirection", 0, choices=(0, 1)),
    Flag("b", "bias", 0, choices=(0, 1)),
    Flag("p", "inputmode", 0, choices=(0, 1)),
    Flag("c", "fwdtype", 0, choices=(0, 1)),
    Flag("F", "forw", 0, choices=range(8)),
    Flag("U", "use_dropout", 0, choices=(0, 1)),
    Flag("P", "dropout", 0.0, minimum=0),
    Flag("L", "seed_low", 0, maximum=2**32 - 1),
    Flag("M", "seed_high", 0, maximum=2**32 - 1),
    *flags.ignored(use_padding="q", rnnalgo="a", datatype="f", dump_output="o"),
)
FLAGS = (
    *NETWORK_FLAGS,
    Flag("n", "batchsize", "4"),
    Flag("k", "seq_len", 1, minimum=1, maximum=MAX_LISTED),
)


def check_never_grows(flag: Flag, sizes: list[int], item: str) -> None:
    for position, (before, after) in enumerate(pairwise(sizes), 1):
        if after > before:
            raise Error(
                f"{flag} must never grow, but goes from {before} to {after} at {item} {position}"
            )


def problem(
    values: Values, dtype: DType, steps: int, batch: int, batch_sizes: tuple[int, ...] | None
) -> RnnProblem:
    if values["inputmode"] and values["in_h"] != values["hid_h"]:
        raise Error(
            f"{values.show('inputmode')} needs equal widths: {values.show('in_h', 'hid_h')}"
        )
    if values["dropout"] > 1:
        raise Error(f"{values.show('dropout')} must be from 0 to 1")
    if values["fwdtype"] and values["forw"] > 1:
        raise Error(
            f"{values.show('fwdtype')} is inference, but {values.show('forw')} asks for a gradient"
        )
    return RnnProblem(
        values["mode"],
        dtype,
        steps,
        batch,
        batch_sizes,
        width=values["in_h"],
        hidden=values["hid_h"],
        layers=values["num_layer"],
        bidirectional=bool(values["bidirection"]),
        bias=bool(values["bias"]),
        skip_input=bool(values["inputmode"]),
        dropout=values["dropout"] * values["use_dropout"] * (1 - values["fwdtype"]),
        seed=values["seed_high"] << 32 | values["seed_low"] % 2**32,
        directions=values.directions(DIRECTIONS, default=1 if values["fwdtype"] else 7),
    )


def read(line: Line, values: Values, dtype: DType) -> RnnProblem:
    steps, listed = values["seq_len"], Flag("n", "batchsize", 1, minimum=1)
    sizes = listed.read_list(values["batchsize"])
    if len(sizes) > steps:
        raise Error(f"{listed} lists {len(sizes)} steps, more than {values.show('seq_len')}")
    check_never_grows(listed, sizes, "step")
    packed = (*sizes, *sizes[-1:] * (steps - len(sizes))) if sizes[-1] < sizes[0] else None
    return problem(values, dtype, steps, sizes[0], packed)


COMMAND = Command(("rnn",), FLAGS, read)
