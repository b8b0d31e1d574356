"""The errors that users meet. Each message names the thing, the cause and the next step."""

from pathlib import Path


class HarnessError(Exception):
    """The harness could not do what was asked. A command prints the message and exits 2."""


class LayoutError(HarnessError, ValueError):
    """A layout cannot be read, or cannot exist."""


class JobError(HarnessError):
    """A rank raised, crashed, hung or left before the job was done."""

    def __init__(
        self,
        message: str,
        *,
        rank: int | None = None,
        exception: BaseException | None = None,
        summary: str | None = None,
    ) -> None:
        super().__init__(message)
        #: The rank that was the cause; on a timeout, the first that was still running.
        self.rank = rank
        #: That rank's own exception, if it can be rebuilt here without importing anything heavy.
        self.exception = exception
        #: The cause alone, as "TypeName: message".
        self.summary = summary or message.partition("\n")[0]


def short_path(path: Path) -> str:
    """A path as a message shows it: relative, if it is inside the working folder."""
    return str(path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path)
