"""The single-card run and its calibration, made once for all the layouts and workers that share them."""

import fcntl
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import cloudpickle

from harness.compare.calibration import Calibration, calibrate, read_calibration, write_calibration
from harness.compare.precision import half_precision
from harness.layout import Layout
from harness.parity.identity import identify
from harness.parity.inputs import unchanged, watched
from harness.parity.runner import Case, Job
from harness.parity.survey import probe_like, run_surveyed
from harness.rank import Probe
from harness.results import JobKind
from harness.trace.reader import Trace, data_path, manifest_path, read_trace

SINGLE = Layout()
#: A run with AdamW takes about this many times the memory that it records in one step.
_MEMORY_PER_STEP = 5


@dataclass(frozen=True)
class Baseline:
    job: Job
    trace: Trace
    result: Any


@contextmanager
def _locked(path: Path) -> Iterator[Any]:
    """The kernel frees the lock if its holder dies, and a waiter then does the work itself."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("a+") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        file.seek(0)
        yield file


def _returned(folder: Path) -> Path:
    """What the job returned is pickled, so it lies beside the trace and never in it."""
    return folder.with_name(f".{folder.name}.returned")


def run_baseline(case: Case, job: Job, timeout: float | None, *, layers: bool = False) -> Baseline:
    """Run `job` on one card, unless this run already holds the very same job's trace."""
    runner, probe = case.runner, Probe(layers=layers)
    kind: JobKind = "base" if case.import_path else "rerun" if layers else "baseline"
    identity = identify(job, runner.device, runner.seed, layers, case.import_path)
    if identity is None:
        folder = runner.new_folder(f"{kind}-{case.name}")
        [result] = run_surveyed(case, kind, job, SINGLE, folder, probe, timeout)
        return Baseline(job, read_trace(folder), result)
    # The lock file lists the folders of this job's finished baselines, the newest last.
    with _locked(runner.folder / f".{identity.digest}.lock") as lock_file:
        for folder in (runner.folder / name for name in lock_file.read().split()[-1:]):
            if unchanged(folder / "inputs.json"):
                trace = read_trace(folder)
                case.note(kind, SINGLE, folder, shared=True, changes=tuple(trace.facts.get("changes", ())))
                return Baseline(job, trace, cloudpickle.loads(_returned(folder).read_bytes()))
        folder = runner.new_folder(f"{kind}-{case.name}")
        watching = watched(job, identity.files, folder / "inputs.json")
        [result] = run_surveyed(case, kind, watching, SINGLE, folder, probe, timeout)
        _returned(folder).write_bytes(cloudpickle.dumps(result))
        lock_file.write(f"{folder.name}\n")
        return Baseline(job, read_trace(folder), result)


def run_calibration(case: Case, baseline: Baseline, timeout: float | None, *, follow: bool) -> Calibration:
    """Measure the baseline's noise and store it in its trace, unless it is there."""
    trace = baseline.trace
    with _locked(trace.folder / ".calibration.lock") as lock_file:
        # A job may ignore the baseline that it is offered. The lock file records that it did.
        follow = follow and not lock_file.read()
        if known := read_calibration(trace, follow):
            return known

        def nudged(perturbation: int) -> Trace:
            folder = case.runner.new_folder(f"calibration-{case.name}")
            like = probe_like(trace, follow=follow)
            probe = replace(like, perturbation=perturbation, precision=half_precision(trace))
            case.run("calibration", baseline.job, SINGLE, folder, probe, timeout)
            return read_trace(folder)

        def spent(traces: Iterable[Trace]) -> Iterator[Trace]:
            for each in traces:
                yield each
                manifest_path(each.folder, 0).unlink()
                data_path(each.folder, 0).unlink()

        runs = calibration_runs(trace)
        with ThreadPoolExecutor(min(runs, runs_that_fit(trace))) as pool:
            calibration = calibrate(trace, spent(pool.map(nudged, range(1, runs + 1))))
        write_calibration(trace, calibration)
        if follow and not calibration.followed:
            lock_file.write("does not follow\n")
        return calibration


def calibration_runs(baseline: Trace) -> int:
    # A single number's noise is pooled over its steps, so fewer steps need more runs.
    runs = 2 if len(baseline.steps) > 1 else 3
    # In half precision much of the noise is shared by a whole sample, so a run shows few draws of it.
    return runs + 2 * bool(half_precision(baseline))


def runs_that_fit(baseline: Trace) -> int:
    """How many repeats of the baseline may run at once. They leave half the memory to other work."""
    from harness.launch.devices import total_memory

    per_step = baseline.ranks[0].data_bytes // max(len(baseline.steps), 1)
    return max(1, total_memory() // 2 // max(_MEMORY_PER_STEP * per_step, 1))
