import pytest

import random_graphs
from support import FAMILIES


@pytest.mark.parametrize("number", range(6))
@pytest.mark.quick_one_in(3)
def test_a_random_graph_matches_the_reference(number, target):
    random_graphs.check(number * len(FAMILIES) + [*FAMILIES, target].index(target), target)


@pytest.mark.parametrize(
    "number",
    [*range(2), *(pytest.param(number, marks=pytest.mark.slow) for number in range(2, 40))],
)
def test_a_random_graph_holds_on_hard_data(number, target):
    random_graphs.check_hard(number * len(FAMILIES) + [*FAMILIES, target].index(target), target)


@pytest.mark.slow
@pytest.mark.parametrize("number", range(100, 130))
def test_a_random_graph_with_open_axes_matches_at_each_size(number, target):
    seed = number * len(FAMILIES) + [*FAMILIES, target].index(target)
    random_graphs.check(seed, target, open_odds=1)


@pytest.mark.quick_one_in(20)
@pytest.mark.parametrize("seed", range(200, 240))
def test_a_random_graph_may_be_cut_anywhere(seed, one_target):
    random_graphs.check(seed, one_target, read_backs=3)
