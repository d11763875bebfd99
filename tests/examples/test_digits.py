import pytest
import torch

import digits
import rockfuse as rf
import support

pytestmark = pytest.mark.filterwarnings("ignore:no GPU")
pytest.importorskip("sklearn")


@pytest.mark.slow
def test_reaches_95_percent(tmp_path):
    assert digits.main(["--plot", str(plot := tmp_path / "loss.png")]) > 0.95
    assert plot.read_bytes().startswith(b"\x89PNG")


def test_the_first_20_steps_follow_pytorch(one_target):
    model = support.load(rf.compile(digits.build(dropout=0), one_target))
    p = {name: support.to_torch(array) for name, array in digits.starting_weights().items()}
    trained = [
        it.requires_grad_() for name, it in p.items() if name[:-1] not in ("mean", "variance")
    ]
    optimizer = torch.optim.SGD(trained, lr=0.03, momentum=0.9, weight_decay=1e-4)
    for batch in digits.batches(digits.read_digits()[0], 0, 20):
        images, labels = map(support.to_torch, batch.values())
        logits = digits.network(torch.nn.functional, images, p, True, 0)
        loss = torch.nn.functional.cross_entropy(logits, labels)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        support.assert_close(model.run(batch)["loss"], loss, 1e-4)


@pytest.mark.slow
def test_a_resumed_run_ends_with_the_same_bits(tmp_path):
    def train(name, steps):
        files = ["--checkpoint", str(tmp_path / name), "--plot", str(tmp_path / "loss.png")]
        digits.main(["--steps", str(steps), "--autocast", "float16", *files])
        return (tmp_path / name).read_bytes()

    assert train("resumed", 5) != train("whole", 12) == train("resumed", 12)
