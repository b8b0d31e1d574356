"""The HTML report: what it shows, and that it needs nothing and runs nothing."""

from html.parser import HTMLParser

import numpy as np
import pytest

from harness import HarnessError, Verdict
from harness.compare.explanation import describe
from harness.compare.verdict import Check
from harness.report import charts
from harness.report.html import FileRow, PatchCoverage, render_html
from harness.results import CaseResult, JobResult, Results, merge, read_results, write_results
from tests.compare.jobs import compare, faulty, training


class Page(HTMLParser):
    def __init__(self, *arguments):
        super().__init__()
        self.tags, self.text, self.rows, self._in_cell = [], "", [], False
        self.feed(render_html(*arguments))

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))
        if tag == "tr":
            self.rows.append([])
        if tag in ("td", "th"):
            self.rows[-1].append("")
            self._in_cell = True

    def handle_endtag(self, tag):
        self._in_cell &= tag not in ("td", "th")

    def handle_data(self, data):
        self.text += data
        if self._in_cell:
            self.rows[-1][-1] += data.strip()

    def all(self, wanted):
        return [attributes for tag, attributes in self.tags if tag == wanted]


def case(name, verdict, outcome=None, logs=None, **details):
    job = JobResult("layout", verdict.layout, "cpu", 2, "run/job", verdict=verdict, logs=logs or {})
    outcome = outcome or ("passed" if verdict.passed else "failed")
    return CaseResult(f"test_a.py::{name}", outcome, describe(verdict), jobs=(job,), **details)


@pytest.fixture(scope="module")
def results():
    wrong = compare(faulty("grad norm", lambda _, g: g * np.float32(1.001), step=1), "dp2-tp2")
    cases = (
        case("test_model[tp2]", compare(training, "tp2")),
        case("test_model[dp2-tp2]", wrong, logs={"workerlog.3": "last words"}, reproduce="pytest again"),
        CaseResult("test_a.py::test_model[mp8]", "skipped", "needs 8 GPUs"),
        case("test_expects_a_failure", wrong, "passed"),
        CaseResult("test_a.py::test_half[bf16-tp2]", "xfailed", known_bug="B1"),
    )
    return Results(cases, exit_status=1)


def test_the_grid_has_a_row_for_each_case_and_a_column_for_each_layout(results):
    page = Page(results)
    assert page.rows[:5] == [
        ["", "tp2", "dp2-tp2", "tp8"],
        ["test_a.py"],
        ["test_expects_a_failure", "", "passed", ""],
        ["test_half[bf16]", "B1", "", ""],
        ["test_model", "✓ 0", "✗ 20", "skipped"],
    ]
    targets = {f"#{attributes['id']}" for _, attributes in page.tags if "id" in attributes}
    assert {link["href"] for link in page.all("a")} == targets


def test_a_failure_comes_first_with_its_map_curve_logs_and_command(results):
    page = Page(results)
    assert page.rows[5] == ["", "forward", "gradient", "update"]
    assert ["norm", "", "", "", "0", "20", "0", "0", "0", "0"] in page.rows
    assert "open" in page.all("details")[0]
    assert [line["class"] for line in page.all("polyline")[:2]] == ["base", "own"]
    assert all(
        words in page.text for words in ("first:  grad norm", "last words", "$ pytest again", "on cpu")
    )


def test_the_loss_curve_parts_from_the_baseline_where_the_loss_does():
    [curve] = charts.loss_curves(compare(faulty("loss", lambda _, loss: loss + 1, step=2), "tp2"))
    assert curve.points[:2] == curve.baseline[:2]
    assert curve.points[2][1] < curve.baseline[2][1]


def test_a_long_run_is_cut_down_but_keeps_its_failure():
    checks = [Check(f"grad w{at}", step, 0.9, 1.0) for step in range(50) for at in range(200)]
    page = Page(Results((case("test_long", Verdict("tp2", checks=(*checks, Check("grad late", 49, 3, 1)))),)))
    assert page.rows[-1][0::12] == ["late", "3.00"]
    assert "Not shown: 141 rows and 38 steps" in page.text


def test_patch_coverage_is_shown_and_can_turn_the_headline_red():
    green = Results((case("test_model", compare(training, "tp2")),))
    assert Page(green).all("h1") == [{"class": "passed"}]
    page = Page(green, PatchCoverage("26.31", False, [FileRow("kto.py", 5, 13, 1, "12-15")], ["too low"]))
    assert page.all("h1") == [{"class": "failed"}]
    assert "Patch coverage: 26.31%" in page.text
    assert ["kto.py", "5", "13", "1", "12-15"] in page.rows
    assert "no coverable line" in Page(green, PatchCoverage(None, True)).text
    assert "no coverable line" not in Page(green, PatchCoverage(None, False)).text


@pytest.mark.parametrize(
    "empty", [Results(), Results((CaseResult("a.py::b", "skipped"),)), Results(exit_status=2)]
)
def test_a_run_that_checked_nothing_is_not_green(empty):
    assert Page(empty).all("h1") != [{"class": "passed"}]


def test_users_text_stays_text_and_the_page_loads_nothing():
    text = """"'></pre></title><script>loss()</script><img src=x>{{ 7 * 7 }}"""
    checks = (Check(text, 0, 2, 1, value=1, baseline_value=2), Check(f"grad {text}", 0, problem=text))
    verdict = Verdict("tp2", checks=checks, diagnosis=(text,))
    details = {"logs": {text: text}, "reproduce": text, "known_bug": text, "notice": text}
    cases = tuple(case(text, verdict, outcome, **details) for outcome in ("failed", "xfailed"))
    page = Page(Results(cases), PatchCoverage(text, False, [FileRow(text, 1, 1, 1, text)], [text]))
    assert page.text.count("loss()") == page.text.count(text) > 20
    assert not {"script", "img", "link", "iframe"} & {tag for tag, _ in page.tags}
    assert all(link["href"].startswith("#") for link in page.all("a"))
    assert {cell["title"] for cell in page.all("td") if cell.get("class") == "problem"} == {text}
    assert "url(" not in page.text


def test_results_survive_their_file(results, tmp_path):
    write_results(tmp_path / "report.json", results)
    assert read_results(tmp_path / "report.json") == results
    (tmp_path / "report.json").write_text("[]")
    with pytest.raises(HarnessError, match="is not a multigpu-report file"):
        read_results(tmp_path / "report.json")


@pytest.mark.parametrize(
    ("statuses", "merged"), [((0, 5), 0), ((1, 5), 1), ((1, 2, 0), 2), ((5, 5), 5), ((), 5)]
)
def test_shards_merge_to_their_worst_status_and_an_empty_one_counts_for_nothing(statuses, merged):
    assert merge(Results(exit_status=status) for status in statuses).exit_status == merged
