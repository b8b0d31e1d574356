"""Read and write Cobertura XML."""

import hashlib
import posixpath
import re
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from xml.parsers import expat
from xml.sax.saxutils import escape, quoteattr

from harness.coverage.patch.lines import Branches, FileCoverage, Report
from harness.errors import HarnessError

_CONDITIONS = re.compile(r"\(\s*(\d+)\s*/\s*(\d+)\s*\)")


@dataclass(frozen=True)
class Cobertura:
    """A report, with files under the names that it gives them."""

    sources: list[str] = field(default_factory=list)
    files: list[tuple[str, FileCoverage]] = field(default_factory=list)
    #: Our own reports say what they measured: each file's `digest`, and the commit.
    digests: dict[str, str] = field(default_factory=dict)
    header: dict[str, str] = field(default_factory=dict)


def digest(source: Path) -> str:
    return hashlib.sha256(source.read_bytes().replace(b"\r\n", b"\n")).hexdigest()[:16]


class _Reader:
    """Streams the XML, since a tree of a million lines takes a gigabyte."""

    def __init__(self) -> None:
        self.report = Cobertura()
        self.parser = expat.ParserCreate()
        self.parser.StartElementHandler = self.start_document
        self.parser.EndElementHandler = self.end
        self.filename: str | None = None
        self.statements: set[int] = set()
        self.ran: set[int] = set()
        self.branches: dict[int, Branches] = {}
        self.text: list[str] = []

    def start_document(self, tag: str, attributes: dict[str, str]) -> None:
        if tag != "coverage":
            raise ValueError(f"its root is <{tag}>, not <coverage>")
        self.report.header.update(attributes)
        self.parser.StartElementHandler = self.start

    def start(self, tag: str, attributes: dict[str, str]) -> None:
        if tag == "line":
            self.line(attributes)
        elif tag == "class":
            self.filename = attributes["filename"]
            self.statements, self.ran, self.branches = set(), set(), {}
            if "digest" in attributes:
                self.report.digests[self.filename] = attributes["digest"]
        elif tag == "source":
            self.text = []
            self.parser.CharacterDataHandler = self.text.append

    def line(self, attributes: dict[str, str]) -> None:
        number, hits = int(attributes["number"]), int(attributes["hits"])
        if self.filename is None or number < 0 or hits < 0:
            raise ValueError("a <line> is outside any <class>, or has a negative number")
        if number == 0:  # Old versions of coverage.py write this for an empty file.
            return
        self.statements.add(number)
        if hits:
            self.ran.add(number)
        if "condition-coverage" in attributes:
            counts = _CONDITIONS.search(attributes["condition-coverage"])
            if not counts or int(counts[1]) > int(counts[2]):
                raise ValueError("condition-coverage does not read like 50% (1/2)")
            total, taken = int(counts[2]), int(counts[1]) if hits else 0
            missing = frozenset(filter(None, attributes.get("missing-branches", "").split(",")))
            if total:
                # Two branches can both be called "exit", and then their names cannot be matched up.
                named = len(missing) == total - taken
                self.branches[number] = Branches(total, taken, missing if named else frozenset())

    def end(self, tag: str) -> None:
        if tag == "class" and self.filename is not None:
            file = FileCoverage(frozenset(self.statements), frozenset(self.ran), self.branches)
            self.report.files.append((self.filename, file))
            self.filename = None
        elif tag == "source":
            self.report.sources.append("".join(self.text).strip())
            self.parser.CharacterDataHandler = None


def read_cobertura(file: Path) -> Cobertura:
    reader = _Reader()
    try:
        with file.open("rb") as stream:
            reader.parser.ParseFile(stream)
    except (expat.ExpatError, ValueError, LookupError) as error:
        cause = (
            f"an element lacks {error}" if isinstance(error, KeyError) else str(error).partition(": line ")[0]
        )
        raise HarnessError(
            f"{file} is neither Cobertura XML nor coverage.py data, or it is damaged "
            f"(line {reader.parser.CurrentLineNumber}: {cause}): write it again with `coverage xml`"
        ) from None
    return reader.report


def write_cobertura(file: Path, report: Report, root: Path, commit: str) -> None:
    with file.open("w", encoding="utf-8", errors="replace") as stream:
        stream.writelines(f"{line}\n" for line in _document(report, root, commit))


def _document(report: Report, root: Path, commit: str) -> Iterator[str]:
    packages: dict[str, dict[str, FileCoverage]] = {}
    for path in sorted(report):
        packages.setdefault(posixpath.dirname(path).replace("/", ".") or ".", {})[path] = report[path]
    ran, statements, taken, ways = _counts(report)
    yield '<?xml version="1.0" encoding="utf-8"?>'
    yield (
        f'<coverage version="multigpu-1" timestamp="{int(time.time() * 1000)}" commit="{commit}" '
        f'lines-covered="{ran}" lines-valid="{statements}" '
        f'branches-covered="{taken}" branches-valid="{ways}" {_rates(report)}>'
    )
    yield f"<sources><source>{escape(str(root))}</source></sources>\n<packages>"
    for package, files in packages.items():
        yield f"<package name={quoteattr(package)} {_rates(files)}><classes>"
        for path, file in files.items():
            yield (
                f"<class name={quoteattr(posixpath.basename(path))} filename={quoteattr(path)} "
                f'digest="{digest(root / path)}" {_rates({path: file})}><methods/><lines>'
            )
            for line in sorted(file.statements):
                conditions = _conditions(file.branches.get(line))
                yield f'<line number="{line}" hits="{int(line in file.ran)}"{conditions}/>'
            yield "</lines></class>"
        yield "</classes></package>"
    yield "</packages>\n</coverage>"


def _conditions(ways: Branches | None) -> str:
    if ways is None:
        return ""
    text = (
        f' branch="true" condition-coverage="{100 * ways.taken // ways.total}% ({ways.taken}/{ways.total})"'
    )
    return f"{text} missing-branches={quoteattr(','.join(sorted(ways.missing)))}" if ways.missing else text


def _counts(report: Report) -> tuple[int, int, int, int]:
    branches = [ways for file in report.values() for ways in file.branches.values()]
    return (
        sum(len(file.ran) for file in report.values()),
        sum(len(file.statements) for file in report.values()),
        sum(ways.taken for ways in branches),
        sum(ways.total for ways in branches),
    )


def _rates(report: Report) -> str:
    ran, statements, taken, ways = _counts(report)
    line_rate, branch_rate = ran / statements if statements else 1, taken / ways if ways else 0
    return f'line-rate="{line_rate:.4g}" branch-rate="{branch_rate:.4g}" complexity="0"'
