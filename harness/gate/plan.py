"""Which pytest runs a gate needs: the built-in cases under their own settings, the checkout's under its."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path

from harness import builtin
from harness.coverage.patch.checkout import Checkout
from harness.gate.discovery import case_files
from harness.gate.pytest_settings import PytestSettings


@dataclass(frozen=True)
class Run:
    arguments: Sequence[str]
    folder: Path
    #: The files and tests to collect in the checkout. None for the run of the built-in cases.
    own: tuple[str, ...] | None = None


def plan_runs(checkout: Checkout, arguments: Sequence[str], settings: PytestSettings) -> list[Run]:
    """Both runs, unless `arguments` name paths. Then each gets its own paths, or is left out."""
    paths, options = settings.paths, list(arguments)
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
    # A project's addopts often deselect the cases from its everyday runs, and a patch can edit them.
    common += ["-m", "", "-k", "", "--continue-on-collection-errors", *options, "-omultigpu_allowed_skips="]
    runs = []
    if ours or not paths:
        runs.append(Run(builtin.pytest_arguments([*settings.shared, *common, *ours]), Path.cwd()))
    if (own or not paths) and (targets := tuple(_targets(checkout, own or [str(checkout.root)], settings))):
        runs.append(Run([*common, *own], Path.cwd() if own else checkout.root, targets))
    return runs


def _place(path: str) -> Path:
    return Path(path.partition("::")[0]).resolve()


def _is_own(path: str) -> bool:
    """A path that does not exist goes to the built-in run, which knows `kto` and reports a misspelling."""
    return _place(path).exists() and not _place(path).is_relative_to(builtin.cases_folder())


def _targets(checkout: Checkout, paths: Sequence[str], settings: PytestSettings) -> Iterator[str]:
    """`paths`, with each folder of the checkout replaced by its files that may hold cases."""
    ignored = [str(_place(pattern)) for pattern in (*settings.ignored, str(builtin.cases_folder()))]
    files = [
        file
        for file in case_files(checkout, settings.python_files)
        if not any(fnmatchcase(str(place), pattern) for place in (file, *file.parents) for pattern in ignored)
    ]
    folders = {folder for path in checkout.files for folder in (checkout.root / path).parents}
    for path in paths:
        if _place(path) in folders:
            yield from (str(file) for file in files if file.is_relative_to(_place(path)))
        else:
            yield path
