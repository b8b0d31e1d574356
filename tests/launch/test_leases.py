"""Separate processes share eight stand-in GPUs."""

import os
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from subprocess import Popen

import psutil
import pytest

from harness.launch import Launcher
from tests.launch.support import PATIENCE, alive, is_queued, stand_in_gpus, uuid_of, wait_for

TENANT = """
import os, pathlib, sys
from harness.launch import Launcher
from tests.launch.support import publish, stand_in_gpus, wait_for

def job(spec):
    if spec.index == 0:
        publish(spec.folder / "pid", os.getpid())
        publish(spec.folder / "cards", os.environ["CUDA_VISIBLE_DEVICES"])
        wait_for((spec.folder / "leave").exists)

stand_in_gpus(["H100"] * 8)
with Launcher("gpu") as launcher:
    folder = pathlib.Path(sys.argv[2])
    say = lambda text: text and publish(folder.with_suffix(".waiting"), text)
    launcher.run(job, int(sys.argv[1]), folder=folder, timeout=1000, on_wait=say)
"""


@dataclass
class Tenant:
    """A process with one job, which holds its cards until it is told to leave."""

    process: Popen
    folder: Path

    def cards(self):
        wait_for((self.folder / "cards").exists)
        return {int(uuid[4]) for uuid in (self.folder / "cards").read_text().split(",")}

    def waits(self):
        """Whether the job has said that it waits, and has no cards yet. Its folder is made once it has."""
        wait_for(lambda: self.folder.with_suffix(".waiting").exists() or self.folder.exists())
        return not self.folder.exists()

    def waits_for(self, other):
        assert self.waits()
        return wait_for(lambda: f"pid {other.process.pid}" in self.folder.with_suffix(".waiting").read_text())

    def leave(self):
        (self.folder / "leave").touch()
        assert self.process.wait(PATIENCE) == 0


@pytest.fixture
def tenant(python, tmp_path):
    folders = (tmp_path / str(number) for number in range(99))

    def tenant(count, **environment):
        folder = next(folders)
        return Tenant(python("-c", TENANT, count, folder, env={**os.environ, **environment}), folder)

    return tenant


def test_a_big_job_takes_all_its_cards_at_once_and_small_ones_do_not_overtake_it(tenant):
    first = tenant(2)
    assert len(first.cards()) == 2
    second = tenant(1)
    assert len(first.cards() | second.cards()) == 3
    big = tenant(8)
    assert big.waits_for(first)
    small = tenant(1)
    assert small.waits_for(big)
    first.leave()
    assert big.waits()
    assert small.waits()
    second.leave()
    assert big.cards() == set(range(8))
    assert small.waits()
    big.leave()
    assert len(small.cards()) == 1


def test_a_job_that_waits_holds_no_card_and_gives_up_its_turn_when_it_dies(tenant):
    held = tenant(1).cards()
    big = tenant(8)
    assert big.waits()
    small = tenant(2)
    assert small.waits()
    big.process.kill()
    assert len(small.cards() - held) == 2


def test_a_dead_holders_card_is_freed_once_its_rank_is_gone(tenant):
    holder = tenant(1, CUDA_VISIBLE_DEVICES="5")
    assert holder.cards() == {5}
    heir = tenant(1, CUDA_VISIBLE_DEVICES=uuid_of(5))
    assert heir.waits()
    assert tenant(1, CUDA_VISIBLE_DEVICES="5,6").cards() == {6}
    rank = psutil.Process(int((holder.folder / "pid").read_text()))
    with ExitStack() as slow_clean_up:
        for cleaner in rank.parents()[1::-1]:  # The supervisor resumes last, as it ends the server.
            cleaner.suspend()
            slow_clean_up.callback(cleaner.resume)
        holder.process.kill()
        holder.process.wait()
        assert heir.waits()
    wait_for(heir.folder.exists)
    assert not alive(rank.pid)
    assert heir.cards() == {5}


def test_waiting_is_outside_the_timeout_and_ends_when_the_launcher_closes(tenant, monkeypatch, tmp_path):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    stand_in_gpus(["H100"] * 8, monkeypatch.setattr)
    holder = tenant(1)
    holder.cards()
    with ThreadPoolExecutor() as threads, Launcher("gpu") as patient:
        with Launcher("gpu") as impatient:
            cancelled = threads.submit(impatient.run, print, 1, folder=tmp_path, timeout=1.5)
            wait_for(lambda: is_queued(os.getpid()))
        assert "closed while this job waited" in str(cancelled.exception())
        job = threads.submit(patient.run, lambda spec: spec.device, 1, folder=tmp_path, timeout=1.5)
        wait_for(lambda: is_queued(os.getpid()))
        time.sleep(1.6)
        holder.leave()
        assert job.result() == ["gpu"]


def test_cpu_ranks_stay_within_the_slots_and_a_bigger_job_runs_alone(new_launcher, monkeypatch, tmp_path):
    def job(spec):
        mark = tmp_path / f"rank.{os.getpid()}"
        mark.touch()
        time.sleep(0.02)
        present = len(list(tmp_path.glob("rank.*")))
        mark.unlink()
        return present

    monkeypatch.setattr("harness.launch.devices.ranks_that_fit_memory", lambda: 3)
    run, sizes = new_launcher(), [1, 2, 1, 5, 3, 1, 2, 2] * 3
    with ThreadPoolExecutor(8) as threads:
        for size, present in zip(sizes, threads.map(lambda size: run(job, size), sizes), strict=True):
            assert max(present) <= max(size, 3)
