"""How a framework or a coverage tool takes part in a rank's life without the launcher knowing it."""

from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from pathlib import Path

from harness.layout import Device


@dataclass(frozen=True)
class RankSpec:
    """What one rank is told about itself and its job."""

    index: int
    world_size: int
    device: Device
    #: The job's lasting folder, which holds ``workerlog.N``.
    folder: Path
    #: A private folder with a path short enough for Unix sockets. It ends with the job.
    scratch: Path
    #: Ports held for this job: the master's, then one for each rank. A server must set
    #: ``SO_REUSEADDR`` to listen on one.
    ports: tuple[int, ...]
    #: The caller's label for the job, which hooks may act on.
    kind: str = ""


class Hook:
    """A picklable participant. Hooks are called in the order given, and rank contexts nest in it.

    A rank's hook is the very object that `warm` was called on. Launchers share a server only if their
    hooks pickle alike.
    """

    def import_environment(self, device: Device) -> dict[str, str]:
        """Defaults for variables that are read at import. Called in the launching process."""
        return {}

    def rank_environment(self, spec: RankSpec) -> dict[str, str]:
        """The variables of one rank. Called in the launching process.

        They are set after `warm`. Only a spawned rank gets those that are read at import (``FLAGS_*``,
        ``CUDA_*``, ``OMP_*`` and the like) before it, so keep ports and paths out of these: a rank that
        was spawned ahead of need serves only a job that gives it the same values.
        """
        return {}

    def libraries(self) -> tuple[str, ...]:
        """Installed modules that `warm` ends up importing and that are safe to fork with, as they start no
        CUDA. Spawned ranks inherit them from a library server. Called in the launching process.
        """
        return ()

    def rank_packages(self) -> tuple[str, ...]:
        """Large packages that each spawned rank imports itself. A library server reads their bytecode."""
        return ()

    def belongs_in_rank(self, package: str) -> bool:
        """Whether a library server must not load this top-level package."""
        return False

    def warm(self, device: Device) -> None:
        """Do the slow imports: once in a warm server, or in a spawned rank before it has a job."""

    def around(self, spec: RankSpec) -> AbstractContextManager[None]:
        """Surround the loading and running of the job, in the rank."""
        return nullcontext()

    def is_skip(self, error: BaseException) -> bool:
        """Whether an exception asks to skip the job. A skip never hides another rank's error."""
        return False

    def diagnostics(self) -> str:
        """Called once in each living rank of a job that has failed; the text joins the error.

        A rank that is still running, or has finished, calls it on another thread and has a second for it.
        One that has raised calls it on the main thread, before it leaves `around`.
        """
        return ""
