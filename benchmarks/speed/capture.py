"""A pytest plugin that saves each job for the stock way to run, and times its training steps."""

import json
import os
import shutil
import sys
import time
from dataclasses import dataclass
from pathlib import Path

from harness import JobError
from harness.launch import serialisation
from harness.parity.runner import Case


@dataclass
class Stepped:
    """Notes the time from the first layer's call to the job's end, which no launcher can remove."""

    job: object

    def __call__(self, rank):
        import paddle

        call, first = paddle.nn.Layer.__call__, []

        def timed_call(*arguments, **keywords):
            paddle.nn.Layer.__call__ = call
            first.append(time.perf_counter())
            return call(*arguments, **keywords)

        # A compiled job's steps start at its first run of the executor.
        run = paddle.static.Executor.run

        def timed_run(*arguments, **keywords):
            paddle.static.Executor.run = run
            first.append(time.perf_counter())
            return run(*arguments, **keywords)

        if rank.layout.pir:
            paddle.static.Executor.run = timed_run
        else:
            paddle.nn.Layer.__call__ = timed_call
        try:
            return self.job(rank)
        finally:
            stepping = time.perf_counter() - first[0] if first else 0
            (rank.folder / f"stepping.{rank.index}").write_text(str(stepping))


def pytest_addoption(parser):
    parser.addoption("--save-jobs", type=Path)


def pytest_configure(config):
    saved, run = config.getoption("save_jobs"), Case.run

    def run_and_save(case, kind, job, layout, folder, probe, timeout):
        if kind not in ("baseline", "layout", "launch"):
            return run(case, kind, job, layout, folder, probe, timeout)
        # A baseline that ends early for a survey runs again in the same folder, and is saved only once.
        file = saved / f"{folder.name}.json"
        about = {"name": folder.name, "layout": str(layout), "ranks": layout.world_size, "fails": False}
        about |= {"path": sys.path, "cwd": str(Path.cwd()), "variables": dict(os.environ)}
        about["saves"] = bool(probe.save_to)
        if probe.resume_from:
            about["checkpoint"] = str(
                shutil.copytree(probe.resume_from, saved / folder.name / "checkpoint-1")
            )
        # A baseline comes wrapped in the watch on its inputs, which the stock way has no use for.
        plain = job.job if hasattr(job, "listing") else job
        file.with_suffix(".job").write_bytes(serialisation.pack_job(plain))
        try:
            return run(case, kind, Stepped(job), layout, folder, probe, timeout)
        except JobError:
            about["fails"] = True
            raise
        finally:
            stepping = max((float(path.read_text()) for path in folder.glob("stepping.*")), default=0)
            file.write_text(json.dumps({**about, "stepping": stepping}))

    Case.run = run_and_save
