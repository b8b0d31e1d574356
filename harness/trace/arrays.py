"""A rank's arrays as one safetensors file, written as they come and read a part at a time.

The safetensors library does neither: it saves a dict that is all in memory, and has no bfloat16 for NumPy.
"""

import json
import math
import shutil
import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any, Literal

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
Precision = Literal["float64", "float32", "float16", "bfloat16"]
Storage = Literal[
    Precision, "bool", "int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64"
]  # fmt: skip

_MAPPED_FROM = 1 << 17
_BLOCK = 1 << 20
#: Room for the header of some 8,000 tensors, and the size from which values stay where they were written.
_HEADER_ROOM, _PADDED_FROM = 1 << 20, 16 << 20


@dataclass(frozen=True)
class Blob:
    """An entry of the safetensors header."""

    key: str
    #: From the end of the header.
    offset: int
    dtype: Storage
    shape: tuple[int, ...]

    @property
    def disk_dtype(self) -> np.dtype[Any]:
        """NumPy has no bfloat16, so its bits are read as uint16."""
        return np.dtype("uint16" if self.dtype == "bfloat16" else self.dtype).newbyteorder("<")

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def end(self) -> int:
        return self.offset + self.size * self.disk_dtype.itemsize


class Spool:
    """Writes the values as they come, behind room for the header, which precedes them and is known last."""

    def __init__(self, path: Path) -> None:
        self._path, self._saved = path, False
        self._header: dict[str, Any] = {}
        self._size = 0
        path.unlink(missing_ok=True)  # A reader may have it mapped.
        self._file = path.open("w+b")
        self._file.seek(_HEADER_ROOM)

    def append(self, key: str, array: Array, storage: Storage) -> Blob:
        while key in self._header:
            key += f"#{len(self._header)}"
        blob = Blob(key, self._size, storage, array.shape)
        values = np.asarray(array, blob.disk_dtype, order="C").reshape(-1).view(np.uint8)
        self._size += self._file.write(values.data)
        code = storage.replace("float", "f").replace("uint", "u").replace("int", "i").upper()
        self._header[key] = {"dtype": code, "shape": array.shape, "data_offsets": (blob.offset, self._size)}
        return blob

    def save(self) -> tuple[int, int]:
        """Finish the file, and return its size and its CRC-32. A large one's header is padded to its room."""
        text = json.dumps(self._header, separators=(",", ":")).encode()
        in_place = self._size >= _PADDED_FROM and 8 + len(text) <= _HEADER_ROOM
        text = text.ljust(_HEADER_ROOM - 8 if in_place else len(text) + -len(text) % 8)
        header = len(text).to_bytes(8, "little") + text
        if in_place:
            self._file.seek(0)
            self._file.write(header)
            self._file.flush()
        else:
            self._file.seek(_HEADER_ROOM)
            self._path.unlink()
            with self._path.open("wb") as file:
                file.write(header)
                shutil.copyfileobj(self._file, file, _BLOCK)
        self._saved = True
        return len(header) + self._size, checksum(self._path)

    def close(self) -> None:
        self._file.close()
        if not self._saved:
            self._path.unlink(missing_ok=True)


def values_start(file: IO[bytes]) -> int:
    return 8 + int.from_bytes(file.read(8), "little")


def load(path: Path, blob: Blob) -> Array:
    """A stored array. A large one is mapped, so only the pages read count, and only while it lives."""
    with path.open("rb", buffering=0) as file:
        start = values_start(file) + blob.offset
        if blob.size >= _MAPPED_FROM:
            return np.asarray(np.memmap(file, blob.disk_dtype, "r", start, blob.shape))
        file.seek(start)
        return np.frombuffer(file.read(blob.end - blob.offset), blob.disk_dtype).reshape(blob.shape)


def read_safetensors(path: Path) -> dict[str, Array]:
    """The float tensors of anybody's safetensors file."""
    with path.open("rb") as file:
        header = json.loads(file.read(values_start(file) - 8))
    # PaddleNLP writes bfloat16 as NumPy holds it, in U16.
    floats: dict[str, Storage] = {
        "F64": "float64",
        "F32": "float32",
        "F16": "float16",
        "BF16": "bfloat16",
        "U16": "bfloat16",
    }
    return {
        key: widened(
            load(path, Blob(key, entry["data_offsets"][0], floats[entry["dtype"]], tuple(entry["shape"])))
        )
        for key, entry in header.items()
        if entry.get("dtype") in floats
    }


def widened(values: Array) -> Array:
    """The bits of bfloat16 values as float32, and any other values as they are."""
    if values.dtype != np.uint16:
        return values
    return np.asarray(values.astype(np.uint32) << np.uint32(16)).view(np.float32)


def checksum(path: Path) -> int:
    crc = 0
    with path.open("rb") as file:
        while block := file.read(_BLOCK):
            crc = zlib.crc32(block, crc)
    return crc


def join_rows(parts: Sequence[Array]) -> Array:
    """The parts' rows, one under another; or their values in one row, if their rows differ in length."""
    if len({part.shape[1:] for part in parts}) > 1 or not parts[0].ndim:
        return np.concatenate([part.ravel() for part in parts])
    return np.concatenate(parts)
