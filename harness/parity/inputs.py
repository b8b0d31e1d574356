"""The files that a job read, noted in its rank, so that its result is not used after one has changed."""

import hashlib
import json
import os
import stat
import sys
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from harness.parity.runner import Job
from harness.rank import Rank

_IGNORED = ("/proc/", "/sys/", "/dev/")


def _entries(folder: str) -> list[str]:
    """Without what Python and pytest leave in a folder as they run."""
    with suppress(OSError, ValueError):
        return sorted(n for n in os.listdir(folder) if not n.startswith((".", "__pycache__")))  # noqa: PTH208
    return []


def _stamp(path: str) -> str:
    """The state of a file, or of a folder's listing if the path ends with a slash."""
    try:
        if path.endswith("/"):
            return hashlib.sha256(os.fsencode("/".join(_entries(path)))).hexdigest()
        status = os.stat(path)  # noqa: PTH116 - there are thousands, and Path is slow
    except (OSError, ValueError):
        return "absent"
    if stat.S_ISDIR(status.st_mode):
        return "folder"
    return f"{status.st_ino} {status.st_size} {status.st_ctime_ns}"


class _OpenedFiles:
    """Starts watching as it is unpickled, which is before the job's own modules are imported."""

    def __init__(self, start: bool = False) -> None:
        #: Each file and listing as it was when first opened; None if the job wrote it before reading it.
        self.opened: dict[str, str | None] = {}
        if start:
            sys.addaudithook(self._on_audit_event)

    def __reduce__(self) -> tuple[Any, ...]:
        return _OpenedFiles, (True,)

    def _on_audit_event(self, event: str, arguments: tuple[Any, ...]) -> None:
        if event not in ("open", "os.listdir", "os.scandir") or isinstance(arguments[0], int):
            return
        path = os.path.abspath(os.fsdecode(arguments[0] or "."))  # noqa: PTH100
        path += "" if event == "open" else "/"
        if path not in self.opened:
            # Set first, as stamping a listing comes back here.
            self.opened[path] = None
            if event != "open" or not arguments[2] & (os.O_WRONLY | os.O_TRUNC | os.O_EXCL):
                self.opened[path] = _stamp(path)


@dataclass(frozen=True)
class _Watched:
    watch: _OpenedFiles
    job: Job
    named: tuple[str, ...]
    listing: Path

    def __call__(self, rank: Rank) -> Any:
        result = self.job(rank)
        opened = dict(self.watch.opened)
        inside = [f"{path}/{name}" for path in self.named for name in _entries(path)]
        sources = {path: _stamp(path) for path in (*imported_files(), *self.named, *inside)}
        ignored = (*_IGNORED, f"{rank.scratch}/", f"{rank.folder}/")
        stamps = {
            path: stamp
            for path, stamp in {**sources, **opened}.items()
            if stamp and not path.startswith(ignored) and "__pycache__" not in path
        }
        self.listing.write_text(json.dumps(stamps))
        return result


def imported_files() -> list[str]:
    # An attribute look-up on a lazy module would import more of it.
    files = (getattr(module, "__dict__", {}).get("__file__") for module in list(sys.modules.values()))
    return [file for file in files if isinstance(file, str)]


def watched(job: Job, named: tuple[str, ...], listing: Path) -> Job:
    """The job, made to write to `listing` the state of the `named` files and of all that it reads."""
    return _Watched(_OpenedFiles(), job, named, listing)


def unchanged(listing: Path) -> bool:
    return all(_stamp(path) == stamp for path, stamp in json.loads(listing.read_text()).items())
