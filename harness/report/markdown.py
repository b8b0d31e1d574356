"""A summary as Markdown: the pull request's comment, and the job summary."""

import re
from collections.abc import Iterable, Iterator, Sequence

from harness.coverage.patch.assessment import CoverageVerdict
from harness.coverage.patch.lines import FileCoverage, Totals
from harness.report.summary import (
    CaseSummary,
    Summary,
    case_counts,
    coverage_delta,
    lacking,
    printable,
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
    yield f"{MARKER}\n## multigpu: {summary.headline}"
    if summary.problems:
        yield _bullets([code(problem) for problem in summary.problems], rows)
    if summary.coverage:
        yield from _coverage(summary.coverage, rows)
    if summary.cases is not None:
        yield from _cases(summary.cases, rows)
    if summary.uncompared:
        count = sum(map(len, summary.uncompared.values()))
        yield f"### No passing parallel comparison ran {_lines(count)} of the patch"
        yield _bullets(
            [f"{code(path)}: {show_lines(lines)}" for path, lines in summary.uncompared.items()], rows
        )
    if summary.all_notes:
        yield _bullets([f"Note: {code(note)}" for note in summary.all_notes], rows)


def _coverage(verdict: CoverageVerdict, rows: int | None) -> Iterator[str]:
    settings, patch = verdict.criteria.settings, verdict.patch_totals
    if missing := patch.misses + patch.partials:
        percent = show_percent(patch, settings)
        yield f"Patch coverage is {percent}% with {_lines(missing)} in your changes missing coverage."
    elif not verdict.problems:
        yield "All modified and coverable lines are covered by tests."
    if verdict.statuses:
        table = [(code(s.rule.name), status_word(s), s.message) for s in verdict.statuses]
        yield _table([("Status", "Result", "Detail"), *table])
    if files := lacking(verdict):
        shown = files[:rows]
        table = [
            (code(path), f"{show_percent(Totals.of([file]), settings)}%", _lack([file], listed=rows is None))
            for path, file in shown
        ]
        if rest := [file for _, file in files[len(shown) :]]:
            table.append((f"... and {len(rest)} more", "", _lack(rest, listed=False)))
        yield _table([("Files with missing lines", "Patch %", "Lines"), *table])
    if verdict.head:
        yield _totals_table(verdict, verdict.head, verdict.base)


def _lack(files: Sequence[FileCoverage], *, listed: bool) -> str:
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


def _cases(cases: Sequence[CaseSummary], rows: int | None) -> Iterator[str]:
    yield f"### Cases: {case_counts(cases)}"
    failed = [case for case in cases if case.outcome == "failed"]
    for case in failed[:rows]:
        lines = case.message.strip().split("\n")[:_MESSAGE_LINES]
        text = "\n".join(printable(line[:300]) for line in lines)
        yield f"Failed: {code(case.id)}\n\n{_fence(text, 3)}text\n{text}\n{_fence(text, 3)}"
    if rest := failed[len(failed[:rows]) :]:
        yield f"... and {len(rest)} more failed."
    others = [case for case in cases if case.outcome not in ("passed", "failed")]
    if others:
        others.sort(key=lambda case: case.outcome != "skipped")
        yield _bullets([f"{c.outcome}: {code(c.id)} {code(c.message.strip()[:300])}" for c in others], rows)


def _lines(count: int) -> str:
    return f"{count} line{'' if count == 1 else 's'}"


def _bullets(items: Sequence[str], limit: int | None) -> str:
    shown = items[:limit]
    rest = [f"... and {len(items) - len(shown)} more"] if len(shown) < len(items) else []
    return "\n".join(f"- {item}" for item in (*shown, *rest))


def _table(rows: Sequence[Sequence[str]]) -> str:
    ruled = [rows[0], ["---"] * len(rows[0]), *rows[1:]]
    return "\n".join("| " + " | ".join(cell.replace("|", "\\|") for cell in row) + " |" for row in ruled)
