"""The solvers' names, and those of MIOpen's solvers that each stands for."""

from __future__ import annotations

import re

from rockfuse_runtime.errors import unknown

# The first pattern that matches wins.
MIOPEN_NAMES = {
    "implicit_gemm": r"Conv\w*(ImplicitGemm|Igemm)\w*Xdlops\w*",
    "implicit_gemm_fma": r"Conv(Hip|Asm|Ck|Mlir)(ImplicitGemm|Igemm)\w*",
    **{name: name for name in ("pixel_blocks", "block_diagonal")},  # MIOpen has no such solvers
    "direct": r"ConvAsm(\d+x\d+\w+|BwdWrW\dx\d)|ConvOcl(BwdWrW|DirectFwd)\w*(<\d+>)?",
    "winograd_f3x2": r"ConvBinWinogradRxSf3x2|ConvBinWinoRxS<3-2>",
    "winograd_f2x3": (
        r"ConvBinWinograd(3x3U|RxS|RxSf2x3|RxSf2x3g1)|Conv(BinWino|Wino[A-Z]\w+)RxS(<2-3>)?"
        r"|ConvMPBidirectWinograd(_xdlops)?<\d-3>"
    ),
    "winograd_multipass": r"ConvWinograd3x3MultipassWrW(<[\d-]+>)?",
    "fft": r"fft",
    "naive": r"ConvDirectNaiveConv(Fwd|Bwd|Wrw)",
}
# These hand a convolution to a BLAS library, which multiplies with whatever the chip has.
_ANY_GEMM = r"Gemm(Fwd|Bwd|Wrw)\w+"


def parse(text: str) -> list[str]:
    """Our names for a list of solvers, separated by commas or semicolons."""
    names = filter(None, map(str.strip, re.split("[,;]", text)))
    return list(dict.fromkeys(ours for name in names for ours in _ours(name)))


def _ours(name: str) -> list[str]:
    if re.fullmatch(_ANY_GEMM, name):
        return ["implicit_gemm", "implicit_gemm_fma"]
    for ours, pattern in MIOPEN_NAMES.items():
        if name == ours or re.fullmatch(pattern, name):
            return [ours]
    raise unknown("solver", name, MIOPEN_NAMES)
