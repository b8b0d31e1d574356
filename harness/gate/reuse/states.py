"""The state that each input is in now, as a short text. A `Watch` names the inputs.

Paths in the checkout are relative here, so another clone of the project can use the same results.
"""

import os
import stat
from contextlib import suppress
from functools import cache
from importlib.machinery import all_suffixes
from pathlib import Path

from harness.gate.reuse.store import digest
from harness.gate.snapshot import GENERATED

#: A larger file is known by its size and its time.
MAX_HASHED_BYTES = 256 << 20
ABSENT = "absent"


class States:
    """Looks at each input once."""

    def __init__(self, root: Path) -> None:
        self.root = root
        self.of = cache(self._state)
        self._names = cache(_names)

    def relative(self, path: str) -> str:
        return "." if path == str(self.root) else path.removeprefix(f"{self.root}/")

    def portable(self, text: str) -> str:
        return text.replace(str(self.root), "<checkout>")

    def files(self, name: str) -> list[str]:
        """The files whose content or presence makes an input's state."""
        word, _, target = name.partition(" ")
        path = os.path.join(self.root, target)  # noqa: PTH118 - there are thousands, and Path is slow
        if word == "module":
            folder, _, module = path.rpartition("/")
            found = self._names(folder).intersection(module + suffix for suffix in ("", *all_suffixes()))
            inside = [f"{module}/__init__.py"] if "__init__.py" in self._names(path) else []
            return [f"{folder}/{each}" for each in (*sorted(found), *inside)]
        return [] if word == "variable" else [path]

    def _state(self, name: str) -> str:
        word, _, target = name.partition(" ")
        if word == "variable":
            # The value may be a secret.
            return (
                digest(ascii(self.portable(os.environ[target])).encode()) if target in os.environ else ABSENT
            )
        if word == "module":
            return " ".join(map(self.relative, self.files(name)))
        path = self.root / target
        if not (os.path.lexists if word == "link" else os.path.exists)(path):
            return ABSENT
        try:
            return self._state_of_existing(word, path)
        except OSError as error:
            return type(error).__name__

    def _state_of_existing(self, word: str, path: Path) -> str:
        if word == "link":
            return self.portable(str(path.readlink()))
        if word == "listed":
            return digest(ascii(sorted(self._names(str(path)) - GENERATED)).encode())
        status = path.stat()
        if word == "present" or not stat.S_ISREG(status.st_mode):
            return stat.filemode(status.st_mode)[0]
        if status.st_size > MAX_HASHED_BYTES:
            return f"{status.st_size} {status.st_mtime_ns}"
        return digest(path.read_bytes())


def _names(folder: str) -> frozenset[str]:
    with suppress(OSError, ValueError):
        return frozenset(os.listdir(folder))  # noqa: PTH208
    return frozenset()
