"""Which pytest runs a gate needs: the built-in cases under their own settings, the checkout's under its."""

import re
import shlex
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import pytest

from harness import builtin
from harness.coverage.patch.checkout import Checkout
from harness.errors import HarnessError

#: What a file with a case in it says, or else the conftest.py or base class that marks it.
_SIGN_OF_A_CASE = re.compile(rb"multigpu|def test\w*\([^)]*\b(parity|launch)\b")
#: The checkout's settings that hold for the built-in cases too.
_SHARED = ("device", "timeout", "start", "seed")


@dataclass(frozen=True)
class Run:
    builtin: bool
    arguments: Sequence[str]
    folder: Path


def plan_runs(checkout: Checkout, arguments: Sequence[str]) -> list[Run]:
    """Both runs, unless `arguments` name paths. Then each gets its own paths, or is left out."""
    paths, settings = _parse(arguments)
    options = list(arguments)
    for path in paths:
        # From the end: in `-k kto kto`, the first is the option's value.
        if path in options:
            del options[-1 - options[::-1].index(path)]
    cases = builtin.cases_folder()
    own = [path for path in paths if _is_own(path)]
    ours = [path for path in paths if path not in own]
    if any(cases.is_relative_to(_place(path)) for path in own) and cases.parent == checkout.root:
        ours.append(str(cases))
    # The pull request that fixes a known bug must be able to merge, unless the mark is its own to remove.
    common = [] if cases.parent == checkout.root else ["--multigpu-fixed-bugs=notice"]
    # A project's addopts often deselect the cases from its everyday runs.
    common += ["-m", "", *options]
    runs = []
    if ours or not paths:
        runs.append(Run(True, builtin.pytest_arguments([*settings, *common, *ours]), Path.cwd()))
    if own or (not paths and _may_have_cases(checkout)):
        runs.append(Run(False, [*common, *own], Path.cwd() if own else checkout.root))
    return runs


def _place(path: str) -> Path:
    return Path(path.partition("::")[0]).resolve()


def _is_own(path: str) -> bool:
    """One that is nowhere is left to the built-in run, which knows `kto` and reports a misspelling."""
    return _place(path).exists() and not _place(path).is_relative_to(builtin.cases_folder())


def _may_have_cases(checkout: Checkout) -> bool:
    """Collecting a large project's tests takes minutes, and needs all that they import."""
    files = (checkout.root / path for path in checkout.files if path.endswith(".py"))
    return any(file.is_file() and _SIGN_OF_A_CASE.search(file.read_bytes()) for file in files)


class _Parsed(Exception):
    """Ends a pytest run before it has loaded a conftest.py."""


def _parse(arguments: Sequence[str]) -> tuple[list[str], list[str]]:
    """The paths among `arguments`, which only pytest can tell from values, and the shared settings."""
    # A plugin that -p names may be in the checkout, which only the real runs have on their path.
    pairs = zip(["", *arguments], arguments, strict=False)
    without_plugins = ["no:none" if before == "-p" else word for before, word in pairs]
    found: list[tuple[list[str], list[str]]] = []

    class Reader:
        @pytest.hookimpl(tryfirst=True)
        def pytest_load_initial_conftests(self, early_config: pytest.Config) -> None:
            values = {name: early_config.getini(f"multigpu_{name}") for name in _SHARED}
            values["allowed_skips"] = "\n".join(early_config.getini("multigpu_allowed_skips")) or None
            settings = [f"-omultigpu_{name}={value}" for name, value in values.items() if value is not None]
            found.append((list(early_config.known_args_namespace.file_or_dir), settings))
            raise _Parsed

    with suppress(_Parsed):
        pytest.main([*without_plugins, "-oaddopts=", "--capture=no", "--assert=plain"], plugins=[Reader()])
    if not found:
        raise HarnessError(f"pytest cannot start with `{shlex.join(arguments)}`: see its message above")
    return found[0]
