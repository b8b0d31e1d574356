"""The geometry of the HTML report's charts: loss curves, and error against allowance by tensor and step."""

import math
from dataclasses import dataclass

from harness.compare.verdict import Check, Verdict
from harness.trace.names import kind_of, stage_of

WIDTH, HEIGHT = 340, 170
LEFT, RIGHT, TOP, BOTTOM = 62, 330, 12, 146
#: A map shows at most this many rows and steps. A case that passed needs fewer.
_ROWS, _PASSED_ROWS, _STEPS = 60, 24, 12
_PHASES = {
    **dict.fromkeys(("loading", "initialising", "resuming"), "start"),
    **dict.fromkeys(("input", "output", "value"), "forward"),
    **dict.fromkeys(("output_grad", "grad", "grad_norm"), "gradient"),
    "weight": "update",
    "saving": "save",
}


@dataclass(frozen=True)
class Curve:
    name: str
    #: In the chart's own coordinates.
    points: list[tuple[float, float]]
    baseline: list[tuple[float, float]]
    checks: list[Check]
    low: float
    high: float


def loss_curves(verdict: Verdict) -> list[Curve]:
    series: dict[str, list[Check]] = {}
    for check in verdict.checks:
        if check.value is not None and kind_of(check.name) == "value" and "loss" in check.name.lower():
            series.setdefault(check.name, []).append(check)
    return [_curve(name, series[name]) for name in sorted(series, key=len)[:3]]


def _curve(name: str, checks: list[Check]) -> Curve:
    values, baseline = [c.value or 0.0 for c in checks], [c.baseline_value or 0.0 for c in checks]
    low, high = min(values + baseline), max(values + baseline)

    def share(value: float, first: float, last: float) -> float:
        return (value - first) / (last - first) if last > first else 0.5

    def points(numbers: list[float]) -> list[tuple[float, float]]:
        across = (
            LEFT + 8 + (RIGHT - LEFT - 16) * share(c.step, checks[0].step, checks[-1].step) for c in checks
        )
        up = (BOTTOM - 8 - (BOTTOM - TOP - 16) * share(number, low, high) for number in numbers)
        return [(round(x, 1), round(y, 1)) for x, y in zip(across, up, strict=True)]

    return Curve(name, points(values), points(baseline), checks, low, high)


@dataclass(frozen=True)
class ErrorMap:
    """A row for each parameter or other name, and under each phase a column for each step."""

    phases: list[str]
    steps: list[int]
    #: In execution order; then by phase and step.
    rows: dict[str, dict[tuple[str, int], Check]]
    hidden_rows: int
    hidden_steps: int


def _row(check: Check) -> str:
    """A weight shares a row with its gradient."""
    kind, _, rest = check.name.partition(" ")
    return rest if kind in ("loaded", "restored", "grad", "weight") and rest else check.name


def error_map(verdict: Verdict) -> ErrorMap:
    """Where there are too many to show: the first failures, then the tensors nearest their allowance."""
    rows: dict[str, dict[tuple[str, int], Check]] = {}
    for check in verdict.checks:
        phase = _PHASES.get(stage_of(check.name) or "") or _PHASES[kind_of(check.name)]
        rows.setdefault(_row(check), {})[phase, check.step] = check
    ranked = [*verdict.failures, *sorted(verdict.checks, key=lambda check: -check.ratio)]
    names = set(list(dict.fromkeys(map(_row, ranked)))[: _PASSED_ROWS if verdict.passed else _ROWS])
    steps = list(dict.fromkeys(check.step for check in ranked))
    shown = {name: cells for name, cells in rows.items() if name in names}
    used = {phase for cells in shown.values() for phase, _ in cells}
    phases = [phase for phase in dict.fromkeys(_PHASES.values()) if phase in used]
    return ErrorMap(phases, sorted(steps[:_STEPS]), shown, len(rows) - len(shown), len(steps[_STEPS:]))


def shade(check: Check) -> str:
    """The CSS class of a cell."""
    if check.problem:
        return "problem"
    if check.differs:
        return "far" if check.ratio >= 100 else "over"
    return "near" if check.ratio > 0.5 else "within" if check.ratio > 0.1 else "well"


def ratio_text(check: Check) -> str:
    if check.problem:
        return "!"
    if check.ratio < 10:
        return f"{check.ratio:.2f}" if check.error else "0"
    if math.isinf(check.ratio):
        return "∞"
    return f"{check.ratio:,.0f}" if check.ratio < 1e6 else f"{check.ratio:.0e}"
