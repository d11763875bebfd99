from functools import cache

import numpy as np
import pytest
import torch

import demo
import resnet
import rockfuse as rf
import support
from rockfuse.verification.accuracy import relative_error

IMAGE = support.random((1, 3, 224, 224), "float16")
slow = pytest.mark.slow


@cache
def resnet18():
    """The published weights, and PyTorch's logits with them in float64."""
    try:
        weights = resnet.pretrained(18)
    except OSError as error:
        pytest.skip(f"the weights cannot be downloaded: {error}")
    exact = {key: support.to_torch(it) for key, it in weights.items()}
    return weights, resnet.forward(torch.nn.functional, support.to_torch(IMAGE), exact).numpy()


@pytest.mark.filterwarnings("ignore:no GPU")
def test_demo(capsys):
    assert demo.main() == 0
    assert "conv2d + batch_norm + relu" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("target", "dtype"),
    [
        ("gfx942", "float16"),
        pytest.param("gfx942", "float32", marks=slow),
        *(
            pytest.param(target, dtype, marks=slow)
            for target in ("gfx1100", "gfx1201")
            for dtype in ("float16", "float32")
        ),
    ],
)
def test_resnet18_matches_pytorch(target, dtype):
    weights, expected = resnet18()
    program = rf.compile(resnet.build(weights, dtype=dtype), target)
    logits = support.run(program, {"image": IMAGE.astype(dtype)})["logits"]
    assert relative_error(logits, expected) < {"float16": 1e-2, "float32": 1e-4}[dtype]
    assert np.argmax(logits) == np.argmax(expected)


@pytest.mark.parametrize(
    "target", support.slow_except("gfx942", sorted({*support.AMD_TARGETS, *support.OLDER_TARGETS}))
)
def test_resnet50_takes_few_launches_and_does_not_spill(target):
    program = rf.compile(resnet.build(resnet.seeded(50), batch=128), target)
    assert len(program.launches) <= 60
    assert not any(kernel.resources.spilled_registers for kernel in program.kernels)
