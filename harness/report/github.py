"""GitHub Actions: annotations, the job summary, and one comment on the pull request."""

import json
import os
import re
import secrets
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from harness.coverage.patch.lines import spans
from harness.errors import HarnessError
from harness.report import markdown
from harness.report.summary import Summary, lacking, printable, show_finding

ACTIONS_BOT = "github-actions[bot]"
_GH_TIMEOUT = 60


def in_actions() -> bool:
    return os.environ.get("GITHUB_ACTIONS") == "true"


@contextmanager
def plain_log() -> Iterator[None]:
    """Keep the runner from taking a path, a test id or a job's output for a workflow command."""
    if not in_actions():
        yield
        return
    token = secrets.token_hex(16)
    print(f"::stop-commands::{token}", flush=True)
    try:
        yield
    finally:
        print(f"\n::{token}::", flush=True)


def workflow_commands(summary: Summary) -> Iterator[str]:
    for problem in summary.problems:
        yield _command("error", problem, title="multigpu could not judge")
    for case in summary.cases or ():
        if level := {"failed": "error", "notice": "notice"}.get(case.outcome):
            yield _command(level, case.message[:4000], file=case.path, line=case.line, title=case.id)
    for finding in summary.not_compared:
        if finding.state == "uncompared":
            message = f"No passing comparison of several ranks ran {show_finding(finding)}"
            yield _command("warning", message, file=finding.path, line=finding.lines[0], title="Not compared")
    if not (verdict := summary.coverage):
        return
    for status in verdict.statuses:
        if not status.passed:
            yield _command("error", status.message, title=f"Coverage: {status.rule.name}")
    for path, file in lacking(verdict) if verdict.criteria.settings.annotations else ():
        for first, last in spans(file.misses):
            lines = f"line {first} was" if first == last else f"lines {first}-{last} were"
            yield _command(
                "warning", f"Added {lines} not covered by tests", file=path, line=first, endLine=last
            )


def _command(level: str, message: str, **properties: str | int | None) -> str:
    def escape(text: str, reserved: str = "") -> str:
        return printable(re.sub(f"[%\r\n{reserved}]", lambda match: f"%{ord(match[0]):02X}", text))

    listed = ",".join(f"{key}={escape(str(value), ':,')}" for key, value in properties.items() if value)
    return f"::{level} {listed}::{escape(message)}"


def publish(summary: Summary) -> None:
    """Show a summary in every place that this job may write to."""
    for line in workflow_commands(summary):
        print(line)
    if file := os.environ.get("GITHUB_STEP_SUMMARY"):
        with Path(file).open("a", encoding="utf-8") as stream:
            stream.write(markdown.job_summary(summary))
    wanted = summary.coverage is None or summary.coverage.criteria.settings.comment
    has_token = os.environ.get("GH_TOKEN") or os.environ.get("GITHUB_TOKEN")
    if wanted and has_token and not summary.shard and (number := pull_request()):
        try:
            post_comment(markdown.comment(summary), os.environ.get("GITHUB_REPOSITORY", ""), number)
        except HarnessError as error:  # A fork's token may not write, and that is no fault of its patch.
            print(_command("warning", str(error), title="multigpu posted no comment"))


def pull_request() -> int | None:
    """The number of the pull request that started this workflow."""
    file = os.environ.get("GITHUB_EVENT_PATH")
    event = json.loads(Path(file).read_bytes()) if file else {}
    number: int | None = event.get("pull_request", {}).get("number")
    return number


def post_comment(body: str, repository: str, number: int, author: str = ACTIONS_BOT) -> None:
    """Replace `author`'s earlier verdict, or write the first. Someone else's copy of it is left alone."""
    if not re.fullmatch(r"[\w.-]+/[\w.-]+", repository):
        raise HarnessError(f"the repository {repository!r} is not OWNER/NAME: pass --repo")
    comments = f"repos/{repository}/issues/{number}/comments"
    listing = _gh(
        "--paginate", f"{comments}?per_page=100", "--jq", ".[] | {id, body, author: .user.login} | tojson"
    )
    earlier = [
        comment["id"]
        for comment in map(json.loads, filter(None, listing.split("\n")))
        if comment["author"] == author and comment["body"].startswith(markdown.MARKER)
    ]
    method, target = (
        ("PATCH", f"repos/{repository}/issues/comments/{earlier[0]}") if earlier else ("POST", comments)
    )
    _gh("--method", method, target, "--input", "-", stdin=json.dumps({"body": body}))


def _gh(*arguments: str, stdin: str = "") -> str:
    try:
        done = subprocess.run(
            ["gh", "api", *arguments], input=stdin, capture_output=True, encoding="utf-8", timeout=_GH_TIMEOUT
        )
    except FileNotFoundError:
        raise HarnessError("the comment needs GitHub's `gh` command: install it") from None
    except subprocess.TimeoutExpired:
        raise HarnessError(f"GitHub did not answer in {_GH_TIMEOUT} s: run the step again") from None
    if done.returncode:
        raise HarnessError(
            f"GitHub refused the comment ({done.stderr.strip()}): GH_TOKEN needs `pull-requests: write`"
        )
    return done.stdout
