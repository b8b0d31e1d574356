"""The verdict on a whole run: its tensors against the baseline's, and what its ranks observed."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from harness.compare.calibration import Calibration
from harness.compare.judge import judge
from harness.compare.stages.initialising import check_initialising
from harness.compare.stages.masks import check_masks
from harness.compare.stages.rows import check_rows
from harness.compare.tolerances import Tolerance
from harness.compare.verdict import Check, Verdict
from harness.trace.facts import Evaluation, Save, observed
from harness.trace.names import Key, name_ranks, position, stage_of
from harness.trace.reader import Trace

_LOST = {
    "loading": "the run does not start from the weights that one card starts from",
    "initialising": "the job's own random weights are wrong; training was compared from seeded ones",
    "data": "the ranks do not read what one card reads",
    "dropout": "the masks are wrong; the arithmetic was compared without them",
    "evaluation": "the weights match, and what is reported of them does not",
    "saving": "what was written does not hold the weights that the ranks had",
    "resuming": "the run does not go on from the state that was saved",
}


def judge_run(
    baseline: Trace,
    other: Trace,
    calibration: Calibration | None = None,
    tolerances: Mapping[str, float | Tolerance] | None = None,
    *,
    same_job: bool = True,
) -> Verdict:
    """A baseline that is not the `same_job` says nothing about initialisers, samplers and dropout rates."""
    verdict = judge(*_comparable(baseline, other, same_job), calibration=calibration, tolerances=tolerances)
    own = baseline if same_job else None
    stages = [*check_initialising(own, other), *check_rows(own, other), *check_masks(own, other)]
    verdict, left_out = _without_noisy_metrics(verdict)
    verdict = with_checks(verdict, [*stages, *_check_saves(other)], other)
    return replace(verdict, diagnosis=(*verdict.diagnosis, *left_out))


def with_checks(verdict: Verdict, checks: Sequence[Check], trace: Trace) -> Verdict:
    """Put more checks in their places, and name the stage of what then fails first."""
    merged = list(verdict.checks)
    for check in reversed(checks if merged else ()):
        place = position((check.name, check.step))
        merged.insert(sum(position((c.name, c.step)) < place for c in merged), check)
    whole = replace(verdict, checks=tuple(merged))
    first = whole.first
    diagnosis = verdict.diagnosis if first == verdict.first else ()
    if first and not first.too_noisy and (stage := stage_of(first.name)):
        named = (f"{stage}: {_LOST[stage]}", *_uneven_set(first, trace))
        diagnosis = tuple(dict.fromkeys((*named, *diagnosis)))
    return replace(whole, diagnosis=diagnosis)


def suspect_mapping(lines: Sequence[str], trace: Trace) -> Iterator[str]:
    """Loaded weights are put together by the mapping that cut them, so a wrong one shows in their layer."""
    for layer in re.findall(r"first wrong layer: (\S+) \(what it hands", "".join(lines)):
        loaded = (pieces for (name, _), pieces in trace.pieces.items() if name.startswith(f"loaded {layer}."))
        if any(pieces[0].record.index for pieces in loaded):
            yield "loading: check that the model's tensor-parallel mapping cuts its weights as it reads them"


def _is_metric(name: str) -> bool:
    return name.startswith("evaluated ") and "loss" not in name


def _without_noisy_metrics(verdict: Verdict) -> tuple[Verdict, list[str]]:
    """A count of signs, such as DPO's accuracy while the policy is still its reference, is all rounding."""
    noisy = [check for check in verdict.checks if check.too_noisy and _is_metric(check.name)]
    if not noisy:
        return verdict, []
    kept = tuple(check for check in verdict.checks if check not in noisy)
    names = ", ".join(dict.fromkeys(check.name.removeprefix("evaluated ") for check in noisy))
    diagnosis = () if verdict.first in noisy else verdict.diagnosis
    return replace(verdict, checks=kept, diagnosis=diagnosis), [f"too noisy to judge, and left out: {names}"]


def _comparable(baseline: Trace, other: Trace, same_job: bool) -> tuple[Trace, Trace]:
    """Both traces without what the helpers recorded unasked, where one side cannot have it."""

    def has(trace: Trace, word: str) -> bool:
        return any(name.startswith(word) for name, _ in trace.pieces)

    words = () if same_job else ("evaluated ", "saved ")
    one_sided = tuple(word for word in words if not (has(baseline, word) and has(other, word)))

    def wanted(key: Key) -> bool:
        # A pipeline keeps its logits, so it can report a loss and no metric.
        unreported = any(t.layout.pp > 1 and key not in t.pieces for t in (baseline, other))
        return not (key[0].startswith(one_sided) or (_is_metric(key[0]) and unreported))

    return baseline.only(wanted), other.only(wanted)


def _check_saves(trace: Trace) -> list[Check]:
    lost: dict[tuple[str, int], tuple[str, list[int]]] = {}
    saves = observed(trace, Save)
    for rank, save in saves:
        for name, problem in save.lost.items():
            lost.setdefault((f"saved {name}", save.step), (problem, []))[1].append(rank)
    failures = [
        Check(*key, problem=f"of {name_ranks(sorted(set(ranks)))} {problem}")
        for key, (problem, ranks) in lost.items()
    ]
    return failures or list(dict.fromkeys(Check(f"saved {save.folder}", save.step) for _, save in saves))


def _uneven_set(first: Check, trace: Trace) -> Iterator[str]:
    if first.name.startswith("evaluated ") and first.differs:
        for _, seen in observed(trace, Evaluation):
            if seen.step == first.step and seen.rows and seen.rows % seen.batch:
                yield (
                    f"batches of {seen.batch} do not divide the {seen.rows} rows of the set: "
                    "look at how the last batch is padded, gathered and cut"
                )
