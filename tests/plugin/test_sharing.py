"""A baseline is shared between jobs that are the same, and never between jobs that differ in anything."""

import functools
import os
import subprocess
import sys
import threading
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest

from harness.parity import Case, Runner
from harness.parity.baseline import run_baseline
from harness.parity.identity import identify
from harness.trace.assembly import read_tensor

RATE = 1.0


def with_argument(value, rank):
    rank.record("x", value)


def with_closure(value):
    return lambda rank: rank.record("x", value)


def with_default(value):
    return lambda rank, value=value: rank.record("x", value)


def with_class(value):
    class Job:
        rate = value

        def __call__(self, rank):
            rank.record("x", self.rate)

    return Job()


@dataclass
class WithField:
    value: float

    def __call__(self, rank):
        rank.record("x", self.value)


def with_code(value):
    return eval(f"lambda rank: rank.record('x', {value})")


def with_array(value):
    array = np.zeros(5000)
    array[2500] = value
    return with_closure(array)


@pytest.mark.parametrize(
    "make",
    [
        lambda value: functools.partial(with_argument, value),
        with_closure,
        with_default,
        with_class,
        WithField,
        with_code,
        with_array,
    ],
)
def test_a_job_is_its_code_and_all_that_it_carries(make):
    assert identify(make(1.0)).digest == identify(make(1.0)).digest != identify(make(2.0)).digest


def test_equal_values_of_different_types_are_different_jobs():
    assert len({identify(with_closure(value)).digest for value in (1, 1.0, True, "1", b"1")}) == 5


def rate():
    return RATE


def through_a_helper(rank):
    rank.record("x", rate())


@pytest.mark.parametrize(
    "change",
    [
        lambda patch, _: patch.setitem(globals(), "RATE", 2.0),
        lambda patch, _: patch.setitem(globals(), "rate", lambda: 2.0),
        lambda patch, _: patch.setenv("LEARNING_RATE", "2"),
        lambda patch, folder: patch.chdir(folder),
        lambda patch, folder: patch.setattr(sys, "path", [str(folder), *sys.path]),
    ],
)
def test_a_job_is_also_its_globals_and_its_surroundings(change, monkeypatch, tmp_path):
    before = identify(through_a_helper).digest
    monkeypatch.setenv("PYTEST_CURRENT_TEST", "another test")
    assert identify(through_a_helper).digest == before
    change(monkeypatch, tmp_path)
    assert identify(through_a_helper).digest != before


def test_a_job_that_cannot_be_looked_into_is_like_no_other():
    assert identify(with_closure(threading.Lock())) is None


@pytest.fixture
def baseline(runner):
    def run(job):
        """The value that the job recorded, and whether it came from an earlier run."""
        case = Case(runner, "job")
        found = run_baseline(case, job, 60)
        assert found.result == "returned"
        return read_tensor(found.trace, ("x", 0)).item(), case.jobs[0].shared

    return run


def reading(read):
    def job(rank):
        (rank.scratch / "checkpoint").touch()
        list(rank.scratch.iterdir())
        rank.record("x", read())
        return "returned"

    return job


def native_size(path):
    """As native code reads: Python sees no file opened."""
    return Path(path).stat().st_size


READERS = {
    "an opened file": lambda folder: lambda: len((folder / "data").joinpath("a").read_text()),
    "a named file": lambda folder: functools.partial(native_size, str(folder / "data/a")),
    "a named folder": lambda folder: lambda data=folder / "data": native_size(data / "a"),
}


@pytest.mark.parametrize("reader", READERS)
def test_a_baseline_runs_again_once_a_file_that_it_read_has_changed(baseline, tmp_path, reader):
    (tmp_path / "data").mkdir()
    (tmp_path / "data/a").write_text("1")
    job = reading(READERS[reader](tmp_path))
    assert [baseline(job), baseline(job)] == [(1, False), (1, True)]
    (tmp_path / "data/a").write_text("22")
    assert [baseline(job), baseline(job)] == [(2, False), (2, True)]


@pytest.mark.parametrize("how", ["listed", "looked for"])
def test_a_baseline_runs_again_once_a_file_has_appeared(baseline, tmp_path, how):
    flag = tmp_path / "flag"
    job = reading((lambda: len(list(tmp_path.glob("*")))) if how == "listed" else lambda: int(flag.exists()))
    assert [baseline(job), baseline(job)] == [(0, False), (0, True)]
    flag.touch()
    assert baseline(job) == (1, False)


def test_a_file_that_the_job_only_writes_does_not_stop_the_sharing(baseline, tmp_path):
    log = tmp_path / "starts.log"

    def note():
        with log.open("a") as file:
            return file.write(f"{os.getpid() % 10}")

    assert baseline(reading(note)) == (1, False)
    note()
    assert baseline(reading(note)) == (1, True)


def test_a_baseline_runs_again_once_a_module_that_it_imports_has_changed(baseline, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    job = reading(lambda: __import__("settings_of_a_model").RATE)
    (tmp_path / "settings_of_a_model.py").write_text("RATE = 1")
    assert [baseline(job), baseline(job)] == [(1, False), (1, True)]
    (tmp_path / "settings_of_a_model.py").write_text("RATE = 22")
    assert baseline(job) == (22, False)


def test_a_baseline_runs_again_once_a_module_that_the_server_holds_has_changed(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    job = reading(lambda: sys.modules["held_by_the_server"].RATE)
    (tmp_path / "held_by_the_server.py").write_text("RATE = 1")
    with closing(Runner(tmp_path / "run", device="cpu", preload=["held_by_the_server"])) as runner:
        first, again = (run_baseline(Case(runner, "job"), job, 60).trace for _ in range(2))
        (tmp_path / "held_by_the_server.py").write_text("RATE = 22")
        changed = run_baseline(Case(runner, "job"), job, 60).trace
    assert first.folder == again.folder
    assert read_tensor(changed, ("x", 0)) == 22


@pytest.mark.parametrize(
    "found", ["in the working folder", "under a folder", "beside a file", "by a variable"]
)
def test_a_baseline_runs_again_once_a_file_that_native_code_read_has_changed(
    runner, tmp_path, monkeypatch, found
):
    work, data = tmp_path / "work", tmp_path / "data"
    top = work if found == "in the working folder" else data
    for folder in (work, top / "deep"):
        folder.mkdir(parents=True)
    (top / "config").touch()
    monkeypatch.chdir(work)
    monkeypatch.setenv("DATA_HOME", str(data))
    config = top / "config"
    locate = {
        "in the working folder": lambda: Path(),
        "under a folder": lambda: data,
        "beside a file": lambda: config.parent,
        "by a variable": lambda: Path(os.environ["DATA_HOME"]),
    }[found]

    def job(rank):
        rank.record("x", float(subprocess.check_output(["cat", locate() / "deep" / "rate"])))

    def run():
        (work / "log").write_text("a file that nobody reads may change")
        case = Case(runner, "native")
        return read_tensor(run_baseline(case, job, None).trace, ("x", 0)), case.jobs[0].shared

    (top / "deep" / "rate").write_text("1")
    assert (run(), run()) == ((1, False), (1, True))
    (top / "deep" / "rate").write_text("2")
    assert run() == (2, False)
