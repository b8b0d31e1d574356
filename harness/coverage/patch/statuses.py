"""Codecov's patch and project statuses."""

from dataclasses import dataclass
from decimal import Decimal

from harness.coverage.patch.lines import Report, Totals
from harness.coverage.patch.rules import Rule
from harness.coverage.patch.settings import Settings

#: How far a project may still drop once the deleted lines are out of its base.
_FORGIVEN = Decimal("0.005")


@dataclass(frozen=True)
class Reports:
    """`patch` is the head's added lines, and `removed` the base's deleted ones."""

    head: Report
    patch: Report
    base: Report | None
    removed: Report


@dataclass(frozen=True)
class Status:
    rule: Rule
    #: Whether the target was reached; None when there was no base to compare with.
    met: bool | None
    message: str

    @property
    def passed(self) -> bool:
        return self.met is not False or self.rule.informational


def evaluate(rule: Rule, reports: Reports, settings: Settings) -> Status:
    base = _totals(reports.base or {}, rule)
    if rule.kind == "patch":
        return _patch(rule, _totals(reports.patch, rule), base, settings)
    return _project(rule, _totals(reports.head, rule), base, _totals(reports.removed, rule), settings)


def _totals(report: Report, rule: Rule) -> Totals:
    return Totals.of(file for path, file in report.items() if path in rule.paths)


def _patch(rule: Rule, patch: Totals, base: Totals, settings: Settings) -> Status:
    if patch.percent is None:
        return Status(rule, True, "coverage not affected: the patch has no coverable line")
    shown = f"{settings.show(patch.percent)}% of diff hit"
    target = base.percent if rule.target is None else rule.target
    if target is None:
        return _without_base(rule, shown)
    return _against(rule, patch.percent, target, shown, settings)


def _project(rule: Rule, head: Totals, base: Totals, removed: Totals, settings: Settings) -> Status:
    if head.percent is None:
        return Status(rule, False, "the report has no line under this status's paths")
    shown = f"{settings.show(head.percent)}%"
    if rule.target is not None:
        return _against(rule, head.percent, rule.target, shown, settings)
    if base.percent is None:
        return _without_base(rule, shown)
    message = f"{shown} ({show_delta(head.percent - base.percent, settings) or '+0%'}) compared to the base"
    if head.percent >= base.percent - rule.threshold:
        return Status(rule, True, message)
    rest = Totals(0, base.hits - removed.hits, base.misses - removed.misses, base.partials - removed.partials)
    if rule.adjust_base and removed.lines and rest.percent is not None:
        met = rest.percent - rule.threshold - head.percent < _FORGIVEN
        return Status(
            rule, met, f"{message}, which has {settings.show(rest.percent)}% without the deleted lines"
        )
    return Status(rule, False, message)


def _against(rule: Rule, percent: Decimal, target: Decimal, shown: str, settings: Settings) -> Status:
    met = percent >= target - rule.threshold
    if met and percent < target:
        against = f"within {settings.show(rule.threshold)}% threshold of {settings.show(target)}%"
    else:
        against = f"target {settings.show(target)}%"
    return Status(rule, met, f"{shown} ({against})")


def _without_base(rule: Rule, shown: str) -> Status:
    message = (
        f"{shown} (the target is auto, and there is no base report: pass --base-report, or set a target)"
    )
    return Status(rule, None if rule.passes_without_base else False, message)


def show_delta(delta: Decimal, settings: Settings) -> str:
    """Signed, and blank when nothing changed."""
    return f"{'+' if delta > 0 else ''}{settings.show(delta)}%" if delta else ""
