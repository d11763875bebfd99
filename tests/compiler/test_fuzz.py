import pytest

import fuzz
from command import rockfuse


def test_mutated_driver_lines_give_only_our_errors():
    for seed in range(500):
        fuzz.driver_line(seed)


def test_mutated_program_files_give_only_our_errors(tmp_path):
    for seed in range(300):
        fuzz.program_file(seed, tmp_path)


@pytest.mark.parametrize("flags", ["-l 2147483647", "-n 2,1 -k 2147483647"])
def test_a_line_too_large_to_build_is_refused_at_once(flags):
    assert "must be from 1 to" in rockfuse("driver", f"rnn {flags}", status=2).err
