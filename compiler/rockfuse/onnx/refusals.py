"""What to do about ops that cannot be imported."""

from __future__ import annotations

from collections import Counter

from rockfuse_runtime import Error

CUT = (
    "cut the model there with onnx.utils.extract_model and run that part on the host, or "
    'compile its PyTorch source with torch.compile(backend="rockfuse")'
)
_ADVICE = {
    "keep a mask or a TopK instead": "Unique",
    "sequences are not supported, so have a Loop stack its results, or export by tracing": (
        "ConcatFromSequence SequenceAt SequenceConstruct SequenceEmpty SequenceErase "
        "SequenceInsert SequenceLength SequenceMap SplitToSequence"
    ),
}


def unsupported(missing: Counter[str]) -> Error:
    """`missing` counts the nodes of each op. One of another domain has that before a dot."""
    names = sorted(missing)
    groups = {advice: set(ops.split()) for advice, ops in _ADVICE.items()}
    groups["this is no standard op, so take the file from before a runtime optimized it"] = {
        name for name in names if "." in name
    }
    lines = [", ".join(f"{name} ({missing[name]})" for name in names)]
    for advice, ops in groups.items():
        if own := sorted(ops.intersection(names)):
            lines.append(f"{', '.join(own)}: {advice}")
    lines.append(f"To do without an op, {CUT}")
    return Error("the model has ops that are not supported: " + "\n  ".join(lines))
