"""Read coverage.py's data files."""

from __future__ import annotations

import sqlite3
from collections.abc import Iterable, Iterator, Mapping
from contextlib import closing, contextmanager
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

from harness.errors import HarnessError

Arc = tuple[int, int]

#: The schema is documented, and one query on it replaces a connection for each source file.
_SCHEMA = 7


@dataclass(frozen=True)
class Executed:
    """What ran in one file: `lines`, or `arcs` where branches were measured."""

    #: Bit N stands for line N, which makes the union over many ranks cheap.
    lines: int = 0
    arcs: frozenset[Arc] | None = None

    @classmethod
    def of_lines(cls, numbers: Iterable[int]) -> Executed:
        return cls(sum(1 << number for number in set(numbers) if number > 0))

    @staticmethod
    @lru_cache(maxsize=1 << 14)
    def decode(text: str) -> Executed:
        """The inverse of `encode`."""
        words = text.split()
        if ":" not in text:
            return Executed.of_lines(map(int, words))
        pairs = (word.partition(":") for word in words)
        return Executed(arcs=frozenset((int(a), int(b)) for a, _, b in pairs))

    def __or__(self, other: Executed) -> Executed:
        return Executed(
            self.lines | other.lines, self.arcs if other.arcs is None else other.arcs.union(self.arcs or ())
        )

    def count(self) -> int:
        return self.lines.bit_count() if self.arcs is None else len(self.numbers())

    def numbers(self) -> set[int]:
        """Every line that ran."""
        ends = {end for arc in self.arcs or () for end in arc if end > 0}
        return ends | {number for number, bit in enumerate(reversed(f"{self.lines:b}")) if bit == "1"}


def encode(ran: Iterable[int] | Iterable[Arc]) -> str:
    """Lines as "1 2 5", and arcs as "1:2 2:5"."""
    return " ".join(str(each) if isinstance(each, int) else f"{each[0]}:{each[1]}" for each in ran)


def union(files: Iterable[tuple[str, Executed]]) -> dict[str, Executed]:
    merged: dict[str, Executed] = {}
    for path, executed in files:
        merged[path] = merged[path] | executed if path in merged else executed
    return merged


def is_data_file(file: Path) -> bool:
    with file.open("rb") as stream:
        return stream.read(15) == b"SQLite format 3"


def measured_names(file: Path) -> list[str]:
    """The source files in a data file, once it is known to be whole."""
    with _database(file) as database:
        if (schema := database.execute("select version from coverage_schema").fetchone()) != (_SCHEMA,):
            raise HarnessError(
                f"{file} has data schema {schema}, not {_SCHEMA}: pass the report of `coverage xml`"
            )
        if (state := database.execute("pragma quick_check(1)").fetchone()[0]) != "ok":
            raise sqlite3.DatabaseError(state)
        return [name for (name,) in database.execute("select path from file")]


def read_data(file: Path, wanted: Mapping[str, str]) -> Iterator[tuple[str, Executed]]:
    """What ran in each `wanted` source file, under the path that it is mapped to."""
    with _database(file) as database:
        has_arcs = database.execute(
            "select 1 from meta where key = 'has_arcs' and value in ('1', 'True')"
        ).fetchone()
        paths = {
            key: wanted[name] for key, name in database.execute("select id, path from file") if name in wanted
        }
        if has_arcs:
            for key, path in paths.items():
                arcs = database.execute("select fromno, tono from arc where file_id = ?", (key,))
                yield path, Executed(arcs=frozenset(arcs))
            return
        lines = dict.fromkeys(paths, 0)
        for key, bits in database.execute("select file_id, numbits from line_bits"):
            if key in lines:
                lines[key] |= int.from_bytes(bits, "little")
        yield from ((paths[key], Executed(bits)) for key, bits in lines.items())


@contextmanager
def _database(file: Path) -> Iterator[sqlite3.Connection]:
    try:
        with closing(sqlite3.connect(f"{file.absolute().as_uri()}?mode=ro", uri=True)) as database:
            yield database
    except sqlite3.Error as error:
        raise HarnessError(f"the coverage data in {file} is damaged ({error}): run its job again") from None
