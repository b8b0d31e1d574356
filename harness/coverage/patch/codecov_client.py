"""Send a report to Codecov through its official client."""

import importlib.util
import os
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from harness.errors import HarnessError

TOKEN = "CODECOV_TOKEN"
# The working folder may hold a stranger's pull request, so nothing is imported from it next to the token.
_CLIENT = "import sys; sys.path = list(filter(None, sys.path)); from codecov_cli.main import run; run()"


@dataclass(frozen=True)
class Upload:
    report: Path
    commit: str
    #: The client finds these two in git and in the CI's variables when they are not given.
    slug: str | None = None
    url: str | None = None
    client_arguments: Sequence[str] = ()

    def command(self) -> list[str]:
        return [
            *(sys.executable, "-c", _CLIENT, "--disable-telem"),
            *(("--enterprise-url", self.url) if self.url else ()),
            *("upload-coverage", "--commit-sha", self.commit, "--file", str(self.report.absolute())),
            *(("--slug", self.slug) if self.slug else ()),
            # Without --fail-on-error, the client exits 0 when it is refused.
            *("--git-service", "github", "--disable-search", "--plugin", "noop", "--fail-on-error"),
            *self.client_arguments,
        ]


def send(upload: Upload, root: Path, timeout: float) -> str:
    """Returns what the client printed, with the token masked."""
    token = os.environ.get(TOKEN, "").strip()
    if not token:
        raise HarnessError(f"{TOKEN} is not set: put the repository's upload token in it")
    if importlib.util.find_spec("codecov_cli") is None:
        raise HarnessError("Codecov's client is not installed: pip install 'pytest-multigpu[upload]'")

    def masked(output: bytes | None) -> str:
        return (output or b"").decode(errors="replace").replace(token, "***").strip()

    kept = f"{upload.report} is kept, so the upload can be run again"
    try:
        done = subprocess.run(
            upload.command(),
            cwd=root,
            env=os.environ | {TOKEN: token},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            timeout=timeout,
        )
    except subprocess.TimeoutExpired as late:
        raise HarnessError(
            f"the upload took over {timeout:g} s (--timeout); {kept}\n{masked(late.output)}"
        ) from None
    if done.returncode:
        raise HarnessError(f"Codecov did not take the report; {kept}\n{masked(done.stdout)}")
    return masked(done.stdout)
