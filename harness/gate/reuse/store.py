"""The cache's folder. Each file is named after its content, so damage is always seen, and only costs time."""

import hashlib
import os
import zlib
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

import msgspec

from harness import stored
from harness.paddle.environment import cache_folder

T = TypeVar("T")

#: Past this size, the half that was used longest ago goes.
MAX_BYTES = 1 << 30
_OBJECTS = "objects"


class Missing(Exception):
    """A file of the cache is gone or damaged."""


def digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:32]


class Store:
    """It lies outside the checkout, so that no patch can bring results of its own."""

    def __init__(self) -> None:
        self.folder = cache_folder() / "results"

    def read(self, name: str, shelf: str = _OBJECTS) -> bytes:
        file = self.folder / shelf / name
        with suppress(OSError, ValueError, zlib.error):
            if digest(content := zlib.decompress(file.read_bytes())) == name:
                with suppress(OSError):
                    os.utime(file)
                return content
        raise Missing(name)

    def load(self, name: str, kind: type[T], shelf: str = _OBJECTS) -> T:
        try:
            return msgspec.msgpack.decode(self.read(name, shelf), type=kind)
        except msgspec.DecodeError:
            raise Missing(name) from None

    def write(self, content: bytes, shelf: str = _OBJECTS) -> str:
        name = digest(content)
        try:
            self.read(name, shelf)
        except Missing:
            self.folder.mkdir(parents=True, exist_ok=True, mode=0o700)
            (self.folder / shelf).mkdir(exist_ok=True)
            with stored.replacing(self.folder / shelf / name) as draft:
                draft.write_bytes(zlib.compress(content, 1))
        return name

    def save(self, value: object, shelf: str = _OBJECTS) -> str:
        return self.write(msgspec.msgpack.encode(value), shelf)

    def names(self, shelf: str) -> list[str]:
        return [file.name for file in (self.folder / shelf).glob("[!.]*")]

    def remove(self, name: str, shelf: str) -> None:
        (self.folder / shelf / name).unlink(missing_ok=True)

    def prune(self) -> None:
        files = sorted(self._files(), reverse=True)
        if sum(size for _, size, _ in files) > MAX_BYTES:
            room = MAX_BYTES // 2
            for _, size, file in files:
                if (room := room - size) < 0:
                    file.unlink(missing_ok=True)

    def _files(self) -> Iterator[tuple[float, int, Path]]:
        for file in self.folder.glob("*/*"):
            with suppress(FileNotFoundError):  # Another gate may be pruning too.
                status = file.stat()
                yield status.st_mtime, status.st_size, file
