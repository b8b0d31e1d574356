"""What ``multigpu coverage`` and ``multigpu gate`` found, as terminal text and as JSON."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any, Literal

from harness.coverage.parallel.status import Finding
from harness.coverage.parallel.waivers import waiver_command
from harness.coverage.patch.assessment import CoverageVerdict
from harness.coverage.patch.lines import FileCoverage, Totals, spans
from harness.coverage.patch.settings import Settings
from harness.coverage.patch.statuses import Status, show_delta

FORMAT_VERSION = 1
HEADLINES = ("passed", "failed", "could not judge")

CaseLabel = Literal["passed", "failed", "skipped", "declared skip", "known bug", "notice"]


@dataclass(frozen=True)
class CaseSummary:
    """One test of a gate run."""

    id: str
    outcome: CaseLabel
    message: str = ""
    #: Where the test is, when that is in the checkout.
    path: str | None = None
    line: int | None = None
    devices: tuple[str, ...] = ()
    #: The overrides, workarounds and stand-in kernels under which it ran.
    changes: tuple[str, ...] = ()
    #: Whether its result is that of an earlier run on the same inputs.
    reused: bool = False


@dataclass(frozen=True)
class Summary:
    exit_status: int
    #: Why there is no verdict.
    problems: Sequence[str] = ()
    coverage: CoverageVerdict | None = None
    cases: Sequence[CaseSummary] | None = None
    #: The coverable patch lines that no passing parallel comparison ran.
    uncompared: Mapping[str, frozenset[int]] | None = None
    notes: Sequence[str] = ()
    #: Such as "1/4", when this is one machine's part and the verdict is still to come.
    shard: str | None = None
    #: The changed parallel statements.
    parallel: Sequence[Finding] | None = None

    @property
    def not_compared(self) -> list[Finding]:
        """Those that count against the status come first."""
        findings = [finding for finding in self.parallel or () if finding.state != "compared"]
        return sorted(
            findings, key=lambda finding: (finding.state != "uncompared", finding.state != "waived")
        )

    @property
    def waiver_hint(self) -> str | None:
        """The command that waives the first uncompared function."""
        first = next((finding for finding in self.not_compared if finding.state == "uncompared"), None)
        return waiver_command(first.path, first.function) if first else None

    @property
    def headline(self) -> str:
        headline = HEADLINES[self.exit_status]
        return f"{headline} (shard {self.shard}; --merge judges the coverage)" if self.shard else headline

    @property
    def all_notes(self) -> list[str]:
        return [*self.notes, *(self.coverage.notes if self.coverage else ())]


def printable(text: str) -> str:
    """One line, with control characters and undecodable bytes spelled out."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def show_lines(lines: Iterable[int]) -> str:
    return ", ".join(str(first) if first == last else f"{first}-{last}" for first, last in spans(lines))


def show_changed_lines(finding: Finding) -> str:
    changed = show_lines(set(finding.lines) - set(finding.deletions))
    deleted = f"deleted code at {show_lines(finding.deletions)}" if finding.deletions else ""
    return "; ".join(filter(None, [changed, deleted]))


def show_finding(finding: Finding) -> str:
    detail = f": {finding.detail}" if finding.detail else ""
    return f"{finding.path}: {show_changed_lines(finding)} ({finding.function}){detail}"


def show_percent(totals: Totals | None, settings: Settings) -> str | None:
    return None if totals is None or totals.percent is None else settings.show(totals.percent)


def coverage_delta(verdict: CoverageVerdict) -> str | None:
    """None when there is no base to compare with."""
    head, base = (totals.percent if totals else None for totals in (verdict.head, verdict.base))
    return None if head is None or base is None else show_delta(head - base, verdict.criteria.settings)


def lacking(verdict: CoverageVerdict) -> list[tuple[str, FileCoverage]]:
    """The files with patch lines that lack coverage, most first."""
    files = [(path, file) for path, file in verdict.patch.items() if file.misses or file.partials]
    return sorted(files, key=lambda item: -len(item[1].misses) - len(item[1].partials))


def status_word(status: Status) -> str:
    if status.met is None:
        return "not judged"
    return "passed" if status.met else "informational" if status.rule.informational else "FAILED"


def case_counts(cases: Sequence[CaseSummary]) -> str:
    counts = Counter(case.outcome for case in cases)
    devices = sorted({device.upper() for case in cases for device in case.devices})
    tally = ", ".join(f"{count} {outcome}" for outcome, count in counts.most_common()) or "none ran"
    tally += f" (on {' and '.join(devices)})" if devices else ""
    reused = sum(case.reused for case in cases)
    return f"{tally}; {reused} of them reused" if reused else tally


def as_text(summary: Summary) -> str:
    """The problems are left to the caller, since they belong on standard error."""
    return "\n".join(map(printable, _text(summary)))


def _text(summary: Summary) -> Iterator[str]:
    if summary.cases is not None:
        yield f"cases: {case_counts(summary.cases)}"
        for case in summary.cases:
            if case.outcome != "passed" and not (case.reused and case.outcome == "known bug"):
                reason = case.message.strip().partition("\n")[0]
                yield f"  {case.outcome}: {case.id}" + (f": {reason}" if reason else "")
    if verdict := summary.coverage:
        for status in verdict.statuses:
            yield f"{status.rule.name}: {status_word(status)}: {status.message}"
        if files := lacking(verdict):
            yield "patch lines without coverage:"
        for path, file in files:
            kinds = (("missed", file.misses), ("partial", file.partials))
            yield f"  {path}: " + "; ".join(f"{kind} {show_lines(lines)}" for kind, lines in kinds if lines)
    listed = {(finding.path, line) for finding in summary.not_compared for line in finding.lines}
    others = {
        p: [n for n in lines if (p, n) not in listed] for p, lines in (summary.uncompared or {}).items()
    }
    if any(others.values()):
        yield "patch lines that no passing comparison ran, and that need none:"
        yield from (f"  {path}: {show_lines(lines)}" for path, lines in others.items() if lines)
    if summary.not_compared:
        yield "changed parallel statements that no passing comparison of several ranks ran:"
        yield from (f"  {finding.state}: {show_finding(finding)}" for finding in summary.not_compared)
    if summary.waiver_hint:
        yield f"  if no case can run them, waive them with a reason: {summary.waiver_hint}"
    yield from (f"note: {note}" for note in summary.all_notes)
    yield f"result: {summary.headline}"


def as_json(summary: Summary) -> dict[str, Any]:
    document: dict[str, Any] = {
        "version": FORMAT_VERSION,
        "passed": summary.exit_status == 0,
        "exit_status": summary.exit_status,
        "problems": list(summary.problems),
        "notes": summary.all_notes,
        "patch": _totals(Totals(), Settings()),
    }
    if verdict := summary.coverage:
        settings = verdict.criteria.settings
        document |= {
            "commit": verdict.criteria.checkout.head,
            "merge_base": verdict.criteria.fork,
            "patch": _totals(verdict.patch_totals, settings),
            "project": verdict.head and _totals(verdict.head, settings),
            "base": verdict.base and _totals(verdict.base, settings),
            "delta": coverage_delta(verdict),
            "statuses": [
                {"name": s.rule.name, "passed": s.passed, "target_met": s.met, "message": s.message}
                for s in verdict.statuses
            ],
            "files": {
                path: {"hits": sorted(f.hits), "misses": sorted(f.misses), "partials": sorted(f.partials)}
                for path, f in verdict.patch.items()
            },
        }
    if summary.cases is not None:
        document["cases"] = [asdict(case) for case in summary.cases]
    if summary.shard:
        document["shard"] = summary.shard
    if summary.uncompared is not None:
        document["uncompared"] = {path: sorted(lines) for path, lines in summary.uncompared.items()}
    if summary.parallel is not None:
        document["parallel"] = [asdict(finding) for finding in summary.parallel]
    return document


def _totals(totals: Totals, settings: Settings) -> dict[str, Any]:
    return asdict(totals) | {"lines": totals.lines, "percent": show_percent(totals, settings)}
