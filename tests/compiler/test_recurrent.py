import zlib

import pytest

import recurrences


def check_drawn(target, number):
    seed = zlib.crc32(target.encode()) % 1000 * 2100 + number  # each target sees other cases
    case = recurrences.draw(seed)
    program = recurrences.check(case, target, seed)
    assert {it.solver for it in program.kernels} - {""} == {f"rnn_{case.strategy}"}


@pytest.mark.parametrize("number", range(6))
def test_random_network_matches_pytorch(target, number):
    check_drawn(target, number)


@pytest.mark.slow
@pytest.mark.parametrize("number", range(6, 63))
def test_more_random_networks_match_pytorch(target, number):
    check_drawn(target, number)
