"""What a job is given, and what comes back from it."""

import functools
import importlib
import os
import random
import socket
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass

import psutil
import pytest

from harness.errors import HarnessError
from harness.launch import Hook, JobError, Launcher
from tests.launch.support import PATIENCE, barrier, hang, wait_for

SCALE = 1


@dataclass
class Point:
    x: int


def scaled(offset, spec):
    return Point(offset + SCALE * spec.index)


def test_results_come_back_by_rank(run):
    results = run(lambda spec: (spec.index, spec.world_size, spec.device, os.getpid()), 3)
    assert [result[:3] for result in results] == [(0, 3, "cpu"), (1, 3, "cpu"), (2, 3, "cpu")]
    assert len({result[3] for result in results} - {os.getpid()}) == 3


def test_a_job_takes_along_the_test_files_classes_and_globals(run, monkeypatch):
    monkeypatch.setitem(globals(), "SCALE", 10)
    assert run(functools.partial(scaled, 5), 2) == [Point(5), Point(15)]


def test_a_rank_sees_the_environment_folder_and_path_of_its_own_job(run, monkeypatch, tmp_path):
    def look(spec):
        return dict(os.environ), os.getcwd(), sys.path, importlib.import_module("neighbour").NAME  # noqa: PTH109

    for name, absent in (("first", "second"), ("second", "first")):
        folder = tmp_path / name
        folder.mkdir()
        (folder / "neighbour.py").write_text(f"NAME = {name!r}")
        monkeypatch.chdir(folder)
        monkeypatch.syspath_prepend(folder)
        monkeypatch.setenv(name, "caf\N{LATIN SMALL LETTER E WITH ACUTE} \udcff\n=")
        monkeypatch.delenv(absent, raising=False)
        ((environment, *rest),) = run(look)
        assert rest == [str(folder), sys.path, name]
        assert environment.pop("CUDA_VISIBLE_DEVICES") == ""
        assert {key for key, _ in environment.items() ^ os.environ.items()} == {"MULTIGPU_LEASE_POOL"}


def test_nothing_leaks_from_one_job_to_the_next(run):
    def soil(spec):
        found = hasattr(os, "soiled"), "SOILED" in os.environ, list(spec.scratch.glob("soiled"))
        os.soiled = os.environ["SOILED"] = "yes"
        (spec.scratch / "soiled").touch()
        return found, random.random()

    (first,), (second,) = run(soil), run(soil)
    assert first[0] == second[0] == (False, False, [])
    assert first[1] != second[1]


def test_each_rank_has_its_own_log_and_no_input(run, tmp_path):
    def talk(spec):
        print("out", spec.index)
        os.system(f"echo child {spec.index} >&2")
        print("unfinished", end="")
        return sys.stdin.read()

    assert run(talk, 2) == ["", ""]
    for index in range(2):
        assert (tmp_path / f"logs/workerlog.{index}").read_text() == f"out {index}\nchild {index}\nunfinished"


def noise():
    return random.Random(0).randbytes(50 * 2**20)


def test_50_mb_can_be_returned(run):
    assert run(lambda spec: noise()) == [noise()]


def test_50_mb_of_output_reach_the_log_and_not_the_error(fail, tmp_path):
    def shout(spec):
        sys.stdout.buffer.write(noise())
        sys.stdout.flush()
        os._exit(3)

    message = str(fail(shout))
    log = tmp_path / "logs/workerlog.0"
    assert log.read_bytes() == noise()
    log.unlink()
    assert "exited with status 3" in message
    assert len(message.encode()) < 10_000
    assert not {"\0", "\x1b", "\r"} & set(message)


def test_a_job_or_result_that_cannot_be_pickled_is_explained(fail):
    lock = threading.Lock()
    assert "the job cannot be sent to its ranks" in str(fail(lambda spec: lock))
    assert "return plain data" in str(fail(lambda spec: threading.Lock()))
    assert "a job is a callable" in str(fail("train"))


def test_a_child_that_falls_out_of_a_job_does_not_answer_for_it(run):
    def forks(spec):
        if pid := os.fork():
            os.waitpid(pid, 0)
        return "parent" if pid else "child"

    assert run(forks) == ["parent"]


def test_a_job_can_launch_jobs_while_it_holds_every_device(new_launcher, monkeypatch):
    def outer(spec):
        with Launcher() as inner:
            return inner.run(lambda spec: spec.index, 2, folder=spec.scratch, timeout=PATIENCE)

    monkeypatch.setattr("harness.launch.devices.ranks_that_fit_memory", lambda: 1)
    assert new_launcher()(outer) == [[0, 1]]


def test_ports_are_held_for_the_job_and_its_ranks_can_listen_on_them(run):
    def listen(spec):
        port = spec.ports[1 + spec.index]
        with socket.socket() as stranger, pytest.raises(OSError, match="in use"):
            stranger.bind(("127.0.0.1", port))
        with socket.create_server(("127.0.0.1", port)):
            barrier(spec)
        return spec.ports

    first, second = run(listen, 2)
    assert first == second
    assert len(set(first)) == 3


def test_the_launchers_channels_are_private_and_off_the_network(run):
    def look(spec):
        family = [psutil.Process(), *psutil.Process().parents()[:2]]
        return [each.net_connections("inet") for each in family], spec.scratch.parent.stat().st_mode & 0o777

    assert run(look) == [([[], [], []], 0o700)]


class Diary(Hook):
    def __init__(self, name):
        self.name = name

    def import_environment(self, device):
        return {"DEFAULTED": "by the hook", "CHOSEN": "by the hook"}

    def rank_environment(self, spec):
        return {"SEAT": str(spec.index)}

    def warm(self, device):
        self.seen = os.environ["DEFAULTED"], os.environ["CHOSEN"]

    @contextmanager
    def around(self, spec):
        print("enter", self.name, os.environ["SEAT"], *self.seen)
        yield
        print("leave", self.name)


def test_hooks_set_variables_and_nest_in_order(start, new_launcher, monkeypatch, tmp_path):
    monkeypatch.setenv("CHOSEN", "by the user")
    new_launcher(hooks=[Diary("outer"), Diary("inner")], start=start)(lambda spec: print("job"), 2)
    assert (tmp_path / "logs/workerlog.1").read_text().splitlines() == [
        "enter outer 1 by the hook by the user",
        "enter inner 1 by the hook by the user",
        "job",
        "leave inner",
        "leave outer",
    ]


def test_closing_ends_the_jobs_in_flight(tmp_path):
    def stay(spec):
        (tmp_path / "started").touch()
        hang()

    with ThreadPoolExecutor() as threads:
        with Launcher() as launcher:
            job = threads.submit(launcher.run, stay, 1, folder=tmp_path, timeout=PATIENCE)
            wait_for((tmp_path / "started").exists)
        assert "closed while this job ran" in str(job.exception())
    with pytest.raises(HarnessError, match="the launcher is closed"):
        launcher.run(stay, 1, folder=tmp_path, timeout=1)


@pytest.mark.parametrize(
    ("options", "world_size", "timeout", "complaint"),
    [
        ({"device": "tpu"}, 1, 1, "unknown device"),
        ({"start": "thread"}, 1, 1, "unknown way to start"),
        ({"device": "gpu", "start": "fork"}, 1, 1, "CUDA does not survive a fork"),
        ({}, 0, 1, "1 to 128 ranks"),
        ({}, 129, 1, "1 to 128 ranks"),
        ({}, 1, 0, "positive number of seconds"),
        ({}, 1, float("nan"), "positive number of seconds"),
    ],
)
def test_what_cannot_run_is_refused(new_launcher, options, world_size, timeout, complaint):
    with pytest.raises(HarnessError, match=complaint) as caught:
        new_launcher(**options)(print, world_size, timeout)
    assert not isinstance(caught.value, JobError)
