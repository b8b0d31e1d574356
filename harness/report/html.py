"""The self-contained HTML report: no script, no network, and all text escaped."""

import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, fields
from functools import cache
from pathlib import Path

import jinja2

from harness import stored
from harness.compare.explanation import worst_error
from harness.errors import LayoutError
from harness.layout import Layout
from harness.report import charts
from harness.report.terminal import tally
from harness.results import CaseResult, JobResult, Results


@dataclass(frozen=True)
class FileRow:
    path: str
    hits: int
    misses: int
    partials: int
    #: The changed lines that did not fully run, as shown: "12-15, 40".
    uncovered: str = ""


@dataclass(frozen=True)
class PatchCoverage:
    #: As shown, such as "26.31"; None when the patch has no coverable line.
    percent: str | None
    passed: bool
    files: Sequence[FileRow] = ()
    #: Statuses and remarks, a line each.
    notes: Sequence[str] = ()


@dataclass(frozen=True)
class _Cell:
    #: The case's place in the results, which is its anchor.
    number: int
    case: CaseResult
    job: JobResult | None


def _grid(results: Results) -> tuple[list[str], dict[tuple[str, str], dict[str, list[_Cell]]]]:
    """The layouts, smallest first, and for each file and test its cells under each."""
    rows: dict[tuple[str, str], dict[str, list[_Cell]]] = {}
    for number, case in enumerate(results.cases):
        name, written = _split(case.id)
        file, _, test = name.partition("::")
        jobs: tuple[JobResult | None, ...] = case.own_jobs or (None,)
        for job in jobs:
            # A case that never reached its job still has its layout in its id.
            layout = job.layout if job else written
            rows.setdefault((file, test or file), {}).setdefault(layout, []).append(_Cell(number, case, job))
    layouts = {layout for cells in rows.values() for layout in cells}
    return sorted(layouts, key=lambda text: (Layout.parse(text).world_size if text else math.inf, text)), rows


def _split(case_id: str) -> tuple[str, str]:
    """A test's id less the layout among its parameters, and that layout, if there is one."""
    name, _, parameters = case_id.partition("[")
    words = parameters.removesuffix("]").split("-")
    for length in range(min(len(words), len(fields(Layout))), 0, -1):
        for start in range(len(words) - length + 1):
            with suppress(LayoutError):
                layout = Layout.parse("-".join(words[start : start + length]))
                rest = "-".join(words[:start] + words[start + length :])
                return f"{name}[{rest}]" if rest else name, str(layout)
    return case_id, ""


@cache
def _template() -> jinja2.Template:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    return environment.get_template("report.html.jinja")


def render_html(results: Results, coverage: PatchCoverage | None = None) -> str:
    layouts, rows = _grid(results)
    return _template().render(
        results=results,
        coverage=coverage,
        layouts=layouts,
        rows=rows,
        charts=charts,
        tally=tally,
        worst_error=worst_error,
    )


def write_html(path: Path, results: Results, coverage: PatchCoverage | None = None) -> None:
    stored.write_text(path, render_html(results, coverage))
