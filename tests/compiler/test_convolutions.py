import zlib

import pytest

import convolutions


def check_drawn(target, number):
    seed = zlib.crc32(target.encode()) % 1000 * 4000 + number  # each target sees other cases
    case = convolutions.draw(seed)
    convolutions.check(case, target, seed, **convolutions.draw_options(case, target, seed))


@pytest.mark.parametrize("number", range(24))
def test_random_convolution_matches_pytorch(target, number):
    check_drawn(target, number)


@pytest.mark.slow
@pytest.mark.parametrize("number", range(24, 300))
def test_more_random_convolutions_match_pytorch(target, number):
    check_drawn(target, number)
