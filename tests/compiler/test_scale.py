import json

import pytest

from processes import finish, start

CHAIN = """
import json, resource
from rockfuse.build.workers.pool import POOL

def chain(ops, x, count):
    steps = [lambda x: x * 1.25, ops.tanh, lambda x: x - 0.1, lambda x: x.T, lambda x: x + x.T]
    for number in range(count):
        x = steps[number % 4 if number % 100 else 4](x)
    return x

count, start, g = int(sys.argv[1]), time.perf_counter(), rf.Graph()
g.output("y", chain(rf, g.input("x", (32, 32)), count))
program = rf.compile(g, "gfx942")
seconds = time.perf_counter() - start
POOL.stop()
own, workers = map(resource.getrusage, (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))
print(json.dumps([seconds, own.ru_maxrss + workers.ru_maxrss]))
x = np.random.default_rng(0).normal(size=(32, 32))
np.testing.assert_allclose(rf.load(program, "sim")(x=x)["y"], chain(np, x, count), atol=1e-4)
"""


@pytest.mark.slow
def test_ten_times_the_ops_take_at_most_twelve_times_the_time_and_memory(tmp_path):
    short, long = (
        json.loads(finish(start(CHAIN, it, ROCKFUSE_CACHE_DIR=tmp_path / str(it)), seconds=900)[0])
        for it in (1000, 10_000)
    )
    print(short, long)
    assert long[0] <= 12 * short[0] and long[1] <= 12 * short[1]


def test_importing_loads_nothing_heavy():
    heavy = {"mlir", "llvmlite", "torch", "onnx", "networkx", "hip", "cuda", "rich", "typer"}
    finish(start(f"assert not {heavy} & set(sys.modules)"))
