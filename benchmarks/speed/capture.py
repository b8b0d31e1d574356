"""A pytest plugin that saves each job for the stock way to run, and times its training steps."""

import json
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
        result = self.job(rank)
        (rank.folder / f"stepping.{rank.index}").write_text(
            str(time.perf_counter() - first[0] if first else 0)
        )
        return result


def pytest_addoption(parser):
    parser.addoption("--save-jobs", type=Path)


def pytest_configure(config):
    saved, run = config.getoption("save_jobs"), Case.run

    def run_and_save(case, kind, job, layout, folder, probe, timeout):
        if kind not in ("baseline", "layout", "launch"):
            return run(case, kind, job, layout, folder, probe, timeout)
        about = {"name": folder.name, "layout": str(layout), "ranks": layout.world_size, "fails": False}
        file = saved / f"{time.monotonic_ns()}.json"
        # A baseline comes wrapped in the watch on its inputs, which the stock way has no use for.
        file.with_suffix(".job").write_bytes(serialisation.pack_job(getattr(job, "job", job)))
        try:
            return run(case, kind, Stepped(job), layout, folder, probe, timeout)
        except JobError:
            about["fails"] = True
            raise
        finally:
            stepping = max((float(path.read_text()) for path in folder.glob("stepping.*")), default=0)
            file.write_text(json.dumps({**about, "stepping": stepping, "path": sys.path}))

    Case.run = run_and_save
