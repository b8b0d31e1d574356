"""The files of a gate run, beside the JSON and the comment that every verdict has."""

from pathlib import Path

from harness import results, stored
from harness.coverage.patch.cobertura import write_cobertura
from harness.gate import evidence
from harness.report.html import FileRow, PatchCoverage, write_html
from harness.report.junit import junit
from harness.report.summary import Summary, show_finding, show_lines, show_percent, status_word
from harness.results import Results

COVERAGE = "coverage.xml"


def report_files(folder: Path) -> list[Path]:
    names = (results.FILE_NAME, "report.html", "junit.xml", COVERAGE, evidence.FILE_NAME)
    return [folder / name for name in names]


def remove_last_evidence(folder: Path) -> None:
    """These two can be a run's input, and then go once it has read them."""
    for name in (COVERAGE, evidence.FILE_NAME):
        (folder / name).unlink(missing_ok=True)


def write_reports(folder: Path, summary: Summary, found: Results) -> None:
    results.write_results(folder / results.FILE_NAME, found)
    write_html(folder / "report.html", found, _patch_section(summary))
    stored.write_text(folder / "junit.xml", junit(summary, {case.id: case.seconds for case in found.cases}))
    if (verdict := summary.coverage) and verdict.report is not None:
        checkout = verdict.criteria.checkout
        write_cobertura(folder / COVERAGE, verdict.report, checkout.root, checkout.head)


def _patch_section(summary: Summary) -> PatchCoverage | None:
    problems = [f"Could not judge: {problem}" for problem in summary.problems]
    if not (verdict := summary.coverage):
        return PatchCoverage(None, False, notes=problems) if problems else None
    return PatchCoverage(
        show_percent(verdict.patch_totals, verdict.criteria.settings),
        not problems and not verdict.exit_status,
        [
            FileRow(path, len(f.hits), len(f.misses), len(f.partials), show_lines(f.misses | f.partials))
            for path, f in verdict.patch.items()
        ],
        [
            *problems,
            *(f"{s.rule.name}: {status_word(s)}: {s.message}" for s in verdict.statuses),
            *(f"{finding.state.capitalize()}: {show_finding(finding)}" for finding in summary.not_compared),
            *(
                f"No passing parallel comparison ran {path}: {show_lines(lines)}"
                for path, lines in (summary.uncompared or {}).items()
            ),
            *(f"Note: {note}" for note in summary.all_notes),
        ],
    )
