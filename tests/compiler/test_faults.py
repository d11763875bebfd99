"""Each fault ends in recovery or a clear error, and leaves old files whole and no worker behind."""

import os
import signal
import sqlite3
from contextlib import closing

import numpy as np
import pytest

import rockfuse as rf
from processes import finish, start, wait_until, workers_of
from rockfuse.build import cache
from rockfuse.build.tuning_database import Database, Result
from rockfuse.build.workers.protocol import Choice, Key
from support import graph_of, random

# A limit on the size of files fails a write as a full disk does; by default it kills the process.
LIMIT_FILES = """
    import resource
    def limit_files(nbytes):
        signal.signal(signal.SIGXFSZ, signal.SIG_DFL if "kill" in sys.argv else signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        resource.setrlimit(resource.RLIMIT_FSIZE, (nbytes, resource.RLIM_INFINITY))
"""
STATUS = {"full": 0, "kill": -signal.SIGXFSZ}


@pytest.mark.parametrize("fault", STATUS)
@pytest.mark.parametrize("save", ["model.program.save", "model.save_state_dict"])
def test_a_save_that_is_cut_short_leaves_the_old_file(save, fault, tmp_path):
    (path := tmp_path / "old").write_bytes(b"the old file")
    script = f"""
    model = rf.load(rf.compile(graph(), "gfx942"), "sim")
    limit_files(5000)
    assert "cannot write" in refusal(lambda: {save}(sys.argv[1]))
    """
    finish(start(LIMIT_FILES + script, path, fault), STATUS[fault])
    assert path.read_bytes() == b"the old file"
    assert fault == "kill" or list(tmp_path.iterdir()) == [path]


@pytest.mark.parametrize("fault", STATUS)
def test_a_tuning_run_that_is_cut_short_keeps_earlier_results(fault, tmp_path):
    database, key = Database(tmp_path / "tuning.db"), Key("an earlier problem", "", "")
    database.record("gfx942", key, result := Result(Choice("direct", {}), 1e-5, 3))
    script = """
    from rockfuse.build.tuning_database import Choice, Database, Key, Result
    limit_files(os.path.getsize(sys.argv[1]) + 5000)
    def fill():
        for number in range(1000):
            Database(sys.argv[1]).record("gfx1100", Key(str(number) * 99, "", ""), result)
    result = Result(Choice("direct", {}), None, 1)
    assert "tuning database" in refusal(fill)
    """
    finish(start(LIMIT_FILES + script, database.path, fault), STATUS[fault])
    assert database.results("gfx942") == {key: result} and database.results("gfx1100")
    with closing(sqlite3.connect(database.path)) as connection:
        assert connection.execute("PRAGMA integrity_check").fetchall() == [("ok",)]


def test_a_compile_on_a_full_disk_says_so_and_spoils_nothing(tmp_path):
    script = """
    from rockfuse.build.workers.pool import POOL
    limit_files(300)
    message = refusal(lambda: rf.compile(graph(), "gfx942"))
    assert "too large" in message and "Traceback" not in message, message
    limit_files(resource.RLIM_INFINITY)
    POOL.stop()
    check(rf.compile(graph(), "gfx942"))
    """
    finish(start(LIMIT_FILES + script, ROCKFUSE_CACHE_DIR=tmp_path, PYTHONDONTWRITEBYTECODE=1))


def test_two_processes_share_a_cache_and_damage_to_it_is_mended(tmp_path):
    script = 'check(rf.compile(graph(), "gfx942"))'
    for process in [start(script, ROCKFUSE_CACHE_DIR=tmp_path) for _ in range(2)]:
        finish(process)
    entries = {path: path.read_bytes() for path in (tmp_path / "kernels").iterdir()}
    for number, (path, data) in enumerate(entries.items()):
        path.write_bytes([b"", data[:-9], data[:99] + b"?" + data[100:]][number % 3])
    finish(start(script, ROCKFUSE_CACHE_DIR=tmp_path))
    assert all(len(path.read_bytes()) == len(data) for path, data in entries.items())


def test_a_cache_that_cannot_be_written_only_costs_time(tmp_path):
    (tmp_path / "a file").touch()  # permissions would not hold root back
    script = 'check(rf.compile(graph(), "gfx942"))'
    finish(start(script, ROCKFUSE_CACHE_DIR=tmp_path / "a file" / "cache"))


def test_the_cache_keeps_to_its_bound_and_what_was_used_last(tmp_path, monkeypatch):
    monkeypatch.setenv("ROCKFUSE_CACHE_DIR", str(tmp_path))
    monkeypatch.setenv("ROCKFUSE_CACHE_MB", "1")
    cache.put(["favourite"], b"kept")
    for number in range(100):
        cache.put([str(number)], bytes(50_000))
        assert cache.get(["favourite"]) == b"kept"
        assert sum(it.stat().st_size for it in tmp_path.glob("*/*")) <= 1 << 20
    assert cache.get(["99"]) and not cache.get(["0"])


def test_the_cache_tells_bounds_options_and_compilers_apart(monkeypatch):
    def compiled(bound, **options):
        g = rf.Graph()
        g.output("y", g.input("x", (rf.Dim("n", bound), 64)) @ random((64, 64)))
        return rf.compile(g, "gfx942", **options)

    assert [compiled(bound).symbols for bound in (8, 16)] == [{"n": 8}, {"n": 16}]
    assert "xf32" not in compiled(8).kernels[0].assembly
    assert "xf32" in compiled(8, allow_tf32=True).kernels[0].assembly
    cache.put(["a key"], b"a value")
    monkeypatch.setattr(cache, "_compiler_digest", lambda: b"another compiler")
    assert cache.get(["a key"]) is None


def compiling(folder, script="rf.compile(graph(), 'gfx942')", **variables):
    """A process whose compile is held up, because its worker has been stopped."""
    process = start(script, ROCKFUSE_CACHE_DIR=folder, ROCKFUSE_WORKERS=1, **variables)
    (worker,) = wait_until(lambda: workers_of(process.pid))
    os.kill(worker, signal.SIGSTOP)
    return process, worker


def test_a_worker_that_dies_is_replaced(tmp_path):
    process, worker = compiling(tmp_path, "check(rf.compile(graph(), 'gfx942'))")
    os.kill(worker, signal.SIGKILL)
    finish(process)
    assert not workers_of(process.pid)


def test_a_worker_is_kept_until_it_has_grown(tmp_path):
    script = """
    from rockfuse.build.workers import pool
    check(rf.compile(graph(), "gfx942"))
    (first,) = pool.POOL._idle
    check(rf.compile(graph(9), "gfx942"), 9)
    assert pool.POOL._idle == [first] and first.resident_bytes() > 50_000_000
    pool._MAX_WORKER_BYTES = 50_000_000
    check(rf.compile(graph(10), "gfx942"), 10)
    assert first.process.returncode is not None and not pool.POOL._idle
    """
    finish(start(script, ROCKFUSE_CACHE_DIR=tmp_path, ROCKFUSE_WORKERS=1))


def test_workers_that_keep_dying_are_an_error(tmp_path):
    process, first = compiling(tmp_path, "print(refusal(lambda: rf.compile(graph(), 'gfx942')))")
    os.kill(first, signal.SIGKILL)
    os.kill(wait_until(lambda: set(workers_of(process.pid)) - {first}).pop(), signal.SIGKILL)
    assert "out of memory?" in finish(process)[0]


def test_a_worker_that_hangs_is_stopped(tmp_path):
    script = "print(refusal(lambda: rf.compile(graph(), 'gfx942')))"
    process, _ = compiling(tmp_path, script, ROCKFUSE_COMPILE_TIMEOUT=2)
    assert "no answer in 2 s" in finish(process)[0]
    assert not workers_of(process.pid)


def test_ctrl_c_ends_the_command_quietly(tmp_path):
    (model := tmp_path / "model.py").write_text("from __main__ import graph")
    (old := tmp_path / "old.rfp").write_bytes(b"the old file")
    script = f"""
    from rockfuse.cli.main import main
    signal.signal(signal.SIGINT, signal.default_int_handler)
    sys.argv = ["rockfuse", "compile", "{model}:graph", "-o", "{old}", "--target", "gfx942"]
    main()
    """
    process, _ = compiling(tmp_path, script)
    process.send_signal(signal.SIGINT)
    assert "Traceback" not in finish(process, 130)[1]
    assert not workers_of(process.pid) and old.read_bytes() == b"the old file"


def test_workers_end_with_a_parent_that_is_killed(tmp_path):
    process, worker = compiling(tmp_path)
    process.kill()
    os.kill(worker, signal.SIGCONT)
    finish(process, -signal.SIGKILL)
    wait_until(lambda: not workers_of(process.pid))


@pytest.mark.parametrize(
    ("action", "message"),
    [
        (lambda g: g.input("x", (1,) * 33), "33 axes, past the limit of 32"),
        (lambda g: g.input("x", (1 << 21, 1 << 20)), "limit of 1,099,511,627,776 elements"),
        (lambda g: g.input("x", (1,)).expand(0, 1 << 70), "limit of"),
    ],
)
def test_a_tensor_past_the_limits_is_refused(action, message):
    with pytest.raises(rf.Error, match=message):
        action(rf.Graph())


def test_a_graph_past_the_limit_is_refused():
    graph, _ = graph_of(lambda ops, x: x, np.zeros(1, np.float32))
    graph.nodes *= 1_000_000
    with pytest.raises(rf.Error, match="limit of 1,000,000 primitive"):
        graph.input("z", (1,))


def test_a_child_forked_amid_other_threads_work_compiles_and_runs():
    script = """
        import threading
        g = rf.Graph()
        first, second = (g.parameter(name, np.zeros(1 << 16, np.float32)) for name in "ab")
        g.update(first, first + 1)
        g.update(second, second + 1)
        g.output("y", first.sum())
        model, program = rf.load(rf.compile(g), "sim"), rf.compile(graph())
        model()
        stop = threading.Event()

        def repeat(work):
            while not stop.is_set():
                work()

        for work in (model, lambda: check(program)):
            threading.Thread(target=repeat, args=[work]).start()
        statuses = []
        for turn in range(6):
            time.sleep(0.02)
            if not (child := os.fork()):
                signal.alarm(60)
                model()
                check(program if turn else rf.compile(graph(9)), 8 if turn else 9)
                os._exit(len(np.unique(list(model.state_dict().values()))) - 1)
            statuses.append(os.waitpid(child, 0)[1])
        stop.set()
        assert statuses == [0] * 6, statuses
        check(rf.compile(graph(10)), 10)
    """
    finish(start(script))
