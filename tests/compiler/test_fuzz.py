import fuzz


def test_mutated_driver_lines_give_only_our_errors():
    for seed in range(500):
        fuzz.driver_line(seed)


def test_mutated_program_files_give_only_our_errors(tmp_path):
    for seed in range(300):
        fuzz.program_file(seed, tmp_path)
