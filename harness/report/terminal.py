"""A pytest run's results as terminal text."""

import textwrap
from collections import Counter
from collections.abc import Sequence

from harness.report.summary import show_lines
from harness.results import CaseResult, JobResult, Results

#: The device, the count of tensors, the layout, the time and the error, in the order that they are dropped.
_OPTIONAL_COLUMNS = (2, 3, 1, 5, 4)
_MIN_LABEL, _MAX_OUTCOME = 32, 24


def tally(results: Results) -> str:
    """``3 passed, 1 failed on cpu``"""
    counts = Counter(case.outcome for case in results.cases)
    words = ", ".join(f"{count} {outcome}" for outcome, count in counts.most_common()) or "no case ran"
    return words + (f" on {' and '.join(results.devices)}" if results.devices else "")


def summary(results: Results, width: int) -> list[str]:
    """A row for each job that a test asked for, failures first, then whatever needs a reader's attention."""
    cases = sorted(results.cases, key=lambda case: not case.failed)
    rows = [("case", "layout", "device", "tensors", "worst error / allowed", "time", "")]
    counts = Counter(case.id.rpartition("::")[2] for case in cases)
    # Many cases share a change, so a row refers to each by its number in a legend.
    changes = dict.fromkeys(change for case in cases for change in case.changes)
    numbers = {change: number for number, change in enumerate(changes, 1)}
    for case in cases:
        label = name if counts[name := case.id.rpartition("::")[2]] == 1 else case.id
        outcome = f"{case.outcome} ({case.known_bug})" if case.known_bug else case.outcome
        if case.changes:
            outcome += f" [{show_lines(map(numbers.__getitem__, case.changes)).replace(' ', '')}]"
        # A launch beside a comparison only prepares it.
        judged = tuple(job for job in case.own_jobs if job.kind == "layout" or job.error)
        jobs: tuple[JobResult | None, ...] = judged or case.own_jobs or case.jobs[:1] or (None,)
        for at, job in enumerate(jobs):
            ending = ("", "") if at else (f"{case.seconds:.1f}s", outcome)
            rows.append(("" if at else label, *_job_cells(job), *ending))
    legend = [f"[{number}] {change}" for change, number in numbers.items()]
    return _table(rows, width) + legend + [line for case in cases for line in _remarks(case)]


def _table(rows: Sequence[Sequence[str]], width: int) -> list[str]:
    """Where the rows are too wide, the first column is shortened, and then the least useful ones go."""
    widths = {at: max(map(len, column)) for at, column in enumerate(zip(*rows, strict=True))}
    widths[6] = min(widths[6], _MAX_OUTCOME)
    wanted = widths.pop(0)
    for at in (*_OPTIONAL_COLUMNS, None):
        room = width - sum(widths.values()) - 2 * len(widths)
        if room >= min(wanted, _MIN_LABEL) or at is None:
            break
        del widths[at]
    room = min(wanted, max(room, 9))

    def line(row: Sequence[str]) -> str:
        label, head = row[0], (room - 3) // 2
        label = label if len(label) <= room else f"{label[:head]}...{label[head + 3 - room :]}"
        cells = (row[at].rjust(size) if at in (3, 5) else row[at].ljust(size) for at, size in widths.items())
        text = "  ".join([label.ljust(room), *cells]).rstrip()
        # A long list of changes goes on in the next line.
        return text if len(text) <= width else "\n".join(textwrap.wrap(text, width, subsequent_indent="  "))

    return list(map(line, rows))


def _job_cells(job: JobResult | None) -> tuple[str, str, str, str]:
    if job is None:
        return "-", "-", "-", "-"
    worst = job.verdict.worst if job.verdict else None
    if job.verdict is None or worst is None:
        return job.layout, job.device, "-", "-"
    return job.layout, job.device, str(len(job.verdict.checks)), f"{worst.error:.1e} / {worst.allowed:.1e}"


def _remarks(case: CaseResult) -> list[str]:
    if case.outcome == "skipped":
        return [f"skipped{' as declared' if case.declared_skip else ''}: {case.id}: {case.message}"]
    if case.failed:
        return [f"reproduce: {case.reproduce}"]
    return [f"notice: {case.id}: {case.notice}"] if case.notice else []
