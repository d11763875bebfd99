import os
import socket
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F

import distributed
from support import assert_close


@pytest.mark.slow
def test_two_ranks_get_the_gradients_of_the_whole_batch(tmp_path):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    launcher += ["--master-addr=127.0.0.1", f"--master-port={port}"]
    script = [distributed.__file__, "--steps=1", f"--gradients={tmp_path / 'gradients.pt'}"]
    environment = {**os.environ, "GLOO_SOCKET_IFNAME": "lo", "CUDA_VISIBLE_DEVICES": ""}
    done = subprocess.run(launcher + script, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "rockfuse leaves" not in done.stderr

    torch.manual_seed(0)
    network, (signals, labels) = distributed.Network(torch.nn.LSTM).double(), distributed.batch(0)
    F.cross_entropy(network(signals.double()), labels).backward()
    gradients = torch.load(tmp_path / "gradients.pt")
    for name, parameter in network.named_parameters():
        assert_close(gradients[name].numpy(), parameter.grad, 1e-5)
