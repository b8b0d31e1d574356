"""A folder of compiled modules that ranks share. Damaged or unwritable, it only costs time."""

import fcntl
import hashlib
import marshal
import os
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path
from types import CodeType

#: One model takes about a hundred entries of a few kilobytes each.
MAX_ENTRIES = 5000

#: A module's source, and its code.
Module = tuple[str, CodeType]


def cached(path: Path, build: Callable[[], Module]) -> Module:
    """The entry at `path`. One rank builds it while the others wait."""
    with ExitStack() as stack:
        file = None
        with suppress(OSError):
            path.parent.mkdir(parents=True, exist_ok=True, mode=0o700)
            file = stack.enter_context(open(os.open(path, os.O_RDWR | os.O_CREAT, 0o600), "r+b", 0))  # noqa: PTH123
            fcntl.flock(file, fcntl.LOCK_EX)
            checksum, body = file.read(32), file.read()
            if checksum == _checksum(path, body):
                os.utime(file.fileno())
                module: Module = marshal.loads(body)
                return module
        module = build()
        with suppress(OSError):
            if file:
                body = marshal.dumps(module)
                file.truncate(0)
                os.pwrite(file.fileno(), _checksum(path, body) + body, 0)
                _prune(path.parent)
        return module


def _checksum(path: Path, body: bytes) -> bytes:
    return hashlib.sha256(path.name.encode() + body).digest()


def _prune(folder: Path) -> None:
    """Past the limit, remove the half that was used longest ago."""
    if len(entries := list(folder.iterdir())) > MAX_ENTRIES:
        for entry in sorted(entries, key=os.path.getmtime)[: len(entries) - MAX_ENTRIES // 2]:
            entry.unlink(missing_ok=True)
