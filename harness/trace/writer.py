"""Writing one rank's part of a trace, as the job records it."""

import operator
import threading
import typing
from collections.abc import Iterable, Mapping, Sequence
from contextlib import closing
from pathlib import Path
from typing import Any

import numpy as np

from harness import stored
from harness.errors import HarnessError
from harness.layout import Layout
from harness.trace import reader
from harness.trace.arrays import Array, Precision, Spool, Storage
from harness.trace.reader import Dimension, IndexPart, Manifest, Record

_DIMENSIONS: tuple[Dimension, ...] = typing.get_args(Dimension)
_PRECISIONS: tuple[Precision, ...] = typing.get_args(Precision)
_STORAGES: tuple[Storage, ...] = typing.get_args(Storage)


class TraceWriter:
    """Values go to disk at once. The trace counts only after `finish`, which writes the manifest."""

    def __init__(self, folder: Path, rank: int) -> None:
        self.facts: dict[str, Any] = {}
        self.followed = False
        self.folder, self._rank = folder.absolute(), rank
        self._records: list[Record] = []
        self._lock = threading.Lock()
        folder.mkdir(parents=True, exist_ok=True)
        reader.manifest_path(folder, rank).unlink(missing_ok=True)
        self._spool = Spool(reader.data_path(self.folder, rank))

    def add(
        self,
        name: str,
        value: object,
        step: int,
        split: Mapping[str, int] | None,
        index: object,
        flat: bool,
        shape: Sequence[int] | None,
        sum_over: str | Iterable[str],
        mean_over: str | Iterable[str],
        dtype: object,
    ) -> None:
        try:
            if not isinstance(name, str) or not name:
                raise TypeError("the name must be text, and comes before the value")
            array, storage = _as_array(value)
            if split is not None and not isinstance(split, Mapping):
                raise TypeError("split maps dimensions to axes, as in split={'tp': 1}")
            axes = {_dimension(word): _axis(axis, array) for word, axis in (split or {}).items()}
            summed, averaged = _dimensions(sum_over), _dimensions(mean_over)
            if len({*axes, *summed, *averaged}) < len(axes) + len(summed) + len(averaged):
                raise ValueError("a dimension may appear only once in split, sum_over and mean_over")
            if axes and index is not None:
                raise ValueError("give split or index, not both")
            if flat and index is None:
                raise ValueError("flat=True says how to read index, so it needs one")
            step = operator.index(step)
            key = f"{step}/{name}"
            with self._lock:
                record = Record(
                    name=name,
                    step=step,
                    precision=_precision(dtype, value, storage),
                    split=axes,
                    flat=bool(flat),
                    whole_shape=None if shape is None else _shape(shape),
                    sum_over=summed,
                    mean_over=averaged,
                    index=None if index is None else self._index(key, index),
                    values=self._spool.append(key, array, storage),
                )
                self._records.append(record)
        except (TypeError, ValueError) as error:
            raise HarnessError(f"cannot record {name!r:.100}: {error}") from None

    def finish(self, layout: Layout, place: dict[str, int], *, device: str, seed: int, run: str) -> None:
        with self._lock, closing(self._spool):
            job = (str(layout), place, device, seed, run, self.followed, self.facts)
            manifest = Manifest(self._rank, *job, *self._spool.save(), tuple(self._records))
        stored.write(reader.manifest_path(self.folder, self._rank), manifest, reader.FORMAT, reader.VERSION)

    def close(self) -> None:
        self._spool.close()

    def _index(self, key: str, index: object) -> tuple[IndexPart, ...]:
        parts = index if isinstance(index, tuple) else (index,)
        return tuple(self._index_part(f"{key}/index{at}", part) for at, part in enumerate(parts))

    def _index_part(self, key: str, part: object) -> IndexPart:
        if part is None or part is Ellipsis:
            return IndexPart("newaxis" if part is None else "ellipsis")
        if isinstance(part, slice):
            bounds = (part.start, part.stop, part.step)
            return IndexPart("slice", tuple(None if n is None else operator.index(n) for n in bounds))
        array, _ = _as_array(part)
        if array.dtype.kind == "b":
            return IndexPart("array", array=self._spool.append(key, array, "bool"))
        if array.size and array.dtype.kind == "f":
            raise TypeError("index holds slices, integers and arrays of integers, not floats")
        if array.ndim == 0:
            return IndexPart("integer", (int(array),))
        return IndexPart("array", array=self._spool.append(key, array, "int64"))


def _dtype_name(dtype: object) -> str:
    """One spelling for NumPy's dtypes and for Paddle's, which print as ``paddle.bfloat16`` or ``BF16``."""
    name = str(getattr(dtype, "__name__", dtype)).rpartition(".")[2].lower()
    return {"bf16": "bfloat16", "fp16": "float16", "fp32": "float32", "fp64": "float64"}.get(name, name)


def _as_array(value: Any) -> tuple[Array, Storage]:
    if value is None:
        raise TypeError("the value is None (a weight that the loss does not reach has no gradient)")
    is_tensor = hasattr(value, "numpy")
    array = np.asarray(value.numpy() if is_tensor else value)
    name = array.dtype.name
    if name == "bfloat16" or (is_tensor and name == "uint16" and _dtype_name(value.dtype) == "bfloat16"):
        return array.view(np.uint16), "bfloat16"
    if name not in _STORAGES:
        raise TypeError(f"a value holds real numbers, and this {type(value).__name__} holds {name}")
    return array, _STORAGES[_STORAGES.index(name)]


def _precision(dtype: object, value: object, storage: Storage) -> Precision | None:
    if dtype is None:
        # Python's floats are doubles, but in a training job they come from float(loss).
        return "float32" if storage == "float64" and not hasattr(value, "dtype") else None
    name = _dtype_name(dtype)
    if name not in _PRECISIONS:
        raise ValueError(f"dtype is one of {', '.join(_PRECISIONS)}, not {dtype!r}")
    return _PRECISIONS[_PRECISIONS.index(name)]


def _dimension(word: str) -> Dimension:
    word = "tp" if word == "mp" else word
    if word not in _DIMENSIONS:
        raise ValueError(f"{word!r} is not a dimension; use {', '.join(_DIMENSIONS)}")
    return _DIMENSIONS[_DIMENSIONS.index(word)]


def _dimensions(words: str | Iterable[str]) -> tuple[Dimension, ...]:
    return tuple(sorted(map(_dimension, (words,) if isinstance(words, str) else words or ())))


def _axis(axis: int, array: Array) -> int:
    if not -array.ndim <= operator.index(axis) < array.ndim:
        raise ValueError(f"split names axis {axis}, and the value has shape {array.shape}")
    return int(axis) % array.ndim


def _shape(shape: Sequence[int]) -> tuple[int, ...]:
    lengths = tuple(map(operator.index, shape))
    if min(lengths, default=0) < 0:
        raise ValueError(f"shape {lengths} has a negative length")
    return lengths
