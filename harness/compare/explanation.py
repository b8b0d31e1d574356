"""A verdict in words, and the error that carries them."""

from __future__ import annotations

from harness.compare.verdict import Check, Verdict
from harness.trace.names import name_ranks

#: Failures that are listed after the first.
_LISTED = 4


class ParityError(AssertionError):
    """A parallel job did not compute what one card computes, or nothing shows that it did."""

    __module__ = "harness"
    verdict: Verdict

    @classmethod
    def of(cls, verdict: Verdict, next_step: str) -> ParityError:
        error = cls(f"{describe(verdict)}\n  {next_step}")
        error.verdict = verdict
        return error


def describe(verdict: Verdict) -> str:
    """What differs, where it began, and what the numbers say about why."""
    other = "a single card" if verdict.baseline_layout == "single" else verdict.baseline_layout
    failures, total = verdict.failures, len(verdict.checks)
    if verdict.passed:
        return f"{verdict.layout} matches {other}: {_count(total, 'tensor')}, {worst_error(verdict)}"
    if not failures:
        return f"{verdict.layout} cannot be judged against {other}: {verdict.problem}"
    first, later = failures[0], failures[1:]
    relation = "cannot be judged against" if first.too_noisy else "differs from"
    lines = [
        f"{verdict.layout} {relation} {other} at step {first.step}: {len(failures)} of {total} tensors",
        f"first:  {_failure(first, verdict)}",
        *verdict.diagnosis,
    ]
    # One cause often fails every later tensor, so another kind of failure is worth more than the next one.
    listed = sorted(later, key=lambda check: bool(check.problem) == bool(first.problem))[:_LISTED]
    for at, check in enumerate(check for check in later if check in listed):
        step = "" if check.step == first.step else f" (step {check.step})"
        lines.append(f"{'' if at else 'then:':8}{_failure(check, verdict)}{step}")
    if len(later) > _LISTED:
        lines.append(f"{'':8}and {len(later) - _LISTED} more")
    if verdict.problem:
        lines.append(f"also:   {verdict.problem}")
    return "\n  ".join(lines)


def _failure(check: Check, verdict: Verdict) -> str:
    if check.problem:
        return f"{check.name} {check.problem}"
    text = f"{check.name}   error {check.error:.1e}, allowed {check.allowed:.1e}"
    if check.value is not None:
        text += f" ({check.value:.9g} against {check.baseline_value:.9g})"
    return text + (f", on {name_ranks(check.ranks)}" if check.ranks and verdict.layout != "single" else "")


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"


def worst_error(verdict: Verdict) -> str:
    worst = verdict.worst
    if worst is None:
        return "nothing compared"
    return f"worst error {worst.error:.1e} of {worst.allowed:.1e} allowed ({verdict.tolerances} tolerances)"
