"""Open coverage reports of either kind, and add them up."""

from __future__ import annotations

import tempfile
from collections.abc import Callable, Collection, Container, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path

from harness.coverage.data import Executed, is_data_file, measured_names, read_data, union
from harness.coverage.patch.checkout import Checkout
from harness.coverage.patch.cobertura import digest, read_cobertura
from harness.coverage.patch.lines import FileCoverage, Report, merge
from harness.coverage.patch.paths import Resolver
from harness.coverage.patch.settings import Settings
from harness.coverage.patch.source import analyse
from harness.errors import HarnessError

Measured = Mapping[str, FileCoverage | Executed]


@dataclass(frozen=True)
class LazyReport:
    """One report. A patch verdict needs few of its files, so they are read on demand."""

    name: str
    paths: Collection[str]
    read: Callable[[Container[str]], Measured]
    #: Where each file was when it was measured, and its digest then, as far as the report says.
    origins: Mapping[str, tuple[str, str | None]]
    commit: str | None = None
    #: Files under names that resolve to nothing.
    unresolved: Report | None = None

    @classmethod
    def of(cls, name: str, files: Measured) -> LazyReport:
        return cls(
            name, files.keys(), lambda wanted: {path: files[path] for path in files if path in wanted}, {}
        )


def open_reports(files: Iterable[Path], checkout: Checkout, settings: Settings) -> list[LazyReport]:
    resolver = Resolver(checkout.root, checkout.files, settings.fixes)
    return [_open(file, resolver) for file in files]


def other_copies(measurements: Iterable[LazyReport], root: Path, wanted: Container[str]) -> list[str]:
    """A problem for each report that was measured on text which the checkout does not have."""
    digest_of = cache(lambda name: digest(Path(name)) if Path(name).is_file() else None)
    problems = []
    for measurement in measurements:
        for path, (origin, measured) in measurement.origins.items():
            here = f"{root}/{path}"
            if path not in wanted or (not measured and (origin == here or not origin.startswith("/"))):
                continue
            if (measured or digest_of(origin)) not in (None, digest_of(here)):
                where = f"commit {measurement.commit[:7]}" if measurement.commit else origin
                problems.append(
                    f"{measurement.name} measured another {path} than the checkout's ({where}): "
                    "measure again, on this checkout"
                )
                break
    return problems


def add_up(root: Path, measured: Iterable[Measured], folder: Path | None = None) -> dict[str, FileCoverage]:
    """One report from many, with each source file parsed once."""
    files = [item for each in measured for item in each.items()]
    executed = union((path, file) for path, file in files if isinstance(file, Executed))
    counted = [(path, file) for path, file in files if isinstance(file, FileCoverage)]
    return merge([*analyse(root, executed, folder).items(), *counted])


def read_base(file: Path, checkout: Checkout, fork: str, settings: Settings) -> tuple[Report, int]:
    """The base's report, and by how many commits it is behind `fork`."""
    measurement = _open(file, Resolver(checkout.root, checkout.files_at(fork), settings.fixes))
    measured = measurement.read({path for path in measurement.paths if not settings.ignores(path)})
    with tempfile.TemporaryDirectory() as folder:
        if unparsed := [path for path, found in measured.items() if isinstance(found, Executed)]:
            checkout.export(fork, unparsed, Path(folder))
        report = add_up(checkout.root, [measured], Path(folder))
    # An old report has files that have been deleted since, and Codecov counts them.
    gone = {
        name: found for name, found in (measurement.unresolved or {}).items() if not settings.ignores(name)
    }
    behind = checkout.commits_between(measurement.commit, fork) if measurement.commit else 0
    return gone | report, behind


def _open(file: Path, resolver: Resolver) -> LazyReport:
    if not file.is_file():
        raise HarnessError(
            f"there is no coverage report at {file}: give a coverage.py data file or Cobertura XML"
        )
    return _open_data(file, resolver) if is_data_file(file) else _open_xml(file, resolver)


def _open_data(file: Path, resolver: Resolver) -> LazyReport:
    names = measured_names(file)
    found = _matched(file, names, resolver.resolve(file, names))

    def read(wanted: Container[str]) -> Measured:
        return union(read_data(file, {name: path for name, (path, _) in found.items() if path in wanted}))

    origins = {path: (origin, None) for path, origin in found.values()}
    return LazyReport(str(file), origins.keys(), read, origins)


def _open_xml(file: Path, resolver: Resolver) -> LazyReport:
    report = read_cobertura(file)
    # Every package has an __init__.py, and an empty one need not be told from the others.
    names = [name for name, counted in report.files if counted.statements or not name.endswith("__init__.py")]
    found = _matched(file, names, resolver.resolve(file, names, report.sources))
    files = merge((found[name][0], counted) for name, counted in report.files if name in found)
    return replace(
        LazyReport.of(str(file), files),
        origins={path: (origin, report.digests.get(name)) for name, (path, origin) in found.items()},
        commit=report.header.get("commit"),
        unresolved=merge((name, counted) for name, counted in report.files if name not in found),
    )


def _matched(
    file: Path, names: Sequence[str], found: dict[str, tuple[str, str]]
) -> dict[str, tuple[str, str]]:
    if not names:
        raise HarnessError(f"{file} covers no file: check the `source` with which it was measured")
    if not found:
        raise HarnessError(
            f"no path in {file} is a file of this checkout (the first is {names[0]}): "
            "pass this project's report, or map its paths with `fixes` in codecov.yml"
        )
    return found
