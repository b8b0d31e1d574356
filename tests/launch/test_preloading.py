"""Imports are done ahead of need, yet a job gets what a new process would."""

import importlib
import os
import signal
import sys
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from harness.launch import Hook, JobError
from tests.launch.support import alive, hang, is_queued, publish, wait_for


class Preload(Hook):
    def warm(self, device):
        importlib.import_module("model")


def value(spec):
    return sys.modules["model"].VALUE


def server(spec):
    return os.getppid()


@pytest.fixture
def model(tmp_path, monkeypatch):
    """Write the module that is preloaded. Each process that has imported it leaves a mark."""
    monkeypatch.setenv("PYTHONDONTWRITEBYTECODE", "1")
    (tmp_path / "imports").mkdir()

    def write(source, folder="source"):
        (tmp_path / folder).mkdir(exist_ok=True)
        mark = f"open(f'{tmp_path}/imports/{{os.getpid()}}', 'w').close()"
        (tmp_path / folder / "model.py").write_text(f"import os\n{source}\n{mark}\n")
        if str(tmp_path / folder) not in sys.path:
            monkeypatch.syspath_prepend(tmp_path / folder)

    return write


@pytest.fixture
def importers(tmp_path):
    return lambda: {int(mark.name) for mark in (tmp_path / "imports").iterdir()}


@pytest.fixture
def warm(start, new_launcher, importers):
    """Run a job, then wait until the imports for the next one are done."""
    run = new_launcher(hooks=[Preload()], start=start)

    def warm(job):
        (result,) = run(job)
        wait_for(lambda: any(map(alive, importers())))
        return result

    return warm


def test_the_next_job_finds_its_imports_done(warm, model, importers, monkeypatch, tmp_path):
    model("VALUE = os.getpid()")
    warm(value)
    ready = importers()
    monkeypatch.setenv("UNRELATED", "1")
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path / "imports")
    assert warm(value) in ready


def test_an_edit_to_a_data_file_that_an_import_read_is_seen(warm, model, tmp_path):
    (settings := tmp_path / "settings.json").write_text("1")
    model(f"VALUE = open('{settings}').read()")
    assert warm(value) == "1"
    settings.write_text("2")
    assert warm(value) == "2"


def test_ranks_get_the_umask_of_the_moment(warm, model):
    model("")
    before = os.umask(0o027)
    try:
        assert warm(lambda spec: os.umask(0)) == 0o027
        os.umask(0o077)
        assert warm(lambda spec: os.umask(0)) == 0o077
    finally:
        os.umask(before)


def test_an_edit_is_seen_even_if_size_and_date_stay(warm, model, tmp_path):
    model("VALUE = 1")
    before = (tmp_path / "source/model.py").stat()
    assert warm(value) == 1
    model("VALUE = 2")
    os.utime(tmp_path / "source/model.py", ns=(before.st_atime_ns, before.st_mtime_ns))
    assert warm(value) == 2


def test_a_module_that_shadows_a_preloaded_one_is_seen(warm, model):
    model("VALUE = 'installed'")
    assert warm(value) == "installed"
    model("VALUE = 'checkout'", folder="checkout")
    assert warm(value) == "checkout"


def test_an_optional_import_that_can_now_succeed_is_seen(warm, model, tmp_path):
    model("try: from extra import VALUE\nexcept ImportError: VALUE = 'absent'")
    assert warm(value) == "absent"
    (tmp_path / "source/extra.py").write_text("VALUE = 'present'")
    assert warm(value) == "present"


@pytest.mark.parametrize("name", ["extra", "model"])
def test_a_module_that_is_written_during_the_imports_is_seen(new_launcher, model, tmp_path, name):
    write = f"with open('{tmp_path}/source/{name}.py', 'w') as file: file.write('VALUE = 2')"
    model(f"try: from extra import VALUE\nexcept ImportError: VALUE = 1\nos.system('sleep 0.05')\n{write}")
    run = new_launcher(hooks=[Preload()])
    assert [run(value), run(value)] == [[1], [2]]


@pytest.mark.parametrize(
    ("name", "source"),
    [
        ("MODEL_MODE", "VALUE = os.getenv('MODEL_MODE')"),
        ("FLAGS_mode", "VALUE = os.popen('echo $FLAGS_mode').read().strip() or None"),  # Unseen, as from C.
    ],
    ids=["python", "native"],
)
def test_a_variable_that_is_read_at_import_is_seen(warm, model, monkeypatch, name, source):
    model(source)
    assert warm(value) is None
    monkeypatch.setenv(name, "fast")
    assert warm(value) == "fast"


@pytest.mark.parametrize(
    ("source", "complaint"),
    [("import absent_package", "No module named 'absent_package'"), ("os._exit(5)", "status 5")],
    ids=["raises", "dies"],
)
def test_imports_that_fail_are_explained_and_tried_again(warm, model, source, complaint):
    model(source)
    with pytest.raises(JobError, match=f"(?s)the imports that ranks need failed: .*{complaint}.*doctor"):
        warm(value)
    model("VALUE = 'mended'")
    assert warm(value) == "mended"


def test_imports_do_not_count_against_the_timeout(start, new_launcher, model):
    model("import time; time.sleep(1.6); VALUE = 1")
    assert new_launcher(hooks=[Preload()], start=start)(value, timeout=1.5) == [1]


def test_old_servers_make_way_for_new_ones(new_launcher, monkeypatch):
    run, servers = new_launcher(), []
    for mode in "abcd":
        monkeypatch.setenv("FLAGS_mode", mode)
        servers += run(server)
    wait_for(lambda: not alive(servers[0]))
    monkeypatch.setenv("FLAGS_mode", "b")
    assert run(server) == [servers[1]]


@pytest.mark.parametrize("generation", [0, 1], ids=["server", "supervisor"])
def test_the_job_after_a_kill_runs(run, generation):
    (pid,) = run(lambda spec: psutil.Process().parents()[generation].pid)
    os.kill(pid, signal.SIGKILL)
    wait_for(lambda: not alive(pid))
    assert run(lambda spec: spec.index, 2) == [0, 1]


def test_a_servers_death_fails_the_job_in_flight_but_not_one_that_waits(
    start, new_launcher, monkeypatch, tmp_path
):
    def stay(spec):
        publish(tmp_path / "pids", f"{os.getpid()} {os.getppid()}")
        hang()

    monkeypatch.setattr("harness.launch.devices.ranks_that_fit_memory", lambda: 1)
    run = new_launcher(start=start)
    threads = ThreadPoolExecutor()
    running = threads.submit(run, stay)
    wait_for((tmp_path / "pids").exists)
    rank, old = map(int, (tmp_path / "pids").read_text().split())
    waiting = threads.submit(run, server)
    threads.shutdown(wait=False)
    wait_for(lambda: is_queued(os.getpid()))
    os.kill(old, signal.SIGKILL)
    assert running.exception().summary == "the warm server died while the job ran"
    assert not alive(rank)
    assert waiting.result() != [old]
