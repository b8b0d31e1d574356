"""A gate that is stopped, or cannot write, leaves no process and no earlier pass."""

import json
import os
import resource
import signal
import subprocess
import sys

import psutil
import pytest

from harness.gate.pytest_process import is_running
from tests.coverage.project import open_pull_request

GATE = [sys.executable, "-m", "harness", "gate", "--base=main"]
VERDICTS = ["verdict.json", "comment.md", "junit.xml", "report.html", "report.json"]
HANGS = """
def test_hangs(launch):
    def hang(rank):
        import signal
        if rank.index == 0:
            open(os.environ["STARTED"], "w").close()
        signal.pause()
    launch(hang, "dp2")
"""


def stale_passes(repository):
    files = (repository.root / ".multigpu" / name for name in (*VERDICTS, "evidence.json", "coverage.xml"))
    return [file.name for file in files if file.exists() and "OLD PASS" in file.read_text()]


@pytest.fixture
def passed_before(repository):
    open_pull_request(repository, HANGS)
    repository.write(
        {f".multigpu/{name}": "OLD PASS" for name in (*VERDICTS, "evidence.json", "coverage.xml")}
    )


@pytest.mark.parametrize(
    ("number", "workers"), [(signal.SIGTERM, "0"), (signal.SIGTERM, "2"), (signal.SIGKILL, "2")]
)
def test_a_signal_ends_pytest_and_the_ranks(repository, passed_before, monkeypatch, number, workers):
    os.mkfifo(started := repository.beside / "started")
    monkeypatch.setenv("STARTED", str(started))
    gate = subprocess.Popen(
        [*GATE, "--", "tests", "-n", workers], cwd=repository.root, stdout=subprocess.PIPE
    )
    subprocess.run(["cat", started], timeout=200)
    descendants = psutil.Process(gate.pid).children(recursive=True)
    gate.send_signal(number)
    gate.communicate(timeout=200)
    if number == signal.SIGKILL:
        psutil.wait_procs(list(filter(is_running, descendants)), timeout=20)
    else:
        assert gate.returncode == 2
    assert (len(descendants) > 3, list(filter(is_running, descendants))) == (True, [])
    verdict = json.loads((repository.root / ".multigpu/verdict.json").read_text())
    assert (verdict["passed"], "stopped" in verdict["problems"][0], stale_passes(repository)) == (
        False,
        True,
        [],
    )


def test_a_full_disk_leaves_no_earlier_pass(repository, passed_before):
    done = subprocess.run(
        GATE,
        cwd=repository.root,
        capture_output=True,
        text=True,
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (0, 0)),
    )
    assert (done.returncode, "Traceback" in done.stderr, stale_passes(repository)) == (2, False, [])
    assert "cannot be written" in done.stderr


@pytest.mark.parametrize("folder", ["pytest.ini", "pytest.ini/below", "/proc/nowhere"])
def test_an_unwritable_folder_gets_a_message(repository, passed_before, folder):
    status, output = repository.command("gate", "--base=main", "--output", folder)
    assert (status, "Traceback" in output, folder in output) == (2, False, True)
