import pytest

import random_graphs
from support import FAMILIES


@pytest.mark.parametrize("number", range(6))
def test_a_random_graph_matches_the_reference(number, target):
    random_graphs.check(number * len(FAMILIES) + [*FAMILIES, target].index(target), target)
