"""What ONNX Runtime's quantizer writes, beside ONNX Runtime."""

import re
from functools import cache

import numpy as np
import onnx
import pytest
import torch
from onnx import numpy_helper
from onnxruntime.quantization import QuantType
from torch import nn

import quantizing
import resnet
import rockfuse as rf
from onnx_checks import check, onnx_runtime, parse
from rockfuse.verification.accuracy import relative_error
from support import random, run

ASYMMETRIC = {"activation_type": QuantType.QUInt8, "weight_type": QuantType.QUInt8}


class Lambda(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.forward = function


LAYERS = {
    "conv": lambda: nn.Conv2d(16, 24, 3, 2, 1),
    "depthwise": lambda: nn.Sequential(nn.Conv2d(16, 16, 3, 1, 1, groups=16), nn.ReLU6()),
    "transposed": lambda: nn.ConvTranspose2d(16, 8, 4, 2, 1),
    "linear": lambda: nn.Sequential(nn.Flatten(), nn.Linear(16 * 81, 40)),
    "matmul": lambda: nn.Linear(9, 20, bias=False),
    "average": lambda: nn.Sequential(nn.Conv2d(16, 8, 1), nn.AvgPool2d(3, 2, 1)),
    "global": lambda: nn.Sequential(nn.Conv2d(16, 8, 1), nn.AdaptiveAvgPool2d(1)),
    "leaky": lambda: nn.LeakyReLU(0.2),
    "sigmoid": lambda: nn.Sigmoid(),
    "softmax": lambda: nn.Softmax(1),
    "add": lambda: Lambda(lambda x: x + x.transpose(2, 3)),
    "mul": lambda: Lambda(lambda x: x * x.transpose(2, 3)),
    "cat": lambda: Lambda(lambda x: nn.functional.max_pool2d(torch.cat([x, x * x], 1), 2)),
}


def last_scale(model):
    """The quantization step of the output."""
    (last,) = (node for node in model.graph.node if node.output[0] == "y")
    assert last.op_type == "DequantizeLinear"
    return next(
        numpy_helper.to_array(it) for it in model.graph.initializer if it.name == last.input[1]
    )


def cases():
    for name in LAYERS:
        yield name, "qdq", {"per_channel": name != "transposed"}
        if name != "transposed":
            yield name, "operators", ASYMMETRIC


@pytest.mark.parametrize(("name", "form", "options"), list(cases()))
@pytest.mark.quick_one_in(2)
def test_a_layer_agrees_to_one_step(name, form, options, one_target):
    torch.manual_seed(0)
    x = random((3, 16, 9, 9)) + 1
    model = quantizing.exported(LAYERS[name](), torch.tensor(x))
    model = quantizing.quantized(model, form, [{"x": x}], **options)
    inputs = {"x": random((2, 16, 9, 9), seed=1) * 1.5 + 1}
    actual = run(rf.compile(rf.from_onnx(model), one_target), inputs)["y"]
    steps = abs(actual - onnx_runtime(model)(inputs)["y"]) / last_scale(model)
    assert steps.max() < 1.01 and steps.mean() < 0.02


@pytest.mark.parametrize("name", ["conv", "linear", "matmul"])
@pytest.mark.parametrize("weights", [QuantType.QUInt8, QuantType.QInt8])
def test_dynamic_quantization_is_exact(name, weights, one_target):
    torch.manual_seed(0)
    model = quantizing.exported(LAYERS[name](), torch.zeros(1, 16, 9, 9))
    # Seven bits, or else ONNX Runtime's sums saturate on a CPU that lacks VNNI.
    model = quantizing.quantized(model, "dynamic", weight_type=weights, reduce_range=True)
    calls = [{"x": random((2, 16, 9, 9)) + 1}, {"x": np.zeros((1, 16, 9, 9), np.float32)}]
    check(model, *calls, target=one_target)


def test_conv_integer_is_one_convolution(one_target):
    w = random((8, 16, 3, 3), "int8").view(np.uint8)
    body = "y = ConvInteger<pads = [1, 2, 0, 1]>(x, w, a, b)"
    model = parse("uint8[n, 16, h, 9] x, uint8 a", body, w=w, b=np.uint8(7))
    calls = (
        {"x": random((2, 16, h, 9), "int8").view(np.uint8), "a": np.uint8([h * 20])[0, ...]}
        for h in (2, 11)
    )
    check(model, *calls, target=one_target)
    graph = rf.from_onnx(model)
    assert [node.kind for node in graph.nodes].count("conv") == 1


def test_weights_that_are_cast_stay_in_8_bits(one_target):
    body = "wide = Cast<to = 1>(w) scaled = Mul(wide, scales) y = MatMul(x, scaled)"
    model = parse("float[n, 96] x", body, w=random((96, 80), "int8"), scales=random((80,)) / 999)
    check(model, {"x": random((5, 96))}, target=one_target)
    assert max(it.nbytes for it in rf.compile(rf.from_onnx(model)).weights.values()) == 96 * 80


def test_a_dynamically_quantized_lstm(one_target):
    class Recurrent(nn.LSTM):
        def forward(self, x):
            return super().forward(x)[0]

    torch.manual_seed(0)
    module, x = Recurrent(24, 32, batch_first=True, bidirectional=True), random((2, 7, 24))
    model = quantizing.exported(module, torch.tensor(x))
    model = quantizing.quantized(model, "dynamic", per_channel=True, reduce_range=True)
    assert "DynamicQuantizeLSTM" in {node.op_type for node in model.graph.node}
    actual = run(rf.compile(rf.from_onnx(model), one_target), {"x": x})["y"]
    expected = onnx_runtime(model)({"x": x})["y"]
    assert abs(actual - expected).max() < np.ptp(expected) / 255


def downloaded(function, *arguments):
    try:
        return function(*arguments)
    except OSError as error:
        pytest.skip(f"the model cannot be downloaded: {error}")


@cache
def photos():
    from sklearn.datasets import load_sample_images

    pixels = np.stack([image[100:324, 200:424] for image in load_sample_images().images]) / 255
    pixels = (pixels - (0.485, 0.456, 0.406)) / (0.229, 0.224, 0.225)
    return pixels.transpose(0, 3, 1, 2).astype(np.float32)


@pytest.mark.slow
@pytest.mark.parametrize("form", quantizing.FORMS)
def test_resnet18(form, one_target):
    """A tie that rounds the other way spreads, so two runtimes agree only as a share of what
    quantization itself costs.
    """
    plain, inputs = quantizing.resnet(downloaded(resnet.pretrained, 18)), {"x": photos()[1:]}
    options = {"weight_type": QuantType.QUInt8} if form == "dynamic" else {"per_channel": True}
    model = quantizing.quantized(plain, form, [{"x": photos()}], **options)
    actual = run(rf.compile(rf.from_onnx(model), one_target), inputs)["y"]
    expected, exact = (onnx_runtime(own)(inputs)["y"] for own in (model, plain))
    print(relative_error(actual, expected), relative_error(expected, exact))
    assert relative_error(actual, expected) < relative_error(expected, exact)
    assert actual.argmax() == expected.argmax()


@pytest.mark.slow
def test_minilm(one_target):
    from huggingface_hub import hf_hub_download

    model, plain = (
        onnx.load(downloaded(hf_hub_download, "Xenova/all-MiniLM-L6-v2", f"onnx/{name}.onnx"))
        for name in ("model_quantized", "model")
    )
    program = rf.compile(rf.from_onnx(model), one_target)
    assert sum(array.nbytes for array in program.weights.values()) < 1.05 * model.ByteSize()
    for ids in ([[101, 7592, 2088, 102]], [[101, 1996, 4937, 2938, 2006, 1996, 13523, 102]] * 2):
        ids = np.array(ids)
        inputs = {"input_ids": ids, "attention_mask": ids * 0 + 1, "token_type_ids": ids * 0}
        (actual,), (expected,), (exact,) = (
            results.values()
            for results in (
                run(program, inputs),
                onnx_runtime(model)(inputs),
                onnx_runtime(plain)(inputs),
            )
        )
        print(relative_error(actual, expected), relative_error(expected, exact))
        assert relative_error(actual, expected) < relative_error(expected, exact)


@cache
def quantized_resnet50():
    plain = quantizing.resnet(resnet.seeded(50))
    return quantizing.quantized(plain, "qdq", [{"x": random((1, 3, 224, 224))}], per_channel=True)


@pytest.mark.slow
@pytest.mark.parametrize("chip", ["gfx942", "gfx1100", "gfx1201"])
def test_resnet50_takes_few_launches_of_8_bit_instructions_and_does_not_spill(chip):
    program = rf.compile(rf.from_onnx(quantized_resnet50(), {"batch": [128]}), chip)
    plain = rf.compile(resnet.build(resnet.seeded(50), batch=128), chip)
    print(len(program.launches), len(plain.launches))
    assert len(program.launches) <= len(plain.launches) + 5
    assert not any(kernel.resources.spilled_registers for kernel in program.kernels)
    launched = (program.kernels[launch.kernel] for launch in program.launches)
    products = [kernel for kernel in launched if '"rock.gemm"' in kernel.source]
    assert len(products) == 54
    assert all(re.search(r"v_(mfma|wmma)_i32_\w+iu?8", kernel.assembly) for kernel in products)
