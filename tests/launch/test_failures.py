"""How a job that fails is ended and explained."""

import ctypes
import os
import signal
import socket
import sys
import threading
from contextlib import contextmanager

import pytest

from harness.launch import Hook, JobError
from harness.plugin.skips import PytestHook
from tests.launch.support import alive, barrier, hang, publish, wait_for


def test_an_exception_ends_the_job_and_shows_the_jobs_own_frames(fail, tmp_path):
    def explode():
        raise KeyError("no such weight")

    def job(spec):
        return explode() if spec.index == 1 else hang()

    error = fail(job, 2)
    assert str(error).startswith("rank 1 of 2 raised KeyError: 'no such weight'\nTraceback")
    assert (error.rank, error.summary) == (1, "KeyError: 'no such weight'")
    assert repr(error.exception) == "KeyError('no such weight')"
    assert 'in explode\n    raise KeyError("no such weight")' in str(error)
    assert "harness/launch" not in str(error)
    assert str(error).endswith(f"logs: {tmp_path}/logs/workerlog.1")
    assert "no such weight" in (tmp_path / "logs/workerlog.1").read_text()


def test_a_huge_exception_that_cannot_be_pickled_is_still_reported(fail):
    def job(spec):
        raise ValueError("x" * 2**22, threading.Lock())

    error = fail(job)
    assert error.exception is None
    assert error.summary.startswith("ValueError: ('xxx")
    assert len(str(error)) < 20_000


@pytest.mark.parametrize(
    ("leave", "headline"),
    [
        (lambda: os._exit(0), "exited with status 0 before the job was done"),
        (lambda: sys.exit(0), "raised SystemExit: 0"),
        (lambda: os.execv("/bin/true", ["true"]), "exited with status 0 before the job was done"),
        (lambda: os.kill(os.getpid(), signal.SIGKILL), "was killed by SIGKILL (Killed; the machine may be"),
        (lambda: os.kill(os.getpid(), signal.SIGTERM), "was killed by SIGTERM"),
    ],
    ids=["_exit", "exit", "exec", "SIGKILL", "SIGTERM"],
)
def test_a_rank_that_leaves_early_fails_the_job(fail, leave, headline):
    assert str(fail(lambda spec: leave())).startswith(f"rank 0 of 1 {headline}")


def test_a_crash_shows_its_signal_its_line_and_the_log(fail):
    def job(spec):
        print("about to read address 0")
        ctypes.string_at(0)

    message = str(fail(job))
    assert message.startswith("rank 0 of 1 was killed by SIGSEGV")
    assert "ctypes.string_at(0)" in message
    assert "the log of rank 0 ends:\n  about to read address 0" in message


def connect(spec):
    """A connection between the last rank and each other one, which stays open until its process ends."""
    address = str(spec.scratch / "hub")
    end = socket.socket(socket.AF_UNIX)
    if spec.index == spec.world_size - 1:
        end.bind(address)
        end.listen()
        barrier(spec)
        return [end.accept()[0].detach() for _ in range(spec.index)]
    barrier(spec)
    end.connect(address)
    return [end.detach()]


def test_a_death_is_named_ahead_of_the_ranks_that_lost_their_peer(fail):
    def job(spec):
        peers = connect(spec)
        if spec.index == 2:
            os.abort()
        os.read(peers[0], 1)
        raise RuntimeError("[gloo] Connection closed by peer")

    error = fail(job, 3)
    assert error.rank == 2
    assert str(error).startswith("rank 2 of 3 was killed by SIGABRT")


def test_an_error_is_named_ahead_of_a_lost_peer_that_was_heard_first(fail, tmp_path, monkeypatch):
    def job(spec):
        if spec.index == 0:
            raise ConnectionResetError("peer gone")
        wait_for(lambda: "peer gone" in (tmp_path / "logs/workerlog.0").read_text())
        raise ValueError("the cause")

    monkeypatch.setattr("harness.launch.monitor._CAUSE_GRACE", 60)
    error = fail(job, 2)
    assert (error.rank, error.summary) == (1, "ValueError: the cause")
    assert "rank 0 only lost a peer" in str(error)


class AbortWhenAsked(Hook):
    """Stands for a library that aborts once it finds that a peer has failed."""

    def diagnostics(self):
        return os.abort() if os.environ["SEAT"] == "0" else ""

    def rank_environment(self, spec):
        return {"SEAT": str(spec.index)}


@pytest.mark.parametrize("cause", [lambda: 1 / 0, lambda: os._exit(7)], ids=["error", "death"])
def test_a_later_death_is_not_the_cause(new_launcher, monkeypatch, cause):
    def job(spec):
        barrier(spec)
        return cause() if spec.index else hang()

    monkeypatch.setattr("harness.launch.monitor._DIAGNOSTICS_GRACE", 60)
    with pytest.raises(JobError, match="rank 0 also was killed by SIGABRT") as caught:
        new_launcher(hooks=[AbortWhenAsked()])(job, 2)
    assert caught.value.rank == 1


def test_a_rank_that_has_finished_stays_for_its_peers(run, tmp_path):
    def job(spec):
        if spec.index == 0:
            return publish(tmp_path / "pid", os.getpid())
        wait_for((spec.scratch / ".result.0").exists)
        return alive(int((tmp_path / "pid").read_text()))

    assert run(job, 2) == [None, True]


def test_a_timeout_shows_each_stack_and_folds_those_that_are_alike(fail, monkeypatch):
    def in_all_reduce():
        hang()

    def in_barrier():
        hang()

    monkeypatch.setattr("harness.launch.monitor._DIAGNOSTICS_GRACE", 60)
    error = fail(lambda spec: [int, in_all_reduce, in_barrier, in_all_reduce][spec.index](), 4, timeout=2)
    message = str(error)
    assert message.startswith("the job timed out after 2 s, with ranks 1-3 still running and rank 0 finished")
    assert error.rank == 1
    folded, alone = message.split("ranks 1, 3 at:\n")[1].split("rank 2 at:\n")
    assert folded.count("in in_all_reduce\n") == alone.count("in in_barrier\n") == 1


def test_a_timeout_shows_a_rank_that_is_stuck_in_c_with_the_gil_held(fail, monkeypatch):
    def job(spec):
        ctypes.PyDLL(None).sleep(1000)

    monkeypatch.setattr("harness.launch.monitor._DIAGNOSTICS_GRACE", 0.1)
    monkeypatch.setattr("harness.launch.monitor._DUMP_GRACE", 60)
    message = str(fail(job, timeout=1.5))
    assert "rank 0, stuck with the GIL held, at:" in message
    assert "ctypes.PyDLL(None).sleep(1000)" in message


def test_a_stopped_rank_that_ignores_signals_is_ended_too(fail, tmp_path):
    def job(spec):
        if spec.index == 0:
            signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
            publish(tmp_path / "pid", os.getpid())
            os.kill(os.getpid(), signal.SIGSTOP)
        wait_for((tmp_path / "pid").exists)
        raise ValueError

    assert fail(job, 2).rank == 1
    assert not alive(int((tmp_path / "pid").read_text()))


def test_an_assert_shows_its_values(fail):
    def job(spec):
        assert spec.world_size + 40 == 42

    error = fail(job)
    assert isinstance(error.exception, AssertionError)
    assert "assert (1 + 40) == 42" in error.summary


def test_a_skip_comes_back_as_pytests_own(fail):
    error = fail(lambda spec: pytest.skip("needs bf16") if spec.index else hang(), 2)
    assert isinstance(error.exception, pytest.skip.Exception)
    assert error.exception.msg == "needs bf16"


class Untidy(Hook):
    @contextmanager
    def around(self, spec):
        try:
            yield
        finally:
            raise OSError("cannot save")

    def diagnostics(self):
        return "last call: all_reduce"


def test_a_hook_can_fail_a_job_but_not_hide_its_error(new_launcher, monkeypatch):
    monkeypatch.setattr("harness.launch.monitor._DIAGNOSTICS_GRACE", 60)
    run = new_launcher(hooks=[Untidy(), PytestHook()])
    with pytest.raises(JobError, match="raised OSError: cannot save"):
        run(lambda spec: None)
    with pytest.raises(JobError, match="raised OSError: cannot save"):
        run(lambda spec: pytest.skip())
    with pytest.raises(JobError, match=r"(?s)raised ZeroDivisionError.*ranks 0, 1:\n  last call: all_reduce"):
        run(lambda spec: (barrier(spec), 1 / 0 if spec.index else hang()), 2)
