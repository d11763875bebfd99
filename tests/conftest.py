from collections import Counter

import pytest
import torch

from rockfuse import api
from support import FAMILIES


def pytest_addoption(parser):
    parser.addoption("--gpu", action="store_true", help="run kernels on the local GPU")


def pytest_configure(config):
    torch.set_num_threads(1)
    torch.backends.cudnn.allow_tf32 = False


def pytest_generate_tests(metafunc):
    """`target` is one chip of each family, and `one_target` just one. With --gpu, both are it."""
    local = [api.resolve_target(None)] if metafunc.config.getoption("--gpu") else None
    if "target" in metafunc.fixturenames and not _is_parametrized(metafunc, "target"):
        metafunc.parametrize("target", local or FAMILIES)
    if "one_target" in metafunc.fixturenames:
        metafunc.parametrize("one_target", local or FAMILIES[:1])


def _is_parametrized(metafunc, name):
    return any(name in mark.args[0] for mark in metafunc.definition.iter_markers("parametrize"))


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    seen = Counter()
    for item in items:
        if mark := item.get_closest_marker("quick_one_in"):
            if seen[item.function] % mark.args[0]:
                item.add_marker(pytest.mark.slow)
            seen[item.function] += 1


@pytest.fixture
def place(request):
    """Where PyTorch's tensors go."""
    return "cuda" if request.config.getoption("--gpu") else "cpu"


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("ROCKFUSE_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))
        patch.setenv("ROCKFUSE_TUNING_DB", str(tmp_path_factory.mktemp("tuning") / "none.db"))
        yield
