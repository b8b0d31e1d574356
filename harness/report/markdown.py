"""A summary as Markdown: the pull request's comment, and the job summary."""

import html
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence

from harness.coverage.parallel.status import Finding
from harness.coverage.patch.assessment import CoverageVerdict
from harness.coverage.patch.lines import FileCoverage, Totals
from harness.report.summary import (
    CaseSummary,
    Summary,
    case_counts,
    coverage_delta,
    lacking,
    printable,
    show_changed_lines,
    show_lines,
    show_percent,
    status_word,
)

#: By this first line a later run finds the comment that it replaces.
MARKER = "<!-- pytest-multigpu -->"

_COMMENT_ROWS = 10
_MESSAGE_LINES = 12
# GitHub refuses a comment of more characters, and a job summary of more bytes.
_COMMENT_SIZE = 65_000
_JOB_SUMMARY_SIZE = 1_000_000


def comment(summary: Summary) -> str:
    return _fit(_blocks(summary, _COMMENT_ROWS), _COMMENT_SIZE)


def job_summary(summary: Summary) -> str:
    """Like the comment, with every file, case and missed line."""
    return _fit(_blocks(summary, None), _JOB_SUMMARY_SIZE)


def code(text: str) -> str:
    """Users' text, in a span that no character of it can end or turn into a link or a mention."""
    text = printable(text)
    fence = _fence(text, 1)
    return f"{fence} {text} {fence}" if "`" in text or not text else f"{fence}{text}{fence}"


def _fence(text: str, shortest: int) -> str:
    return "`" * max([shortest, *(len(run) + 1 for run in re.findall("`+", text))])


def _fit(blocks: Iterable[str], size: int) -> str:
    kept = []
    for block in blocks:
        size -= len(block.encode()) + 2
        kept.append(block if size >= 0 else "The rest is too long for GitHub; the JSON report has all of it.")
        if size < 0:
            break
    return "\n\n".join(kept) + "\n"


def _blocks(summary: Summary, rows: int | None) -> Iterator[str]:
    """The verdict and what to do come first. With `rows` of None, nothing is cut short."""
    yield f"{MARKER}\n## multigpu: {summary.headline}"
    if steps := list(_next_steps(summary)):
        yield _bullets(steps, rows)
    elif summary.exit_status == 0:
        yield "Nothing to do."
    yield from _failed_cases(summary.cases or (), rows)
    yield from _parallel(summary, rows)
    if summary.all_notes:
        yield _bullets([f"Note: {code(note)}" for note in summary.all_notes], None)
    if summary.coverage:
        yield "### Coverage"
        yield from _coverage(summary.coverage, rows)
    if summary.uncompared and rows is None:
        count = sum(map(len, summary.uncompared.values()))
        yield f"No passing parallel comparison ran {_count(count, 'line')} of the patch, parallel or not:"
        yield _bullets(
            [f"{code(path)}: {show_lines(lines)}" for path, lines in summary.uncompared.items()], rows
        )
    if summary.cases is not None:
        yield from _other_cases(summary.cases, rows)


def _next_steps(summary: Summary) -> Iterator[str]:
    yield from map(code, summary.problems)
    if failed := [case for case in summary.cases or () if case.outcome == "failed"]:
        yield f"Mend what makes {_count(len(failed), 'case')} fail. The first is {code(failed[0].id)}."
    for status in summary.coverage.statuses if summary.coverage else ():
        if not status.passed:
            if status.rule.name == "parallel":
                yield f"Extend a case to run the lines below, or waive them: {status.message}."
            else:
                yield f"Add tests for the {code(status.rule.name)} status: {status.message}."


def _parallel(summary: Summary, rows: int | None) -> Iterator[str]:
    def place(finding: Finding) -> str:
        return code(f"{finding.path}::{finding.function}")

    findings = summary.not_compared
    if uncompared := [finding for finding in findings if finding.state == "uncompared"]:
        yield "### Parallel code that no passing comparison ran"
        table = [
            (place(f), show_changed_lines(f), code(f.why_parallel), code(f.detail)) for f in uncompared[:rows]
        ]
        if rest := len(uncompared) - len(table):
            table.append((f"... and {rest} more", "", "", ""))
        yield _table([("Where", "Lines", "Parallel because it", "What to do"), *table])
        yield f"If no case can run it, waive it with a reason: {code(summary.waiver_hint or '')}"
    # Reviewers must see every reason, so these are never cut short.
    if waived := [finding for finding in findings if finding.state == "waived"]:
        yield "### Waived"
        reasons = dict.fromkeys(finding.detail for finding in waived)
        places = {
            r: [f"{place(f)} {show_changed_lines(f)}" for f in waived if f.detail == r] for r in reasons
        }
        yield _bullets(
            [f"{code(reason)}: {', '.join(_first(places[reason], rows))}" for reason in reasons], None
        )
    if apart := [finding for finding in findings if finding.state not in ("uncompared", "waived")]:
        items = [f"{finding.state}: {place(finding)} {show_changed_lines(finding)}" for finding in apart]
        yield _folded("Parallel statements that need no comparison", _bullets(items, rows))


def _coverage(verdict: CoverageVerdict, rows: int | None) -> Iterator[str]:
    settings, patch = verdict.criteria.settings, verdict.patch_totals
    if missing := patch.misses + patch.partials:
        percent = show_percent(patch, settings)
        yield f"Patch coverage is {percent}% with {_count(missing, 'line')} in your changes missing coverage."
    elif not verdict.problems:
        yield "All modified and coverable lines are covered by tests."
    if verdict.statuses:
        table = [(code(s.rule.name), status_word(s), s.message) for s in verdict.statuses]
        yield _table([("Status", "Result", "Detail"), *table])
    if files := lacking(verdict):
        shown = files[:rows]
        table = [
            (
                code(path),
                f"{show_percent(Totals.of([file]), settings)}%",
                _missing_lines([file], listed=rows is None),
            )
            for path, file in shown
        ]
        if rest := [file for _, file in files[len(shown) :]]:
            table.append((f"... and {len(rest)} more", "", _missing_lines(rest, listed=False)))
        yield _table([("Files with missing lines", "Patch %", "Lines"), *table])
    if verdict.head:
        yield _totals_table(verdict, verdict.head, verdict.base)


def _missing_lines(files: Sequence[FileCoverage], *, listed: bool) -> str:
    kinds = {
        "missing": [n for f in files for n in f.misses],
        "partial": [n for f in files for n in f.partials],
    }
    return ", ".join(
        f"{len(lines)} {kind}" + (f" ({show_lines(lines)})" if listed else "")
        for kind, lines in kinds.items()
        if lines
    )


def _totals_table(verdict: CoverageVerdict, head: Totals, base: Totals | None) -> str:
    percents = (show_percent(totals, verdict.criteria.settings) for totals in (base, head))
    rows = [
        ("", "Base", "Head", "+/-"),
        (
            "Coverage",
            *(f"{percent}%" if percent else "?" for percent in percents),
            coverage_delta(verdict) or "",
        ),
    ]
    for name in ("files", "lines", "branches", "hits", "misses", "partials"):
        after, before = getattr(head, name), getattr(base, name, None)
        if after or before or name not in ("branches", "partials"):
            delta = "" if before in (None, after) else f"{after - before:+}"
            rows.append((name.title(), "?" if before is None else str(before), str(after), delta))
    return _table(rows)


def _failed_cases(cases: Sequence[CaseSummary], rows: int | None) -> Iterator[str]:
    failed = [case for case in cases if case.outcome == "failed"]
    for case in failed[:rows]:
        lines = case.message.strip().split("\n")[:_MESSAGE_LINES]
        text = "\n".join(printable(line[:300]) for line in lines)
        yield f"Failed: {code(case.id)}\n\n{_fence(text, 3)}text\n{text}\n{_fence(text, 3)}"
    if rest := failed[len(failed[:rows]) :]:
        yield f"... and {len(rest)} more failed."


def _other_cases(cases: Sequence[CaseSummary], rows: int | None) -> Iterator[str]:
    yield f"### Cases: {case_counts(cases)}"
    # The heading counts the known bugs, which is enough for the comment.
    listed = ["skipped", "notice", "declared skip", *(["known bug"] if rows is None else [])]
    others = [case for outcome in listed for case in cases if case.outcome == outcome]
    if others:
        reasons = (case.message.strip().partition("\n")[0][:300] for case in others)
        yield _bullets(
            [f"{c.outcome}: {code(c.id)} {code(r)}" for c, r in zip(others, reasons, strict=True)], rows
        )
    if changes := Counter(change for case in cases for change in case.changes):
        # A workaround can change results, so those come before the many overrides.
        ordered = sorted(changes, key=lambda change: (not change.startswith("workaround"), -changes[change]))
        items = [f"{code(change)} in {_count(changes[change], 'case')}" for change in ordered]
        kinds = Counter(change.partition(":")[0] for change in ordered)
        title = ", ".join(_count(number, html.escape(kind)) for kind, number in kinds.items())
        yield _folded(f"The cases ran with {title}", _bullets(items, rows))


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"


def _first(items: Sequence[str], limit: int | None) -> list[str]:
    shown = list(items[:limit])
    return shown + ([f"... and {len(items) - len(shown)} more"] if len(shown) < len(items) else [])


def _bullets(items: Sequence[str], limit: int | None) -> str:
    return "\n".join(f"- {item}" for item in _first(items, limit))


def _folded(title: str, text: str) -> str:
    return f"<details><summary>{title}</summary>\n\n{text}\n\n</details>"


def _table(rows: Sequence[Sequence[str]]) -> str:
    ruled = [rows[0], ["---"] * len(rows[0]), *rows[1:]]
    return "\n".join("| " + " | ".join(cell.replace("|", "\\|") for cell in row) + " |" for row in ruled)
