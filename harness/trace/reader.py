"""The stored form of what each rank recorded, and reading it back. See docs/traces.md."""

import re
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

from harness import stored
from harness.errors import HarnessError, LayoutError
from harness.layout import Layout
from harness.trace.arrays import Array as Array
from harness.trace.arrays import Blob, Precision, checksum, values_start
from harness.trace.arrays import load as load
from harness.trace.grid import Grid
from harness.trace.names import Key, name_ranks

FORMAT, VERSION = "multigpu-trace", 1

Dimension = Literal["dp", "tp", "pp", "sharding", "ep", "sep", "cp"]


@dataclass(frozen=True)
class IndexPart:
    """One element of a NumPy index."""

    kind: Literal["integer", "slice", "array", "ellipsis", "newaxis"]
    numbers: tuple[int | None, ...] = ()
    array: Blob | None = None


@dataclass(frozen=True)
class Record:
    """One call of `Rank.record`."""

    name: str
    step: int
    values: Blob
    #: The precision that the values were computed in, where the job stated one.
    precision: Precision | None = None
    split: dict[Dimension, int] = field(default_factory=dict)
    index: tuple[IndexPart, ...] | None = None
    flat: bool = False
    whole_shape: tuple[int, ...] | None = None
    sum_over: tuple[Dimension, ...] = ()
    mean_over: tuple[Dimension, ...] = ()


@dataclass(frozen=True)
class Manifest:
    """``rankN.json``, which a rank writes last: it shows that the rank finished."""

    rank: int
    layout: str
    #: The rank's position along dp, pp, sharding and tp.
    coordinates: dict[str, int]
    device: str
    seed: int
    #: The same on every rank of a job, so that files from two jobs are never read as one.
    run: str
    #: Whether the rank read the baseline's tensors as it went.
    followed: bool
    facts: dict[str, Any]
    data_bytes: int
    data_crc32: int
    records: tuple[Record, ...]


def manifest_path(folder: Path, rank: int) -> Path:
    return folder / f"rank{rank}.json"


def data_path(folder: Path, rank: int) -> Path:
    return folder / f"rank{rank}.safetensors"


@dataclass(frozen=True)
class Piece:
    """What one rank holds of a tensor."""

    rank: int
    record: Record
    path: Path


@dataclass(frozen=True)
class Trace:
    """A finished job's records. The values stay on disk."""

    folder: Path
    grid: Grid
    ranks: tuple[Manifest, ...]

    @property
    def layout(self) -> Layout:
        return self.grid.layout

    @cached_property
    def pieces(self) -> dict[Key, list[Piece]]:
        """In recording order."""
        found: dict[Key, list[Piece]] = {}
        for manifest in self.ranks:
            path = data_path(self.folder, manifest.rank)
            for record in manifest.records:
                found.setdefault((record.name, record.step), []).append(Piece(manifest.rank, record, path))
        return found

    @cached_property
    def steps(self) -> frozenset[int]:
        return frozenset(step for _, step in self.pieces)

    @cached_property
    def facts(self) -> dict[str, Any]:
        """What the ranks declared. Where they differ, the lowest rank's value is used."""
        return {key: value for manifest in reversed(self.ranks) for key, value in manifest.facts.items()}

    @property
    def followed(self) -> bool:
        return any(manifest.followed for manifest in self.ranks)

    @property
    def checksums(self) -> tuple[int, ...]:
        return tuple(manifest.data_crc32 for manifest in self.ranks)

    def only(self, wanted: Callable[[Key], bool]) -> "Trace":
        """This trace without the records that are not wanted."""
        kept = (
            replace(manifest, records=tuple(r for r in manifest.records if wanted((r.name, r.step))))
            for manifest in self.ranks
        )
        return replace(self, ranks=tuple(kept))


def read_trace(folder: Path, *, verify: bool = False) -> Trace:
    """Open a trace, or say why it is not a whole one. `verify` also reads every byte against its checksum."""
    if not folder.is_dir():
        raise HarnessError(f"{folder} is not a folder: a trace is the folder that holds rank0.json")
    names = (re.fullmatch(r"rank(0|[1-9][0-9]*)\.(json|safetensors)", path.name) for path in folder.iterdir())
    started = sorted({int(match[1]) for match in names if match})
    if not started:
        raise HarnessError(f"{folder} is not a trace, or no rank finished: it holds no rank0.json")
    finished = [rank for rank in started if manifest_path(folder, rank).exists()]
    ranks = tuple(_read_rank(folder, rank, verify) for rank in finished)
    if not ranks:
        raise HarnessError(f"{folder} is incomplete: it holds no rank{started[0]}.json, so no rank finished")
    try:
        layout = Layout.parse(ranks[0].layout)
    except LayoutError as error:
        raise HarnessError(f"{manifest_path(folder, finished[0])} is damaged: {error}") from None
    jobs = {(manifest.run, manifest.layout, manifest.seed) for manifest in ranks}
    if len(jobs) > 1 or started[-1] >= layout.world_size:
        raise HarnessError(f"{folder} mixes the files of different jobs: record again into an empty folder")
    if absent := sorted(set(range(layout.world_size)) - set(finished)):
        raise HarnessError(
            f"{folder} is incomplete: {name_ranks(absent)} did not finish, or the files were not copied here "
            f"(no {manifest_path(folder, absent[0]).name})"
        )
    return Trace(folder, Grid(layout, [manifest.coordinates for manifest in ranks]), ranks)


def _read_rank(folder: Path, rank: int, verify: bool) -> Manifest:
    source, path = manifest_path(folder, rank), data_path(folder, rank)
    manifest = stored.read(source, Manifest, FORMAT, VERSION)
    if manifest.rank != rank:
        raise HarnessError(f"{source} was written by rank {manifest.rank}: keep the names of a trace's files")
    if not path.exists():
        raise HarnessError(f"{path} is missing: copy it along with {source.name}")
    if (size := path.stat().st_size) != manifest.data_bytes:
        cause = "is cut short" if size < manifest.data_bytes else "is from another job"
        raise HarnessError(f"{path} {cause}: it has {size} bytes, and its rank wrote {manifest.data_bytes}")
    if verify and checksum(path) != manifest.data_crc32:
        raise HarnessError(f"{path} is damaged: its checksum is not the one that its rank wrote")
    with path.open("rb") as file:
        room = size - values_start(file)
    for record in manifest.records:
        if not _is_sound(record, room):
            raise HarnessError(f"{source} is damaged: the entry of {record.name!r} does not fit {path.name}")
    return manifest


def _is_sound(record: Record, room: int) -> bool:
    blobs = [record.values, *(part.array for part in record.index or () if part.array)]
    return all(0 <= axis < len(record.values.shape) for axis in record.split.values()) and all(
        min((blob.offset, *blob.shape)) >= 0 and blob.end <= room for blob in blobs
    )
