"""The messages between the launching process, the server and the ranks."""

from __future__ import annotations

import os
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, NamedTuple

from harness.launch.hooks import RankSpec
from harness.layout import Device

Start = Literal["fork", "spawn"]


@dataclass(frozen=True)
class Context:
    """What a new process would inherit from the test."""

    environment: dict[str, str]
    cwd: str
    path: tuple[str, ...]

    @classmethod
    def here(cls, defaults: dict[str, str]) -> Context:
        path = tuple(entry for entry in sys.path if isinstance(entry, str))
        return cls({**defaults, **os.environ}, str(Path.cwd()), path)


@dataclass(frozen=True)
class ServerConfig:
    """How to make a process ready to be a rank."""

    device: Device
    start: Start
    #: Pickled, so that the imports which unpickling triggers are part of the preloading.
    hooks: bytes
    #: The modules that spawned ranks inherit from a library server.
    libraries: tuple[str, ...] = ()


@dataclass(frozen=True)
class Request:
    """To a server: can you serve this job?"""

    context: Context
    #: The server was started for this very job, so it must not decline.
    fresh: bool


@dataclass(frozen=True)
class Declined:
    """The imports that this process holds are not what the job would get in a new process."""

    #: A file was edited, so this server suits no later job either.
    permanently: bool = False


@dataclass(frozen=True)
class NeedsInterpreter:
    """From a rank that a library server forked: its imports may differ from those of a new interpreter."""

    reason: str


@dataclass(frozen=True)
class PreloadFailed:
    traceback: str


@dataclass(frozen=True)
class Accepted:
    scratch: Path


@dataclass(frozen=True)
class HoldLease:
    """To the server, with the job's lease attached: keep it until the last process of the job is gone."""


@dataclass(frozen=True)
class StartRank:
    """To the server, with one end of a channel attached: connect a rank to it."""

    index: int
    #: The rank's own variables that must be in place before its imports.
    early: dict[str, str]
    fresh: bool = False
    #: False once a rank has answered `NeedsInterpreter`.
    may_fork: bool = True


@dataclass(frozen=True)
class JobStarted:
    """To the server: the ranks have done their imports, so those of the next job can begin."""


@dataclass(frozen=True)
class Exited:
    index: int
    #: Negative for a signal.
    status: int


@dataclass(frozen=True)
class Ready:
    pid: int


@dataclass(frozen=True)
class ContextRequest:
    """From a rank that was spawned ahead of need: it must see the job's context before it is ready."""


@dataclass(frozen=True)
class Assignment:
    spec: RankSpec
    context: Context
    environment: dict[str, str]


@dataclass(frozen=True)
class Finished:
    """The rank's result is in its file."""


@dataclass(frozen=True)
class Raised:
    when: float
    summary: str
    traceback: str
    exception: bytes | None
    kind: Literal["error", "skip", "lost peer"]


@dataclass(frozen=True)
class Terminating:
    """To a rank: send your diagnostics, since you are about to be killed."""


class Frame(NamedTuple):
    file: str
    line: int
    function: str


@dataclass(frozen=True)
class Diagnostics:
    text: str
    #: The main thread's frames, outermost first.
    stack: tuple[Frame, ...] = ()


def job_file(spec: RankSpec) -> Path:
    return spec.scratch / ".job"


def result_file(spec: RankSpec) -> Path:
    return spec.scratch / f".result.{spec.index}"


def stack_file(spec: RankSpec) -> Path:
    return spec.scratch / f".stack.{spec.index}"


def log_file(spec: RankSpec) -> Path:
    return spec.folder / f"workerlog.{spec.index}"
