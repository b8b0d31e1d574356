"""Annotations, the job summary and the comment, with a stand-in for ``gh``."""

import json
import os
import re
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

from harness.report import github, markdown
from harness.report.summary import CaseSummary, Summary, printable
from tests.coverage.repository import statements

GH = """
import json, os, pathlib, sys
store = pathlib.Path(__file__).with_name("comments.json")
comments, arguments = json.loads(store.read_text()), sys.argv[2:]
if os.environ["GH_TOKEN"] == "read-only" and "--method" in arguments:
    sys.exit("HTTP 403")
if "--paginate" in arguments:
    print(*map(json.dumps, comments), sep="\\n")
elif arguments[1:3] == ["POST", "repos/o/r/issues/7/comments"]:
    comments.append({"id": len(comments), "author": "github-actions[bot]", **json.load(sys.stdin)})
else:
    assert arguments[1] == "PATCH"
    comments[int(arguments[2].removeprefix("repos/o/r/issues/comments/"))].update(json.load(sys.stdin))
store.write_text(json.dumps(comments))
"""
QUOTED = {"id": 0, "author": "someone", "body": f"{markdown.MARKER} quoted"}
FILES = {f"pkg/m{n:02}.py": "m" * n for n in range(1, 13)}


@pytest.fixture
def comments(repository, monkeypatch):
    """Inside a pull request's workflow. Returns a function that lists its comments."""
    folder = repository.beside
    (folder / "gh").write_text(f"#!{sys.executable} -S{GH}")
    (folder / "gh").chmod(0o755)
    (folder / "comments.json").write_text(json.dumps([QUOTED]))
    (folder / "event.json").write_text('{"pull_request": {"number": 7}}')
    monkeypatch.setenv("PATH", str(folder), prepend=os.pathsep)
    variables = {
        "ACTIONS": "true",
        "REPOSITORY": "o/r",
        "EVENT_PATH": folder / "event.json",
        "STEP_SUMMARY": folder / "summary.md",
    }
    for name, value in variables.items():
        monkeypatch.setenv(f"GITHUB_{name}", str(value))
    monkeypatch.setenv("GH_TOKEN", "write")
    repository.pull_request({}, {path: statements(len(marks)) for path, marks in FILES.items()})
    return lambda: json.loads((folder / "comments.json").read_text())


def test_one_comment_is_updated_in_place(repository, comments):
    first = repository.judge(FILES)
    assert [comment["body"] for comment in comments()] == [QUOTED["body"], first.comment]
    second = repository.judge({path: marks.replace("m", "h") for path, marks in FILES.items()})
    assert [comment["body"] for comment in comments()] == [QUOTED["body"], second.comment]
    assert first.comment != second.comment


def test_the_comment_has_ten_files_and_the_summary_all(repository, comments):
    ran = repository.judge(FILES)
    assert "| `pkg/m03.py` | 0.00% | 3 missing |\n| ... and 2 more |  | 3 missing |" in ran.comment
    assert "| `pkg/m02.py` | 0.00% | 2 missing (1-2) |" in (repository.beside / "summary.md").read_text()


def test_a_fork_s_token_costs_the_comment_but_not_the_verdict(repository, comments, monkeypatch):
    monkeypatch.setenv("GH_TOKEN", "read-only")
    ran = repository.judge(FILES)
    assert (ran.status, "posted no comment::GitHub refused" in ran.output, comments()) == (0, True, [QUOTED])
    later = ("comment", repository.beside / "comment.md", "--pr", "7")
    assert repository.command(*later)[0] == 2
    monkeypatch.setenv("GH_TOKEN", "write")
    assert (repository.command(*later)[0], comments()[1]["body"]) == (0, ran.comment)


def test_comment_off(repository, comments):
    repository.write({"codecov.yml": "comment: false"})
    assert (repository.judge(FILES).status, comments()) == (0, [QUOTED])


def test_a_path_stays_text(repository, comments):
    path = "pkg/::error::a,b|`@x`<b>%0A.py"
    repository.commit({path: "a = 1\n" * 20})
    ran = repository.judge(FILES | {path: "m" * 20})
    assert "| `` pkg/::error::a,b\\|`@x`<b>%0A.py `` | 0.00% |" in ran.comment
    plain, commands = re.fullmatch(
        r"::stop-commands::(\w+)\n(.*)::\1::\n(.*)", ran.output, re.DOTALL
    ).groups()[1:]
    assert (path in plain, path in commands) == (True, False)
    assert "::warning file=pkg/%3A%3Aerror%3A%3Aa%2Cb|`@x`<b>%250A.py,line=1,endLine=20::" in commands


HOSTILE = st.text(st.sampled_from("`|\n\r:,%<@ a\x1b\u2028\udcff"), min_size=1, max_size=12)


@given(HOSTILE, HOSTILE)
def test_a_test_id_and_its_message_stay_text(test_id, message):
    summary = Summary(1, cases=[CaseSummary(test_id, "failed", message, "a.py", 3)])
    (command,) = github.workflow_commands(summary)
    assert re.fullmatch(r"::error file=a\.py,line=3,title=[^:,]*::.*", command)
    assert command.isprintable()
    fence, inside = re.search(
        r"^Failed: (`+)(.*?[^`])\1(?!`)$", markdown.comment(summary), re.MULTILINE
    ).groups()
    assert fence not in inside
    assert inside.strip() == printable(test_id).strip()


def test_a_huge_verdict_fits_in_a_comment():
    summary = Summary(2, ["é" * 9000] * 10)
    assert len(markdown.comment(summary)) < 65_536
    assert "too long for GitHub" in markdown.comment(summary)
