"""``multigpu comment``: post a verdict from a job that may write to the pull request."""

import os
from pathlib import Path

from harness.cli import command_parser
from harness.errors import HarnessError


def main(arguments: list[str]) -> int:
    parser = command_parser("comment", "multigpu comment .multigpu/comment.md --pr 123")
    parser.add_argument("file", type=Path, help="the Markdown that `gate` or `coverage --markdown` wrote")
    parser.add_argument("--pr", type=int, required=True, metavar="NUMBER", help="the pull request")
    parser.add_argument(
        "--repo",
        default=os.environ.get("GITHUB_REPOSITORY", ""),
        metavar="OWNER/NAME",
        help="default: $GITHUB_REPOSITORY",
    )
    parser.add_argument(
        "--author", metavar="LOGIN", help="whose token GH_TOKEN is (default: GitHub Actions')"
    )
    options = parser.parse_args(arguments)

    from harness.report import github, markdown

    body = options.file.read_text(encoding="utf-8", errors="replace")
    if not body.startswith(markdown.MARKER):
        raise HarnessError(f"{options.file} is no comment of ours: pass the file that `multigpu gate` wrote")
    github.post_comment(body, options.repo, options.pr, options.author or github.ACTIONS_BOT)
    return 0
