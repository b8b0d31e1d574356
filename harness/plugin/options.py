"""The plugin's options and their ini twins."""

import math
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, Literal, NamedTuple

import pytest


class Options(NamedTuple):
    device: str
    timeout: float | None
    report: Path
    start: Literal["fork", "spawn"] | None
    seed: int
    preload: tuple[str, ...] | None
    fixed_bugs: str
    allowed_skips: tuple[str, ...]
    debug: Path | None


#: For each option: how its value is written, and its help.
_DEFINITIONS = {
    "device": ("auto|gpu|cpu", "where ranks run; auto, the default, follows the installed Paddle"),
    "timeout": ("SECONDS", "how long one job may take (default 300)"),
    "report": ("DIR", "the folder for reports, logs and traces (default .multigpu)"),
    "start": ("fork|spawn", "how ranks start (default: fork on CPU, spawn on GPUs)"),
    "seed": ("N", "rank.seed, from which cases derive weights and data (default 0)"),
    "preload": ("MODULES", "the modules to import once for all ranks, comma-separated; empty for none"),
    "fixed_bugs": ("fail|notice", "what it is when a known bug's test passes (default fail)"),
    "debug": ("FILE", "append a debug log from every process of the run to this file"),
}
_INI_TYPES: dict[str, Any] = {"preload": "args"}
if pytest.version_tuple >= (9,):
    # Its native TOML table holds each value to the declared type.
    _INI_TYPES |= {"timeout": "float", "seed": "int"}


def _flag(name: str) -> str:
    return f"--multigpu-{name.replace('_', '-')}"


def add_options(parser: pytest.Parser) -> None:
    group = parser.getgroup("multigpu", "parallel jobs checked against one card")
    for name, (form, purpose) in _DEFINITIONS.items():
        group.addoption(_flag(name), metavar=form, help=purpose)
        parser.addini(f"multigpu_{name}", purpose, _INI_TYPES.get(name, "string"), default=None)
    parser.addini("multigpu_allowed_skips", "patterns of test ids that may be skipped", type="linelist")
    parser.addini(
        "multigpu_parallel_target",
        "the share of changed parallel statements that `multigpu gate` needs compared",
        default="100%",
    )


def read_options(config: pytest.Config) -> Options:
    def setting(name: str, convert: Callable[[str], Any], default: object = None) -> Any:
        given, source = config.getoption(f"multigpu_{name}"), _flag(name)
        if given is None:
            given, source = config.getini(f"multigpu_{name}"), f"multigpu_{name}"
        if given is None:
            return default
        try:
            return convert(" ".join(given) if isinstance(given, list) else str(given))
        except ValueError as error:
            raise pytest.UsageError(f"{source} is {given!r}: {error}") from None

    def choice(name: str, default: str | None) -> Any:
        def convert(text: str) -> str:
            if text.lower() not in (choices := _DEFINITIONS[name][0].split("|")):
                raise ValueError(f"choose {' or '.join(choices)}")
            return text.lower()

        return setting(name, convert, default)

    here = config.invocation_params.dir
    base = config.inipath.parent if config.inipath and not config.getoption("multigpu_report") else here
    return Options(
        device=choice("device", "auto"),
        timeout=setting("timeout", _seconds),
        report=setting("report", lambda text: _folder(base, text), here / ".multigpu"),
        start=choice("start", None),
        seed=setting("seed", _seed, 0),
        preload=setting("preload", lambda text: tuple(text.replace(",", " ").split())),
        fixed_bugs=choice("fixed_bugs", "fail"),
        allowed_skips=tuple(config.getini("multigpu_allowed_skips")),
        debug=setting("debug", lambda text: _file(here, text)),
    )


def _seconds(text: str) -> float:
    if not text.replace(".", "", 1).isdecimal() or not 0 < float(text) < math.inf:
        raise ValueError("give a number of seconds above 0")
    return float(text)


def _seed(text: str) -> int:
    if not text.isdecimal() or int(text) >= 2**31:
        raise ValueError("give a whole number from 0 to 2147483647")
    return int(text)


def _folder(base: Path, text: str) -> Path:
    folder = Path(os.path.normpath(base / Path(text).expanduser()))
    if not text or any(path.is_file() for path in (folder, *folder.parents)):
        raise ValueError("give a folder, not a file")
    return folder


def _file(base: Path, text: str) -> Path:
    file = base / Path(text).expanduser()
    if file.is_dir() or not file.parent.is_dir():
        raise ValueError("give a file in a folder that exists")
    return file
