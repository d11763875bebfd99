"""These kernels have a prologue, but no epilogue and no config: they store their op's result."""

from __future__ import annotations

from rockfuse.build.options import Options
from rockfuse.hardware.chips import Chip
from rockfuse.lowering.analysis.body import Body
from rockfuse.lowering.kernels.launch import Launch
from rockfuse.lowering.kernels.scatter import atomic, radix, suppression
from rockfuse_dialects import rock

_LAUNCHES = {
    "rock.scatter": atomic.launch,
    "rock.histogram": radix.launch_histogram,
    "rock.distribute": radix.launch_distribute,
    "rock.suppress": suppression.launch,
}


def schedule(body: Body, options: Options, spill_retries: int) -> None:
    """There is nothing to choose."""


def launch(body: Body, chip: Chip) -> Launch:
    (store,) = body.stores
    return _LAUNCHES[rock.name_of(body.scatter)](body.scatter, store.operands[1])
