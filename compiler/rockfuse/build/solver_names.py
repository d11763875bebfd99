"""The solvers' names, and those of MIOpen's solvers that each stands for."""

from __future__ import annotations

import re

from rockfuse_runtime.errors import unknown

# The first pattern that matches wins.
MIOPEN_NAMES = {
    "implicit_gemm": r"Conv\w*(ImplicitGemm|Igemm)\w*Xdlops\w*",
    "implicit_gemm_fma": r"Conv(Hip|Asm|Ck|Mlir)(ImplicitGemm|Igemm)\w*",
    "direct": r"ConvAsm(\d+x\d+\w+|BwdWrW\dx\d)|ConvOcl(BwdWrW|DirectFwd)\w*",
    "winograd_f3x2": r"ConvBinWinogradRxSf3x2",
    "winograd_f2x3": r"ConvBinWinograd(3x3U|RxS|RxSf2x3|RxSf2x3g1)",
    "winograd_multipass": r"ConvWinograd3x3MultipassWrW(<[\d-]+>)?",
    "fft": r"fft",
    "naive": r"ConvDirectNaiveConv(Fwd|Bwd|Wrw)",
}


def parse(text: str) -> list[str]:
    """Our names for a list of solvers, separated by commas or semicolons."""
    return list(dict.fromkeys(_ours(it.strip()) for it in re.split("[,;]", text) if it.strip()))


def _ours(name: str) -> str:
    for ours, pattern in MIOPEN_NAMES.items():
        if name == ours or re.fullmatch(pattern, name):
            return ours
    raise unknown("solver", name, MIOPEN_NAMES)
