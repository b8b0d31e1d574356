"""Starting jobs that take a `Rank`, and recording the outcome of each.

A pytest process or a command creates one `Runner`, which owns the launcher and is closed when the run ends.
Each test has a `Case`, which starts its jobs through that runner.
"""

import itertools
import logging
import math
import os
import re
import time
import uuid
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from numbers import Real
from pathlib import Path
from typing import Any, Literal

from harness import changes
from harness.compare.verdict import Verdict
from harness.errors import HarnessError
from harness.launch.hooks import Hook, RankSpec
from harness.layout import Device, Layout
from harness.rank import Probe, Rank, recording
from harness.results import JobKind, JobResult

Job = Callable[[Rank], Any]

DEFAULT_TIMEOUT = 300.0
_log = logging.getLogger(__name__)
_LOG_BYTES = 16_000
_COLOUR = re.compile(r"\x1b\[[0-9;]*m")


class _ImportsRunner(Hook):
    """Does nothing, but unpickling it makes a warm server import this module, and NumPy with it."""


@dataclass(frozen=True)
class _Recorded:
    """A user's job in the form that the launcher runs."""

    job: Job
    layout: Layout
    seed: int
    probe: Probe
    run: str

    def __call__(self, spec: RankSpec) -> tuple[Any, list[str]]:
        result = None
        with recording(
            spec.folder,
            spec.index,
            self.layout,
            device=spec.device,
            seed=self.seed,
            probe=self.probe,
            run=self.run,
            scratch=spec.scratch,
        ) as rank:
            result = self.job(rank)
        return result, changes.noted()


class Runner:
    """A launcher with the settings of one run. Runners that have the same `folder` share baselines."""

    def __init__(
        self,
        folder: Path,
        *,
        device: str = "auto",
        timeout: float = DEFAULT_TIMEOUT,
        seed: int = 0,
        start: Literal["fork", "spawn"] | None = None,
        preload: Sequence[str] | None = None,
        share: str | None = None,
        hooks: Sequence[Hook] = (),
    ) -> None:
        # Ranks import this module too, and have no use for these.
        from harness.coverage.measuring.active import rank_hooks
        from harness.launch import Launcher
        from harness.paddle.environment import choose_device
        from harness.paddle.setup.rank_hook import PaddleHook

        self.folder, self.timeout, self.seed = folder.absolute(), timeout, seed
        self.device: Device = choose_device(device)
        paddle = PaddleHook(preload=None if preload is None else tuple(preload))
        hooks = [*hooks, *rank_hooks(), paddle, _ImportsRunner()]
        self.launcher = Launcher(self.device, hooks=hooks, start=start, share=share)

    def new_folder(self, name: str) -> Path:
        """A folder that no other job has, named after `name`."""
        stem = re.sub(r"[^A-Za-z0-9_.]+", "-", name).strip("-.")[:100] or "job"
        self.folder.mkdir(parents=True, exist_ok=True)
        for count in itertools.count(1):
            folder = self.folder / (stem if count == 1 else f"{stem}.{count}")
            try:
                folder.mkdir()
            except FileExistsError:
                continue
            return folder
        raise AssertionError

    def close(self) -> None:
        self.launcher.close()


@dataclass
class Case:
    """The jobs of one test."""

    runner: Runner
    name: str
    #: Folders hold absolute paths here; a report makes them relative.
    jobs: list[JobResult] = field(default_factory=list)
    #: What is running now, in words, by folder.
    running: dict[Path, str] = field(default_factory=dict)
    #: What the summary should say although the test passes.
    notices: list[str] = field(default_factory=list)
    #: The jobs as the test gave them.
    admitted: list[Job] = field(default_factory=list)
    #: Set where the ranks are to import the base commit's code.
    import_path: tuple[str, ...] | None = None

    def launch(self, job: Job, layout: str | Layout, *, timeout: float | None = None) -> list[Any]:
        """Run `job` on every rank of the layout, and return what each returned."""
        layout = Layout.parse(layout)
        self.admit(job, layout, timeout)
        return self.run("launch", job, layout, self.runner.new_folder(self.name), Probe(), timeout)

    def admit(self, job: Job, layout: Layout, timeout: float | None) -> None:
        """Refuse what cannot run, before any process starts."""
        from harness.launch.launcher import MAX_JOB_RANKS

        if not callable(job):
            raise HarnessError(f"a job is a function that takes a rank, and {job!r:.80} is not callable")
        if layout.world_size > MAX_JOB_RANKS:
            raise HarnessError(f"{layout} has {layout.world_size} ranks, and the limit is {MAX_JOB_RANKS}")
        if timeout is not None and not (isinstance(timeout, Real) and 0 < timeout < math.inf):
            raise HarnessError(f"timeout is a number of seconds above 0, not {timeout!r}")
        self.admitted.append(job)

    def run(
        self, kind: JobKind, job: Job, layout: Layout, folder: Path, probe: Probe, timeout: float | None
    ) -> list[Any]:
        runner, started, error = self.runner, time.monotonic(), None
        noted: tuple[str, ...] = ()
        recorded = _Recorded(job, layout, runner.seed, probe, uuid.uuid4().hex)
        label = str(layout) if kind in ("launch", "layout") else kind

        def show(waiting: str | None = None) -> None:
            self.running[folder] = f"{label} is {waiting}" if waiting else f"running {label}"

        show()
        try:
            returned = runner.launcher.run(
                recorded,
                layout.world_size,
                folder=folder,
                timeout=timeout or runner.timeout,
                import_path=self.import_path,
                kind=kind,
                on_wait=show,
            )
            noted = tuple(dict.fromkeys(change for _, own in returned for change in own))
            return [result for result, _ in returned]
        except HarnessError as failure:
            error = getattr(failure, "summary", None) or str(failure)
            raise
        finally:
            del self.running[folder]
            self.note(kind, layout, folder, seconds=time.monotonic() - started, error=error, changes=noted)

    def note(self, kind: JobKind, layout: Layout, folder: Path, **details: Any) -> None:
        job = JobResult(kind, str(layout), self.runner.device, layout.world_size, str(folder), **details)
        _log.debug("%s: %s", self.name, job)
        self.jobs.append(job)

    def attach(self, folder: Path, verdict: Verdict) -> None:
        self.jobs[:] = [replace(j, verdict=verdict) if j.folder == str(folder) else j for j in self.jobs]

    def results(self, report_folder: Path, *, failed: bool) -> tuple[JobResult, ...]:
        """The account for a report, with the end of each log: more of it after a failure."""
        limit = _LOG_BYTES if failed else _LOG_BYTES // 8
        return tuple(
            replace(
                job,
                folder=os.path.relpath(job.folder, report_folder),
                logs={} if job.kind == "calibration" and not job.error else _logs(job, limit),
            )
            for job in self.jobs
        )


def _logs(job: JobResult, limit: int) -> dict[str, str]:
    logs = {}
    for path in (Path(job.folder, f"workerlog.{rank}") for rank in range(job.world_size)):
        if path.exists() and (size := path.stat().st_size):
            with path.open("rb") as file:
                file.seek(max(0, size - limit))
                text = _COLOUR.sub("", file.read().decode(errors="replace"))
            logs[path.name] = ("[...]" if size > limit else "") + text
    return logs
