import pytest
import torch
from torch import nn

import rockfuse as rf
import rockfuse.torch


def test_training_is_two_programs_and_nothing_runs():
    model = nn.Sequential(nn.BatchNorm1d(4))
    found = rockfuse.torch.explain(model, torch.randn(6, 4) + 3, target="sm_90", dynamic=True)
    assert [(it.target, bool(it.symbols)) for it in found.programs] == [("sm_90", True)] * 2
    assert found.left == [] and not model[0].running_mean.any()
    launches = len(found.programs[1].launches)
    assert f"graph 1, backward, for sm_90: {launches} launch" in str(found)
    assert str(found).startswith("1 graph, 2 programs")


def test_ops_that_are_left_and_graph_breaks_are_shown():
    def function(x):
        x = torch.special.zeta(x + 1, 2)
        torch._dynamo.graph_break()
        return x.t() + 1

    found = rockfuse.torch.explain(function, torch.randn(3, 3), target="gfx1100")
    (left,) = found.left
    assert "zeta" in left and f"left to PyTorch:\n  {left}" in str(found)
    assert "graph breaks:\n  test_torch_explain.py:" in str(found)
    assert len(found.programs) == 2 and "graph 2, inference, for gfx1100: 1 launch," in str(found)


@pytest.mark.parametrize("options", [{"target": "gfx1"}, {"taget": "gfx942"}])
def test_a_mistake_is_named(options):
    with pytest.raises(rf.Error, match=r"gfx1|taget"):
        rockfuse.torch.explain(nn.ReLU(), torch.ones(2), **options)
