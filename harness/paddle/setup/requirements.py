"""The installs of Paddle and PaddleNLP that are known not to work. Importable without either."""

import importlib.metadata
import importlib.util
import shlex
import sys
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from packaging.requirements import Requirement
from packaging.version import Version

_GPU_SET_UP = "install paddlepaddle-gpu 3.x from Paddle's own index, as `make venv-gpu CUDA=cu126` does"


class Problem(NamedTuple):
    what: str
    remedy: str
    #: False where things may work all the same.
    fatal: bool = True


def installed_versions() -> dict[str, str]:
    """The version of each package that matters here and is installed."""
    names = ("pytest-multigpu", "pytest", "paddlepaddle", "paddlepaddle-gpu", "paddleformers")
    versions = {}
    for name in (*names, *_requirements("paddlenlp")):
        with suppress(importlib.metadata.PackageNotFoundError):
            versions[name] = importlib.metadata.version(name)
    return versions


def problems(versions: Mapping[str, str]) -> Iterator[Problem]:
    yield from _paddle_problems(versions)
    yield from _paddlenlp_problems(versions)
    if folders := [folder for name in ("paddle", "paddlenlp") if (folder := _uncompiled(name))]:
        yield Problem(
            f"there is no bytecode for {' or '.join(folder.name for folder in folders)}, so imports are slow",
            shlex.join([sys.executable, "-m", "compileall", "-q", "-j0", *map(str, folders)]),
            fatal=False,
        )


def _paddle_problems(versions: Mapping[str, str]) -> Iterator[Problem]:
    cpu, gpu = versions.get("paddlepaddle"), versions.get("paddlepaddle-gpu")
    known = _requirements("cpu")["paddlepaddle"]
    if cpu and gpu:
        yield Problem(
            "paddlepaddle and paddlepaddle-gpu are both installed, and each overwrites the other's files",
            "pip uninstall paddlepaddle paddlepaddle-gpu, then install one of them",
        )
    elif not (version := cpu or gpu):
        remedy = f"pip install 'pytest-multigpu[cpu]'; for GPUs, {_GPU_SET_UP}"
        yield Problem("Paddle is not installed, so only jobs that do without it can run", remedy, fatal=False)
    elif not _satisfies(version, known) and Version(version).release[:2] != (0, 0):  # 0.0: built from source.
        if cpu:
            yield Problem(f"the CPU backend does not know Paddle {cpu}", f"pip install '{known}'")
        else:
            what = f"the probes were written for Paddle {known.specifier}, not {gpu}"
            yield Problem(what, _GPU_SET_UP, fatal=Version(version).major < 3)


def _paddlenlp_problems(versions: Mapping[str, str]) -> Iterator[Problem]:
    pins = _requirements("paddlenlp")
    release = pins.pop("paddlenlp")
    # Another release, or a checkout, may need other pins.
    pinned = "paddlenlp" in versions and _satisfies(versions["paddlenlp"], release)
    if sys.version_info >= (3, 13):
        what = "PaddleNLP needs NumPy 1.26, which has no wheels for Python 3.13 or later"
        yield Problem(what, "use Python 3.10, 3.11 or 3.12", fatal=pinned)
    if "paddlenlp" not in versions:
        return
    if "paddleformers" in versions:
        yield Problem(
            "paddlenlp and paddleformers are both installed, and need different releases of tokenizers",
            "give each an environment of its own",
        )
    for name, pin in pins.items():
        if name not in versions or not _satisfies(versions[name], pin):
            what = f"{release} needs {pin}, and {versions.get(name, 'none')} is installed"
            yield Problem(what, f"pip install '{pin}'" if name != "pip" else "python -m ensurepip", pinned)


def _requirements(extra: str) -> dict[str, Requirement]:
    """What one of this package's own extras asks for. The pins are written there alone."""
    wanted = {}
    for requirement in map(Requirement, importlib.metadata.requires("pytest-multigpu") or ()):
        if requirement.marker and requirement.marker.evaluate({"extra": extra}):
            requirement.marker = None
            wanted[requirement.name] = requirement
    return wanted


def _satisfies(version: str, requirement: Requirement) -> bool:
    return requirement.specifier.contains(version, prereleases=True)


def _uncompiled(package: str) -> Path | None:
    origin = getattr(importlib.util.find_spec(package), "origin", None)
    compiled = not origin or Path(importlib.util.cache_from_source(origin)).exists()
    return None if compiled else Path(str(origin)).parent
