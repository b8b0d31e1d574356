"""Writing a trace that stands on its own, to be compared later with any other."""

import pkgutil
import runpy
import sys
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from harness.errors import HarnessError
from harness.layout import Layout
from harness.parity.baseline import Baseline, run_calibration
from harness.parity.runner import Case, Job
from harness.parity.survey import run_surveyed
from harness.rank import EndOfRun, Probe, Rank
from harness.trace.reader import Trace, read_trace


@dataclass(frozen=True)
class Named:
    """The job ``file.py:function`` or ``module:function``, which only the ranks import."""

    name: str

    def __call__(self, rank: Rank) -> Any:
        place, _, function = self.name.rpartition(":")
        sys.path.insert(0, str(Path(place).resolve().parent if place.endswith(".py") else Path.cwd()))
        found = runpy.run_path(place) if place.endswith(".py") else vars(pkgutil.resolve_name(place))
        if not callable(found.get(function)):
            raise HarnessError(f"{place} has no function {function}")
        return found[function](rank)


@dataclass(frozen=True)
class Standalone:
    """A job that has no baseline to follow, and so applies stock gradients."""

    job: Job
    #: The packages or folders whose coverage each rank writes beside its part of the trace.
    sources: tuple[str, ...] = ()

    def __call__(self, rank: Rank) -> None:
        rank.probe = replace(rank.probe, stock_gradients=True)
        if not self.sources or rank.probe.perturbation:
            self.job(rank)
            return
        import coverage

        measurement = coverage.Coverage(rank.folder / f"coverage.{rank.index}", source=self.sources)
        with measurement.collect(), suppress(EndOfRun):
            self.job(rank)
        # Before the trace is finished, so that a whole trace has every rank's coverage.
        measurement.save()


def record(case: Case, job: Standalone, layout: Layout) -> Trace:
    """Run the job in the case's folder. A single card's trace gets its calibration too."""
    case.admit(job, layout, None)
    folder = case.runner.new_folder("trace")
    run_surveyed(case, "launch", job, layout, folder, Probe(), None)
    trace = read_trace(folder)
    if not trace.pieces:
        raise HarnessError("the job recorded nothing: call rank.record, watch or watch_trainer in it")
    if layout == Layout() and trace.facts.get("seeded"):
        run_calibration(case, Baseline(job, trace, None), None, follow=False)
    return trace
