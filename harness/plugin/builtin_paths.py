"""The plugin of ``multigpu run``: it reads the paths on the command line from the built-in cases' folder."""

import sys
from collections.abc import Sequence
from pathlib import Path

import pytest

from harness.builtin import cases_folder


def _resolve(targets: Sequence[str]) -> list[str]:
    def resolve(target: str) -> str:
        path, separator, test = target.partition("::")
        inside = cases_folder() / Path(path).as_posix().removeprefix("cases").lstrip("/")
        return f"{inside}{separator}{test}" if not Path(path).is_absolute() and inside.exists() else target

    return list(map(resolve, targets)) or [str(cases_folder())]


@pytest.hookimpl(tryfirst=True)
def pytest_load_initial_conftests(early_config: pytest.Config) -> None:
    # pytest would cache its rewritten test modules beside them, in site-packages.
    writing, sys.dont_write_bytecode = sys.dont_write_bytecode, True
    early_config.add_cleanup(lambda: setattr(sys, "dont_write_bytecode", writing))
    known = early_config.known_args_namespace
    known.file_or_dir = _resolve(known.file_or_dir)


@pytest.hookimpl(tryfirst=True)
def pytest_configure(config: pytest.Config) -> None:
    config.args = _resolve(config.option.file_or_dir)
