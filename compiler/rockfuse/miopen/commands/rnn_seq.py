"""`rnn_seq` lines, which give the length of each sample."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from rockfuse.miopen.command import Command, Line
from rockfuse.miopen.commands import rnn
from rockfuse.miopen.flags import Flag, Values
from rockfuse.miopen.rnn_problem import RnnProblem
from rockfuse_runtime import Error
from rockfuse_runtime.dtypes import DType

_PACKED, _STEPS_FIRST, _BATCH_FIRST = 1, 2, 3
FLAGS = (
    *rnn.NETWORK_FLAGS,
    Flag("n", "batch_size", 4, minimum=1, maximum=rnn.MAX_LISTED),
    Flag("k", "seq_len", 10, minimum=1, maximum=rnn.MAX_LISTED),
    Flag("K", "seq_len_array", ""),
    Flag("I", "io_layout", _PACKED, choices=(_PACKED, _STEPS_FIRST, _BATCH_FIRST)),
)


def read(line: Line, values: Values, dtype: DType) -> RnnProblem:
    steps, batch, packed = values["seq_len"], values["batch_size"], values["io_layout"] == _PACKED
    listed = Flag("K", "seq_len_array", 1, minimum=int(packed), maximum=steps)
    given = listed.read_list(values["seq_len_array"] or str(steps))
    if len(given) > batch:
        raise Error(f"{listed} lists {len(given)} samples, more than {values.show('batch_size')}")
    lengths = (*given, *given[-1:] * (batch - len(given)))
    if not packed:
        return replace(
            rnn.problem(values, dtype, steps, batch, None),
            lengths=lengths if min(given) < steps else None,
            batch_first=values["io_layout"] == _BATCH_FIRST,
        )
    rnn.check_never_grows(listed, given, "sample")
    if given[-1] == given[0]:
        return rnn.problem(values, dtype, given[0], batch, None)
    batch_sizes = batch - np.bincount(lengths).cumsum()[:-1]
    return rnn.problem(values, dtype, given[0], batch, tuple(batch_sizes.tolist()))


COMMAND = Command(("rnn_seq",), FLAGS, read)
