"""The files that a job may have read, so that its result is not used after one has changed.

Python reports what it opens. Native code and subprocesses do not, so every file that anyone has read since
it was written counts too, in the working folder and around each path that the job names.
"""

import functools
import hashlib
import itertools
import json
import os
import stat
import sys
import tempfile
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from harness.modules import Entry, imported_since
from harness.parity.folders import RUN_CLAIM
from harness.parity.runner import Job
from harness.rank import Rank

#: A job with more files than this around it is not shared.
MAX_FILES = 100_000
_IGNORED = ("/proc/", "/sys/", "/dev/")


def entries(folder: str) -> list[str]:
    """Without what Python and pytest leave in a folder as they run."""
    with suppress(OSError, ValueError):
        return sorted(n for n in os.listdir(folder) if not n.startswith((".", "__pycache__")))  # noqa: PTH208
    return []


def _stamp(path: str) -> str:
    """The state of a file, or of a folder's listing if the path ends with a slash."""
    try:
        if path.endswith("/"):
            return hashlib.sha256(os.fsencode("/".join(entries(path)))).hexdigest()
        status = os.stat(path)  # noqa: PTH116 - there are thousands, and Path is slow
    except (OSError, ValueError):
        return "absent"
    if stat.S_ISDIR(status.st_mode):
        return "folder"
    return f"{status.st_ino} {status.st_size} {status.st_ctime_ns}"


def _files_under(folders: set[str]) -> Iterator[str]:
    """Without hidden folders, virtual environments and the harness's own output."""
    for top in folders:
        for folder, inner, files in os.walk(top):
            if folder.startswith(_IGNORED) or (folder != top and {"pyvenv.cfg", RUN_CLAIM} & set(files)):
                inner.clear()
            else:
                inner[:] = [
                    name
                    for name in inner
                    if not name.startswith((".", "__pycache__")) and f"{folder}/{name}" not in folders
                ]
                yield from (f"{folder}/{name}" for name in files)


def _was_read(path: str) -> bool:
    """The first read after a change moves the access time past it, so a log that only grows is left out."""
    try:
        status = os.stat(path)  # noqa: PTH116
        return status.st_atime_ns > status.st_ctime_ns or bool(os.statvfs(path).f_flag & os.ST_NOATIME)
    except OSError:
        return False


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
    cwd: str

    def __call__(self, rank: Rank) -> Any:
        result = self.job(rank)
        opened = dict(self.watch.opened)
        folders = {
            path if Path(path).is_dir() else str(Path(path).parent)
            for path in filter(os.path.exists, self.named)
        }
        nearby = list(
            itertools.islice(_files_under({*folders, self.cwd} - {tempfile.gettempdir(), "/"}), MAX_FILES)
        )
        if len(nearby) == MAX_FILES:
            return result
        inside = [f"{path}/{name}" for path in self.named for name in entries(path)]
        unseen = (*self.named, *inside, *filter(_was_read, nearby))
        newest, preloaded = _preloaded()
        sources = {path: _stamp(path) for path in (*imported_files(newest), *unseen)}
        ignored = (*_IGNORED, f"{rank.scratch}/", f"{rank.folder}/")
        stamps = {
            path: stamp
            for path, stamp in {**sources, **opened}.items()
            if stamp and not path.startswith(ignored) and "__pycache__" not in path
        }
        self.listing.write_text(f"[{preloaded}, {json.dumps(stamps)}]")
        return result


def imported_files(after: Entry | None = None) -> list[str]:
    # An attribute look-up on a lazy module would import more of it.
    files = (getattr(module, "__dict__", {}).get("__file__") for _, module in imported_since(after))
    return [file for file in files if isinstance(file, str)]


@functools.cache
def _preloaded() -> tuple[Entry, str]:
    """The newest module, and as JSON the state of all modules' files. A change to one retires the server."""
    return imported_since()[-1], json.dumps({path: _stamp(path) for path in imported_files()})


os.register_at_fork(before=_preloaded)


def watched(job: Job, named: tuple[str, ...], listing: Path) -> Job:
    """The job, made to write to `listing` the state of the `named` files and of all that it reads."""
    return _Watched(_OpenedFiles(), job, named, listing, str(Path.cwd()))


def unchanged(listing: Path) -> bool:
    return listing.exists() and all(
        _stamp(path) == stamp for stamps in json.loads(listing.read_text()) for path, stamp in stamps.items()
    )
