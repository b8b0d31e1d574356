"""One parity check: the baseline, then the layout beside the calibration, then the verdict."""

from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from harness.compare.calibration import Calibration
from harness.compare.explanation import ParityError
from harness.compare.layers import first_wrong_layer
from harness.compare.measure import pair
from harness.compare.stages.resumed import judge_first_half, judge_second_half
from harness.compare.stages.whole_run import judge_run, suspect_mapping
from harness.compare.tolerances import Tolerance, as_tolerances
from harness.compare.verdict import Check, Verdict
from harness.errors import JobError, short_path
from harness.layout import Layout
from harness.parity.baseline import Baseline, calibration_runs, run_baseline, run_calibration, runs_that_fit
from harness.parity.runner import Case, Job
from harness.parity.survey import probe_like
from harness.rank import Probe
from harness.trace.assembly import read_tensor
from harness.trace.names import kind_of, stage_of
from harness.trace.reader import Array, Trace, read_trace


@dataclass(frozen=True)
class ParityResult:
    """A check that passed."""

    #: What the job returned on each rank.
    results: list[Any]
    baseline_result: Any
    verdict: Verdict = field(repr=False)
    trace: Trace = field(repr=False)
    baseline_trace: Trace = field(repr=False)

    def tensor(self, name: str, step: int = 0) -> Array:
        """A tensor that the layout's ranks recorded, put together."""
        key = (name, step)
        shape = pair(self.baseline_trace, self.trace, key)[0].shape if key in self.trace.pieces else None
        return read_tensor(self.trace, key, shape)

    def baseline_tensor(self, name: str, step: int = 0) -> Array:
        return read_tensor(self.baseline_trace, (name, step))


def check_parity(
    case: Case,
    job: Job,
    layout: str | Layout,
    *,
    baseline: Job | None = None,
    tolerances: Mapping[str, float | Tolerance] | None = None,
    timeout: float | None = None,
    follow: bool = True,
    localise: bool = True,
    resume_under: str | Layout | None = None,
) -> ParityResult:
    """Raise ParityError unless `job` computes under `layout` what it, or `baseline`, computes on one card.

    With `resume_under` the job saves midway and goes on under that layout, whose result is returned.
    """
    layout, overrides = Layout.parse(layout), as_tolerances(tolerances)
    second = None if resume_under is None else Layout.parse(resume_under)
    single_card = job if baseline is None else baseline
    for each in filter(None, (layout, second)):
        case.admit(job, each, timeout)
    case.admit(single_card, Layout(), timeout)
    with _labelled("the single-card baseline failed"):
        expected = run_baseline(case, single_card, timeout)
    probe, same_job = probe_like(expected.trace, follow=follow), single_card == job

    def conclude(results: list[Any], trace: Trace, verdict: Verdict) -> ParityResult:
        case.attach(trace.folder, verdict)
        if not verdict.passed:
            raise ParityError.of(verdict, f"logs:   {short_path(trace.folder / 'workerlog.0')}")
        case.notices += [line for line in verdict.diagnosis if line not in case.notices]
        return ParityResult(results, expected.result, verdict, trace, expected.trace)

    if second is None:
        results, trace, calibration = _run_calibrated(case, job, layout, probe, expected, timeout)
        verdict = judge_run(expected.trace, trace, calibration, overrides, same_job=same_job)
        if localise and _worth_localising(verdict, trace, expected.trace):
            layer = _localise(case, job, single_card, layout, timeout, follow, verdict.failures[0])
            verdict = replace(verdict, diagnosis=(*verdict.diagnosis, *layer, *suspect_mapping(layer, trace)))
        return conclude(results, trace, verdict)

    with TemporaryDirectory(prefix="checkpoint-", dir=case.runner.folder) as folder:
        saving = replace(probe, save_to=Path(folder))
        results, first, calibration = _run_calibrated(case, job, layout, saving, expected, timeout)
        conclude(
            results, first, judge_first_half(expected.trace, first, calibration, overrides, same_job=same_job)
        )
        # A Trainer makes a folder for each checkpoint, and a plain loop may not.
        resuming = replace(probe, resume_from=next(Path(folder).glob("checkpoint-*"), Path(folder)))
        with _labelled(f"resuming the checkpoint of {layout} under {second} failed"):
            results, trace, _ = _run_calibrated(case, job, second, resuming, expected, timeout)
    verdict = judge_second_half(expected.trace, first, trace, calibration, overrides, same_job=same_job)
    return conclude(results, trace, verdict)


def _run_calibrated(
    case: Case, job: Job, layout: Layout, probe: Probe, expected: Baseline, timeout: float | None
) -> tuple[list[Any], Trace, Calibration | None]:
    """Run the layout beside the baseline's calibration, or before it if memory is short."""
    measured, follow = bool(expected.trace.facts.get("seeded")), probe.follow is not None
    folder = case.runner.new_folder(case.name)
    pool = ThreadPoolExecutor(1)
    at_once = measured and runs_that_fit(expected.trace) > calibration_runs(expected.trace)
    beside = [pool.submit(run_calibration, case, expected, timeout, follow=follow)] if at_once else []
    pool.shutdown(wait=False)
    try:
        results = case.run("layout", job, layout, folder, probe, timeout)
    except Exception:
        # Calibration runs see the test's environment, so they end before it does. Ctrl-C does not wait.
        wait(beside)
        raise
    trace = read_trace(folder)
    if not measured:
        return results, trace, None
    with _labelled("a calibration run of the single-card baseline failed"):
        for calibrating in beside:
            calibrating.result()
        return results, trace, run_calibration(case, expected, timeout, follow=trace.followed)


@contextmanager
def _labelled(which: str) -> Iterator[None]:
    """Say which of a check's jobs a rank's error came from."""
    try:
        yield
    except JobError as error:
        error.args = (f"{which}: {error.args[0]}", *error.args[1:])
        raise


def _worth_localising(verdict: Verdict, *traces: Trace) -> bool:
    first = verdict.first
    # No layer has a part in the stages around training, or in an update from the right gradient.
    numerical = first is not None and not (
        (first.problem and not first.fit_ratio) or stage_of(first.name) or kind_of(first.name) == "weight"
    )
    return numerical and all(trace.facts.get("layer_probes") for trace in traces)


def _localise(
    case: Case, job: Job, single_card: Job, layout: Layout, timeout: float | None, follow: bool, first: Check
) -> list[str]:
    try:
        expected = run_baseline(case, single_card, timeout, layers=True).trace
        folder = case.runner.new_folder(f"rerun-{case.name}")
        probe = replace(probe_like(expected, follow=follow), layers=True)
        case.run("rerun", job, layout, folder, probe, timeout)
        line = first_wrong_layer(expected, read_trace(folder), first)
    except Exception as error:
        # Whatever went wrong here, the verdict that led to the rerun still stands.
        cause = getattr(error, "summary", None) or f"{type(error).__name__}: {error}"
        line = f"the rerun to find the first wrong layer failed: {cause}"
    return [line] if line else []
