"""The verdict on a run that was saved midway and resumed, against one that was never broken."""

from collections.abc import Mapping
from dataclasses import replace

from harness.compare.calibration import Calibration
from harness.compare.measure import measure_all
from harness.compare.stages.whole_run import judge_run, with_checks
from harness.compare.tolerances import Tolerance, matches
from harness.compare.verdict import Check, Verdict
from harness.trace.names import Key, kind_of, stage_of
from harness.trace.reader import Trace


def judge_first_half(
    baseline: Trace,
    first: Trace,
    calibration: Calibration | None,
    tolerances: Mapping[str, Tolerance],
    *,
    same_job: bool,
) -> Verdict:
    """The run ends at its checkpoint, so what a job does after its last step is left to the second half."""
    last = _last_update(first)

    def reached(key: Key) -> bool:
        return key in first.pieces or (key[1] <= last and kind_of(key[0]) != "value")

    expected, found = baseline.only(reached), first.only(lambda key: not _is_state(key))
    verdict = judge_run(expected, found, calibration, _used(tolerances, found, baseline), same_job=same_job)
    if last >= _last_update(baseline):
        problem = "the job did not stop midway: watch a Trainer, or obey rank.probe.save_to"
        return replace(verdict, problem=problem)
    return verdict


def judge_second_half(
    baseline: Trace,
    first: Trace,
    second: Trace,
    calibration: Calibration | None,
    tolerances: Mapping[str, Tolerance],
    *,
    same_job: bool,
) -> Verdict:
    step = _last_update(first) + 1
    # All that the baseline recorded is compared by one half or the other.
    expected = baseline.only(lambda key: key not in first.pieces or key in second.pieces)
    expected = expected.only(lambda key: key[1] >= step or key in second.pieces or not _is_evaluation(key))
    found = second.only(lambda key: not _is_state(key))
    verdict = judge_run(expected, found, calibration, _used(tolerances, found, baseline), same_job=same_job)
    verdict = with_checks(verdict, _check_state(first, second, step), second)
    if (failure := verdict.first) and not failure.too_noisy and stage_of(failure.name) in (None, "data"):
        verdict = replace(verdict, diagnosis=(f"resuming: {_suspect(failure, step)}", *verdict.diagnosis))
    return replace(verdict, layout=f"{first.layout} resumed under {second.layout}")


def _check_state(first: Trace, second: Trace, step: int) -> list[Check]:
    """What the first half held when it saved must come back to the last bit."""
    if any(kind_of(name) == "grad" and at < step for name, at in second.pieces):
        again = f"is wrong: the run starts again from step {min(second.steps)}, and not from step {step}"
        return [Check("restored step count", min(second.steps), problem=again)]
    saved, restored = first.only(_is_state), second.only(_is_state)
    if not saved.pieces or not restored.pieces:
        return []
    # A flat shard of the optimiser's state has no place in a weight, so the update alone shows its loss.
    flat = any(trace.facts.get("flat_optimizer_state") for trace in (first, second))
    checks = []
    for found in measure_all(saved, restored):
        problem = found.problem
        if found.key not in saved.pieces or (flat and problem):
            continue
        if found.key not in restored.pieces:
            problem = "is missing: it was there when the checkpoint was saved"
        checks.append(
            Check(*found.key, found.error, 0.0, found.scale, problem, (), found.value, found.baseline_value)
        )
    return checks


def _suspect(failure: Check, step: int) -> str:
    if stage_of(failure.name) == "data":
        return "the run has lost its place in the data"
    if failure.step == step and kind_of(failure.name) == "weight":
        return "the first update is wrong, so the optimiser's state or the learning rate did not come back"
    return f"all before step {step} matched; if this layout passes unbroken, the checkpoint lost something"


def _used(tolerances: Mapping[str, Tolerance], half: Trace, baseline: Trace) -> dict[str, Tolerance]:
    """Without the patterns that name what only the other half records."""

    def names(pattern: str, trace: Trace) -> bool:
        return any(matches(name, pattern) for name, _ in trace.pieces)

    return {key: value for key, value in tolerances.items() if names(key, half) or not names(key, baseline)}


def _last_update(trace: Trace) -> int:
    return max(
        (step for name, step in trace.pieces if kind_of(name) == "grad"), default=max(trace.steps, default=0)
    )


def _is_state(key: Key) -> bool:
    return stage_of(key[0]) == "resuming"


def _is_evaluation(key: Key) -> bool:
    """An epoch's evaluation comes after a checkpoint that is saved at its last step."""
    return stage_of(key[0]) == "evaluation"
