"""Running built-in cases, with and without a mutant, inside one pytest session.

All the trials share the session's warm server. A mutant that no baseline reaches goes only into jobs of
several ranks, which share the unedited baselines. Any other goes into every job, as an edit of a file would.
"""

from __future__ import annotations

import functools
import os
import re
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Literal
from unittest import mock

import pytest
from _pytest.runner import runtestprotocol

from benchmarks.faults.planting import PlantingError
from benchmarks.mutants.operators import Mutant
from benchmarks.mutants.planting import Planting
from benchmarks.mutants.sites import Site, varied_cases
from harness.builtin import cases_folder
from harness.launch import Launcher
from harness.trace.reader import read_trace

Outcome = Literal["caught", "crashed", "survived"]


@dataclass(frozen=True)
class Result:
    mutant: Mutant
    #: "caught" is a failed comparison or a case's own assertion. Any other error, or a hang, is "crashed".
    outcome: Outcome
    #: The case that went red, and the start of its error.
    case: str | None
    message: str
    #: The cases that stayed green, and how many reach the mutant in all.
    green: list[str]
    reaching: int
    on_one_card: bool
    evaluated: bool
    #: For a survivor, the cases in which a layout's trace is not bit for bit the unedited run's.
    changed: list[str]


@dataclass(frozen=True)
class _Run:
    passed: bool
    message: str
    #: The checksum of each rank's values, for each of the case's layouts.
    checksums: list[tuple[int, ...]]


class Trials:
    def __init__(self, items: list[pytest.Item], root: Path, folder: Path) -> None:
        self._items = {item.nodeid: item for item in items}
        self._root, self._folder = root, folder
        self._unedited = functools.cache(self._run)

    def judge(self, site: Site) -> Result:
        """Run the site's cases until one goes red."""
        planting = Planting.of(site.mutant, self._root, Path(tempfile.mkdtemp(dir=self._folder)))
        outcome, red, message, green = "survived", None, "", {}
        for case in (case.id for case in varied_cases(site)):
            with _planted(planting, everywhere=site.on_one_card):
                run = self._run(case)
            if not run.passed:
                if not planting.evaluated.exists():
                    raise PlantingError(f"{case} failed before it reached {site.mutant}: {run.message}")
                outcome, red, message = _kind_of(run.message), case, run.message[:400]
                break
            green[case] = run.checksums
        evaluated = planting.evaluated.exists()
        changed = [c for c in green if evaluated and not red and green[c] != self._unedited(c).checksums]
        facts = (len(site.reaching), site.on_one_card, evaluated, changed)
        return Result(site.mutant, outcome, red, message, list(green), *facts)

    def _run(self, case: str) -> _Run:
        launch, checksums = Launcher.run, []

        def run(launcher, job, world_size, *, folder, kind, **options):
            results = launch(launcher, job, world_size, folder=folder, kind=kind, **options)
            if kind == "layout":
                checksums.append(read_trace(folder).checksums)
            return results

        with (
            mock.patch.object(Launcher, "run", run),
            # These reruns only add lines to a failure that is already certain.
            mock.patch("harness.parity.check._localise", return_value=[]),
            mock.patch("harness.parity.known_bugs._causes", return_value=[]),
        ):
            reports = runtestprotocol(self._items[case], log=False)
        errors = [report.multigpu.get("message", report.outcome) for report in reports if not report.passed]
        return _Run(not errors, "".join(errors), checksums)


def _kind_of(error: str) -> Outcome:
    """An assertion in a rank is a check only if a case makes it, and not PaddleNLP."""
    files = re.findall(r'File "(.+?)"', error)
    by_case = "raised AssertionError" in error and files and Path(files[-1]).is_relative_to(cases_folder())
    verdict = error.partition(":")[0].endswith(("ParityError", "AssertionError"))
    return "caught" if verdict or by_case else "crashed"


@contextmanager
def _planted(planting: Planting, *, everywhere: bool) -> Iterator[None]:
    launch = Launcher.run

    def run(launcher, job, world_size, **options):
        planted = functools.partial(planting.run, job) if everywhere or world_size > 1 else job
        return launch(launcher, planted, world_size, **options)

    with ExitStack() as stack:
        stack.enter_context(mock.patch.object(Launcher, "run", run))
        if everywhere:
            # Baselines are shared only under equal variables. The families keep one card's checkpoints too.
            stack.enter_context(mock.patch.dict(os.environ, MUTANT=planting.copy.parent.name))
            stack.enter_context(mock.patch.dict("cases.families.checks._checkpoints", clear=True))
        yield
