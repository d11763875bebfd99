import sqlite3
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest

import recurrences
import rockfuse as rf
import support
from command import rockfuse
from rockfuse.build import compilation
from rockfuse.build.tuning_database import Database, Result
from rockfuse.build.workers.protocol import Choice, Key
from rockfuse.miopen import jobs, lines
from rockfuse.tuning import search

pytestmark = pytest.mark.filterwarnings("ignore:there is no gfx")
LINE = "convfp16 -n 2 -c 16 -H 12 -W 12 -k 32 -F 1"
SIMULATED = ["--device", "sim", "--target", "gfx942"]
KEY = Key("gemm", "", "")


@pytest.fixture(autouse=True)
def database(tmp_path, monkeypatch):
    monkeypatch.setenv("ROCKFUSE_TUNING_DB", str(path := tmp_path / "a folder" / "tuning?.db"))
    return Database(path)


def network():
    g, w = rf.Graph(), support.random((16, 8, 3, 3), "float16") / np.float16(8)
    x = g.input("x", (rf.Dim("batch", max=3), 8, 6, 6), "float16")
    features = rf.conv2d(x, w).relu().flatten(2)
    weights = recurrences.weights_of(recurrences.Case(dtype="float16", width=16))
    g.output("y", rf.lstm(features, weights, batch_first=True)[0])
    return g, {"x": support.random((2, 8, 6, 6), "float16")}


def test_every_compile_takes_what_tuning_recorded(one_target, database, monkeypatch):
    monkeypatch.setattr(search.Limits.__init__, "__defaults__", (3, 60.0))
    graph, inputs = network()
    rf.compile(graph, one_target, tune=True)
    results = database.results(one_target)
    assert [key.problem.split()[0] for key in results] == ["conv", "gemm", "rnn"]
    assert "maximumf" in next(iter(results)).fusion

    # Make the last candidate of each the fastest.
    source, options = compilation.Source.of(graph), support.Options(one_target)
    for outcome in search.tune(source, options, None, database, search.Limits(8), again=True):
        database.record(one_target, outcome.site.key, Result(outcome.trials[-1].choice, 1e-9, 8))
    program = rf.compile(graph, one_target)
    for result in database.results(one_target).values():
        wanted = {
            key: it
            for key, it in result.choice.config.items()
            if key.startswith(("block", "slices"))
        }
        assert any(wanted.items() <= kernel.config.items() for kernel in program.kernels)
    support.assert_close(support.run(program, inputs)["y"], rf.reference(graph, inputs)["y"], 5e-3)


def test_without_a_gpu_it_says_so_and_records_no_time(database):
    first = rockfuse("tune", LINE, *SIMULATED, "--iterations", 4, "--json")
    assert "ranked by the cost model alone" in first.err
    (result,) = database.results("gfx942").values()
    assert result.seconds is None and result.candidates == 4 and "block_m" in result.choice.config
    assert "known already" in rockfuse("tune", LINE, *SIMULATED).out

    (cut,) = rockfuse("tune", LINE, *SIMULATED, "--seconds", 1e-3, "--again", "--json").json
    assert cut["trials"] == first.json[0]["trials"][:1]


def test_a_wrong_candidate_is_out(monkeypatch):
    build = compilation.build

    def sabotaged(source, options, choices):
        program = build(source, options, choices)
        wrong = any(it.config == first for it in choices.values())
        return replace(program, launches=()) if wrong else program

    arguments = ["tune", LINE, *SIMULATED, "--iterations", 2, "--again", "--json"]
    first = rockfuse(*arguments).json[0]["config"]
    monkeypatch.setattr(compilation, "build", sabotaged)
    outcome = rockfuse(*arguments)
    assert "its result is wrong" in outcome.err and outcome.json[0]["config"] != first


def test_an_interrupted_run_keeps_what_it_finished(database, monkeypatch):
    real = search._try_candidates

    def interrupted(site, *arguments):
        if "bwd" in site.key.problem:
            raise KeyboardInterrupt
        return real(site, *arguments)

    monkeypatch.setattr(search, "_try_candidates", interrupted)
    rockfuse("tune", f"{LINE} -F 3", *SIMULATED, "--iterations", 1, status=130)
    assert [key.problem.split()[0] for key in database.results("gfx942")] == ["conv"]


def test_writers_side_by_side_lose_nothing_and_the_best_time_stays(database):
    def record(number):
        seconds = None if number % 3 == 0 else 1.0 + number
        for key in (KEY, KEY._replace(problem=str(number))):
            database.record("gfx942", key, Result(Choice("", {"number": number}), seconds, 1))

    with ThreadPoolExecutor(8) as threads:
        list(threads.map(record, range(24)))
    results = database.results("gfx942")
    assert len(results) == 25 and results[KEY].choice.config == {"number": 1}
    assert not database.results("gfx1100")


def test_a_stored_config_is_kept_at_an_occupancy_that_no_search_tries(database):
    """The first release counted twice as many registers for gfx908."""
    line = "convint8 -n 8 -c 64 -H 8 -W 8 -k 64 -y 1 -x 1 -F 1 -S implicit_gemm_fma"
    rockfuse("tune", line, "--target=gfx908", "--device=sim", "--iterations", 1)
    ((key, result),) = database.results("gfx908").items()
    tile = {"block_m": 256, "block_n": 64, "block_k": 64, "waves_m": 4, "waves_n": 1, "stages": 1}
    database.record("gfx908", key, Result(Choice(result.choice.solver, tile), 1.0, 1))
    (scanned,) = lines.scan(line)
    graph = jobs.read(scanned).problem.graph()
    program = rf.compile(graph, "gfx908", solver="implicit_gemm_fma")
    assert tile in [kernel.config for kernel in program.kernels]


def test_a_config_that_no_longer_fits_is_passed_over(database):
    rockfuse("tune", LINE, *SIMULATED, "--iterations", 1)
    ((key, result),) = database.results("gfx942").items()
    for seconds, config in enumerate([{**result.choice.config, "block_m": 7}, {"unheard_of": 1}]):
        database.record("gfx942", key, Result(Choice("gone", config), 2.0 - seconds, 1))
        assert " ok" in rockfuse("driver", LINE, *SIMULATED).out


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda path: path.write_bytes(b"not a database" * 99), "not a database"),
        (lambda path: sqlite3.connect(path).execute("PRAGMA user_version = 9"), "version 9"),
        (
            lambda path: sqlite3.connect(path).execute("PRAGMA application_id = 1"),
            "another program",
        ),
    ],
)
def test_a_database_that_cannot_be_used_is_named_and_left_alone(database, spoil, message):
    database.record("gfx942", KEY, Result(Choice("", {}), None, 1))
    spoil(database.path)
    before = database.path.read_bytes()
    assert message in rockfuse("tune", LINE, *SIMULATED, status=2).err
    with pytest.warns(UserWarning, match=f"{message}.*compiling without it"):
        rf.compile(network()[0], "gfx942")
    assert database.path.read_bytes() == before
