"""Nothing of a job outlives it, however it or its pytest run ends."""

import json
import os
import signal
import subprocess
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from pathlib import Path

import psutil
import pytest

from harness.launch import JobError
from tests.launch.litter import leftovers, litter
from tests.launch.support import PATIENCE, alive, hang, wait_for

ENDINGS = {"success": lambda: None, "error": lambda: 1 / 0, "crash": os.abort}


@pytest.mark.parametrize("ending", ENDINGS)
def test_a_job_leaves_nothing_by_the_time_it_returns(run, tmp_path, ending):
    def job(spec):
        litter(tmp_path / "litter", spec.scratch)
        ENDINGS[ending]()

    with nullcontext() if ending == "success" else pytest.raises(JobError):
        run(job)
    assert leftovers(tmp_path / "litter") == []


def test_the_end_of_one_job_spares_the_daemons_of_another(run, tmp_path):
    def long(spec):
        litter(tmp_path / "litter")
        wait_for((tmp_path / "go").exists)

    with ThreadPoolExecutor() as threads:
        running = threads.submit(run, long)
        try:
            wait_for((tmp_path / "litter").exists)
            run(lambda spec: None)
            assert leftovers(tmp_path / "litter") == json.loads((tmp_path / "litter").read_text())
        finally:
            (tmp_path / "go").touch()
        running.result()


def test_shared_memory_of_a_worker_that_died_before_its_rank_is_removed(run):
    def job(spec):
        worker = subprocess.Popen(["true"])
        os.waitid(os.P_PID, worker.pid, os.WEXITED | os.WNOWAIT)
        batch = Path(f"/dev/shm/paddle_{worker.pid}_0")
        batch.touch()
        spec.__dict__["worker"] = worker  # Or it would be reaped here.
        return batch

    assert not run(job)[0].exists()


def test_a_dead_servers_job_leaves_nothing(fail, tmp_path):
    def job(spec):
        litter(tmp_path / "litter", spec.scratch.parent)
        os.kill(os.getppid(), signal.SIGKILL)
        hang()

    assert "server died" in str(fail(job))
    assert leftovers(tmp_path / "litter") == []


HANGING_TEST = """
from pathlib import Path
from tests.launch.litter import litter
from tests.launch.support import hang

def test_hangs(launch):
    launch(lambda rank: (litter(Path(f"litter.{rank.index}")), hang()), "dp2")
"""
NO_PADDLE = ("--multigpu-preload=", "--multigpu-device=cpu")


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL], ids=lambda n: n.name)
def test_a_signal_to_pytest_leaves_nothing(start, number, python, tmp_path, monkeypatch, new_launcher):
    (tmp_path / "test_it.py").write_text(HANGING_TEST)
    with tempfile.TemporaryDirectory() as temporary:
        session = python(
            *("-m", "pytest", *NO_PADDLE, f"--multigpu-start={start}"),
            env={**os.environ, "TMPDIR": temporary},
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # A shell's `&` ignores it.
        )
        lists = [tmp_path / "litter.0", tmp_path / "litter.1"]
        wait_for(lambda: all(map(Path.exists, lists)))
        family = [each.pid for each in psutil.Process(session.pid).children(recursive=True)]
        assert list(Path(temporary).glob("multigpu-*"))
        os.killpg(session.pid, number)
        assert session.wait(PATIENCE) == (pytest.ExitCode.INTERRUPTED if number == signal.SIGINT else -number)
        wait_for(lambda: not any(map(alive, family)))
        assert [*leftovers(lists[0]), *leftovers(lists[1]), *Path(temporary).iterdir()] == []
    monkeypatch.setattr("harness.launch.devices.ranks_that_fit_memory", lambda: 1)
    assert new_launcher()(lambda spec: "got its slot") == ["got its slot"]


def test_a_kill_during_the_imports_leaves_nothing(start, python, tmp_path):
    (tmp_path / "slow.py").write_text("import time; open('importing', 'w').close(); time.sleep(1000)")
    (tmp_path / "test_it.py").write_text("def test_it(launch): launch(print, 'single')")
    session = python("-m", "pytest", *NO_PADDLE, "--multigpu-preload=slow", f"--multigpu-start={start}")
    wait_for((tmp_path / "importing").exists)
    family = [each.pid for each in psutil.Process(session.pid).children(recursive=True)]
    assert len(family) >= 2
    session.kill()
    wait_for(lambda: not any(map(alive, family)))


SHARING_TESTS = """
import os, pathlib, pytest
from tests.launch.support import publish, wait_for

@pytest.mark.parametrize("turn", [0, 1])
def test_meets_the_other_worker(launch, worker_id, turn):
    def job(rank):
        publish(f"{worker_id}.server", os.getppid())
        wait_for(lambda: len(list(pathlib.Path().glob("*.server"))) == 2)
    launch(job, "single")
"""


def test_xdist_workers_share_one_server_that_ends_with_the_last(python, tmp_path):
    (tmp_path / "test_it.py").write_text(SHARING_TESTS)
    assert python("-m", "pytest", *NO_PADDLE, "-n2").wait(2 * PATIENCE) == 0
    (server,) = {int(file.read_text()) for file in tmp_path.glob("gw[01].server")}
    wait_for(lambda: not alive(server))


SHARER = """
import os, pathlib, sys
from harness.launch import Launcher
from tests.launch.support import publish, wait_for

def job(spec, name=sys.argv[1]):
    publish(name, os.getppid())
    wait_for(pathlib.Path("go").exists)

with Launcher(share=os.getcwd()) as launcher:
    launcher.run(job, 1, folder=pathlib.Path(), timeout=1000)
"""


def test_a_shared_server_outlives_the_process_that_started_it(python, tmp_path):
    founder = python("-c", SHARER, "founder")
    wait_for((tmp_path / "founder").exists)
    guest = python("-c", SHARER, "guest")
    wait_for((tmp_path / "guest").exists)
    founder.kill()
    founder.wait()
    (tmp_path / "go").touch()
    assert guest.wait(PATIENCE) == 0
    assert (tmp_path / "guest").read_text() == (tmp_path / "founder").read_text()
