"""What pytest's command line and settings say. Allowed skips and the parallel target are the base's."""

from __future__ import annotations

import shlex
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from decimal import Decimal
from pathlib import Path, PurePosixPath

import pytest

from harness.coverage.patch.base_settings import exported
from harness.coverage.patch.checkout import Checkout
from harness.coverage.patch.yaml_file import Setting
from harness.errors import HarnessError

#: The checkout's settings that hold for the built-in cases too.
_SHARED = ("device", "timeout", "start", "seed")
FILE_NAMES = {
    *("pytest.toml", ".pytest.toml", "pytest.ini", ".pytest.ini"),
    *("pyproject.toml", "tox.ini", "setup.cfg"),
}


@dataclass(frozen=True)
class PytestSettings:
    #: The paths among the arguments, which only pytest can tell from the values of options.
    paths: Sequence[str] = ()
    #: The command line's own ``--ignore`` and ``--ignore-glob``, ``--deselect`` and ``-o``.
    ignored: Sequence[str] = ()
    deselected: Sequence[str] = ()
    overrides: Sequence[str] = ()
    file: Path | None = None
    python_files: Sequence[str] = ()
    #: Options that give another run the values of `_SHARED`.
    shared: Sequence[str] = ()
    #: The device, start method and seed. A pass holds only under the same ones.
    job_options: Sequence[str] = ()
    allowed_skips: Sequence[str] = ()
    parallel_target: Decimal = Decimal(100)
    notes: Sequence[str] = ()

    @classmethod
    def read(cls, checkout: Checkout, fork: str, arguments: Sequence[str]) -> PytestSettings:
        ours = _parse(arguments)
        base = _at_commit(ours, checkout, fork)
        notes = [
            f"the patch changes {change}, which takes effect once it is merged"
            for change in _changes(base, ours)
        ]
        return replace(
            ours, allowed_skips=base.allowed_skips, parallel_target=base.parallel_target, notes=notes
        )


def _changes(base: PytestSettings, ours: PytestSettings) -> Iterator[str]:
    if base.parallel_target != ours.parallel_target:
        yield f"multigpu_parallel_target from {base.parallel_target}% to {ours.parallel_target}%"
    if set(base.allowed_skips) != set(ours.allowed_skips):
        yield f"multigpu_allowed_skips from {list(base.allowed_skips)} to {list(ours.allowed_skips)}"


def _at_commit(ours: PytestSettings, checkout: Checkout, commit: str) -> PytestSettings:
    file = ours.file.resolve() if ours.file else checkout.root / "pytest.ini"
    if not file.is_relative_to(checkout.root):
        return ours
    name = file.relative_to(checkout.root)
    then = checkout.files_at(commit)
    paths = {path for path in then if PurePosixPath(path).name in FILE_NAMES} | {str(name)}
    if (str(name) in then or not ours.file) and paths.isdisjoint(checkout.differing(commit)):
        return ours
    overrides = [f"-o{pair}" for pair in ours.overrides]
    with exported(checkout, commit, paths) as folder, suppress(HarnessError):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        # pytest finds a file of a usual name by itself, and prefers some names to others.
        place = str((folder / name).parent) if name.name in FILE_NAMES else f"-c{folder / name}"
        if place.startswith("/") or (folder / name).exists():
            return _parse([place, *overrides])
    return _parse(["-c/dev/null", *overrides])


class _Parsed(Exception):
    """Ends a pytest run before it has loaded a conftest.py."""


def _parse(arguments: Sequence[str]) -> PytestSettings:
    # A plugin that -p names may be in the checkout, which only the real runs have on their path.
    pairs = zip(["", *arguments], arguments, strict=False)
    without_plugins = ["no:none" if before == "-p" else word for before, word in pairs]
    found: list[PytestSettings] = []

    class Reader:
        @pytest.hookimpl(tryfirst=True)
        def pytest_load_initial_conftests(self, early_config: pytest.Config) -> None:
            try:
                found.append(_settings_of(early_config))
            except (TypeError, ValueError) as error:
                raise HarnessError(f"pytest cannot read its settings: {error}") from None
            raise _Parsed

    blank = ["-oaddopts=", "-opythonpath=", "-orequired_plugins="]
    with suppress(_Parsed):
        pytest.main([*without_plugins, *blank, "--capture=no", "--assert=plain"], plugins=[Reader()])
    if not found:
        raise HarnessError(f"pytest cannot start with `{shlex.join(arguments)}`: see its message above")
    return found[0]


def _settings_of(config: pytest.Config) -> PytestSettings:
    options = config.known_args_namespace
    shared = {name: config.getini(f"multigpu_{name}") for name in _SHARED}
    target = config.getini("multigpu_parallel_target")
    return PytestSettings(
        paths=list(options.file_or_dir),
        ignored=[*(options.ignore or ()), *(options.ignore_glob or ())],
        deselected=options.deselect or (),
        overrides=[pair for pair in options.override_ini or () if pair.startswith("multigpu_")],
        file=config.inipath,
        python_files=config.getini("python_files"),
        shared=[f"-omultigpu_{name}={value}" for name, value in shared.items() if value is not None],
        job_options=[
            f"{name}={getattr(options, f'multigpu_{name}') or shared[name]}"
            for name in ("device", "start", "seed")
        ],
        allowed_skips=config.getini("multigpu_allowed_skips"),
        parallel_target=Setting(target, "multigpu_parallel_target").percent(),
    )
