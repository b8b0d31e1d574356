"""What every result of a gate run depends on. Only runs with the same key see each other's results."""

import argparse
import os
import platform
import sys
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path, PurePosixPath

import harness
from harness.errors import HarnessError
from harness.gate.pytest_settings import FILE_NAMES, PytestSettings
from harness.gate.reuse.states import States
from harness.gate.reuse.store import digest
from harness.gate.snapshot import installed_packages
from harness.gate.target import Target
from harness.launch.devices import visible_gpus
from harness.launch.preloading import early_variables
from harness.parity.base_commit import BaseCommit

#: Besides those that are read at start-up: what native code and pytest read, where no watch sees it.
_VARIABLES = ("NCCL_", "GLOO_", "PADDLE_", "CUBLAS_", "PYTEST_ADDOPTS", "PYTEST_PLUGINS", "PYTEST_DISABLE")
#: pytest's options that only choose cases, spread them over processes or shape the output.
_HARMLESS_WITH_VALUE = (
    *("-k", "-m", "--deselect", "--ignore", "--ignore-glob", "--maxfail"),
    *("-n", "--numprocesses", "--maxprocesses", "--dist"),
    *("-r", "--tb", "--durations", "--color", "--multigpu-report", "--multigpu-debug"),
)
_HARMLESS_FLAGS = ("-x", "--exitfirst", "-q", "--quiet", "-v", "--verbose")


def run_key(
    target: Target,
    settings: PytestSettings,
    arguments: Sequence[str],
    bases: Sequence[BaseCommit],
    states: States,
) -> str:
    checkout, early = target.checkout, early_variables(os.environ)
    settings_files = [path for path in checkout.files if PurePosixPath(path).name in FILE_NAMES]
    key = (
        (checkout.first_commits(), Path.cwd(), target.stamp.sources, target.stamp.branch),
        [(base.commit, base.accepted) for base in bases],
        _options(arguments, settings.paths),
        [
            states.of(f"read {path}")
            for path in (*sorted(settings_files), settings.file or "", *harness_files())
        ],
        sorted(item for item in os.environ.items() if item[0] in early or item[0].startswith(_VARIABLES)),
        (sys.version, platform.machine(), installed_packages(), _cards()),
    )
    return digest(states.portable(ascii(key)).encode())


def harness_files() -> list[Path]:
    return sorted(Path(harness.__file__).parent.rglob("*.py"))


def _options(arguments: Sequence[str], paths: Sequence[str]) -> list[str]:
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False, exit_on_error=False)
    parser.add_argument(*_HARMLESS_WITH_VALUE, dest="value")
    parser.add_argument(*_HARMLESS_FLAGS, dest="flags", action="count")
    with suppress(argparse.ArgumentError):
        arguments = parser.parse_known_args(arguments)[1]
    return [word for word in arguments if word not in paths]


def _cards() -> list[str]:
    with suppress(HarnessError):
        return sorted(gpu.name for gpu in visible_gpus())
    return []
