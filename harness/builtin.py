"""Running the built-in cases from any folder."""

import os
from collections.abc import Sequence
from pathlib import Path


def cases_folder() -> Path:
    """A wheel carries the cases inside the package, and a checkout beside it."""
    package = Path(__file__).resolve().parent
    return package / "cases" if (package / "cases").is_dir() else package.parent / "cases"


def pytest_arguments(arguments: Sequence[str] = ()) -> list[str]:
    """A pytest command line that reads none of the working folder's settings, with `arguments` last.

    It runs every built-in case, unless `arguments` names paths. Those may be written as the cases' ids are
    (``cases/kto``), or from inside the cases' folder (``kto``).
    """
    return [
        *("-c", os.devnull, "-p", "no:cacheprovider", "-p", "harness.plugin.builtin_paths"),
        f"--rootdir={cases_folder().parent}",
        f"--confcutdir={cases_folder()}",
        # The default mode would put site-packages ahead of a checkout that is under test.
        "--import-mode=append",
        # One case at a time leaves cores idle while it compares, or runs a single card.
        *("-nauto", "--maxprocesses=8", "--dist=worksteal"),
        "-Wignore::pytest.PytestAssertRewriteWarning",
        *arguments,
    ]
