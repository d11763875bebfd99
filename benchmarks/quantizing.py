"""ResNets and other models as ONNX Runtime's quantizer leaves them."""

from __future__ import annotations

import logging
import tempfile
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
import onnx
import torch
from onnxruntime import quantization

from resnet50 import Network

FORMS = ("qdq", "operators", "dynamic")
Inputs = Mapping[str, np.ndarray]


class _Samples(quantization.CalibrationDataReader):
    def __init__(self, samples: Sequence[Inputs]) -> None:
        self._rest = iter(samples)

    def get_next(self) -> Inputs | None:
        return next(self._rest, None)


def quantized(
    model: onnx.ModelProto, form: str, samples: Sequence[Inputs] = (), **options: object
) -> onnx.ModelProto:
    logging.disable(logging.WARNING)
    try:
        with tempfile.TemporaryDirectory() as folder:
            source, result = Path(folder, "float.onnx"), Path(folder, "quantized.onnx")
            onnx.save(model, source)
            if form == "dynamic":
                quantization.quantize_dynamic(source, result, **options)
            else:
                formats = quantization.QuantFormat
                wanted = formats.QDQ if form == "qdq" else formats.QOperator
                quantization.quantize_static(source, result, _Samples(samples), wanted, **options)
            return onnx.load(result)
    finally:
        logging.disable(logging.NOTSET)


def exported(module: torch.nn.Module, x: torch.Tensor) -> onnx.ModelProto:
    """With an open batch, and its batch norms folded."""
    names = {"input_names": ["x"], "output_names": ["y"], "dynamic_axes": {"x": {0: "batch"}}}
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings(action="ignore"):
        torch.onnx.export(
            module.eval(), (x,), path := Path(folder, "m.onnx"), dynamo=False, **names
        )
        return onnx.load(path)


def resnet(weights: Mapping[str, np.ndarray]) -> onnx.ModelProto:
    module = Network({name: torch.tensor(array) for name, array in weights.items()})
    return exported(module.requires_grad_(False), torch.zeros(1, 3, 224, 224))
