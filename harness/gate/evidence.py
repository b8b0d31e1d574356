"""All that a gate run found before it judged, in the file that ``--merge`` and ``--failed`` read."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from harness import results, stored
from harness.coverage.data import Executed, encode, union
from harness.coverage.parallel.nearest import JobLines
from harness.errors import HarnessError
from harness.gate.protocol import Place, Shard
from harness.gate.snapshot import first_change
from harness.gate.target import Stamp
from harness.results import CaseResult, JobResult, Results

FORMAT, VERSION = "multigpu-evidence", 1
FILE_NAME = "evidence.json"


@dataclass(frozen=True)
class Evidence:
    stamp: Stamp
    shards: tuple[Shard, ...]
    results: Results = field(default_factory=Results)
    #: The cases that were to run, by id.
    selected: dict[str, Place] = field(default_factory=dict)
    #: The cases that were left to other shards.
    elsewhere: tuple[str, ...] = ()
    #: What ran in each source file, as `encode` writes it: anywhere, and in passing parallel comparisons.
    ran: dict[str, str] = field(default_factory=dict)
    compared: dict[str, str] = field(default_factory=dict)
    #: For each case that lost any, the ranks whose coverage is missing or damaged.
    gaps: dict[str, tuple[str, ...]] = field(default_factory=dict)
    #: Why the run as a whole cannot be judged.
    problems: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()
    jobs: tuple[JobLines, ...] = ()
    #: What `take_snapshot` gave before the cases ran. The first release stored none.
    snapshot: dict[str, str] | None = None

    @property
    def settled(self) -> set[str]:
        """The cases that there is no reason to run again."""
        cases = self.results.cases
        open_ = {case.id for case in cases if case.failed or is_undeclared_skip(case)}
        return {case.id for case in cases} - open_ - self.gaps.keys()


def is_undeclared_skip(case: CaseResult) -> bool:
    return is_skip(case) and not case.declared_skip


def is_skip(case: CaseResult) -> bool:
    """A plain xfail passes whatever goes wrong, so it checks no more than a skip."""
    return case.outcome == "skipped" or (case.outcome == "xfailed" and not case.known_bug)


def is_passing_comparison(case: CaseResult, job: JobResult) -> bool:
    """Whether a job of several ranks matched its baseline, in a case that passed."""
    return case.outcome == "passed" and job.world_size > 1 and job.verdict is not None and job.verdict.passed


def as_text(files: Mapping[str, Executed]) -> dict[str, str]:
    return {path: encode(sorted(ran.arcs or ()) or sorted(ran.numbers())) for path, ran in files.items()}


def as_executed(*files: Mapping[str, str]) -> dict[str, Executed]:
    return union((path, Executed.decode(text)) for each in files for path, text in each.items())


def add(parts: Sequence[Evidence]) -> Evidence:
    """Several runs on the same code as one."""
    return Evidence(
        parts[0].stamp,
        tuple(dict.fromkeys(shard for part in parts for shard in part.shards)),
        results.merge(part.results for part in parts),
        {id_: place for part in parts for id_, place in part.selected.items()},
        tuple(sorted({id_ for part in parts for id_ in part.elsewhere})),
        as_text(as_executed(*(part.ran for part in parts))),
        as_text(as_executed(*(part.compared for part in parts))),
        {id_: ranks for part in parts for id_, ranks in part.gaps.items()},
        tuple(dict.fromkeys(problem for part in parts for problem in part.problems)),
        tuple(dict.fromkeys(note for part in parts for note in part.notes)),
        tuple(job for part in parts for job in part.jobs),
    )


def after(earlier: Evidence, attempt: Evidence) -> Evidence:
    """`earlier`, with the cases that ran again replaced."""
    again = {case.id for case in attempt.results.cases}
    kept = tuple(case for case in earlier.results.cases if case.id not in again)
    failed = [case.id for case in earlier.results.cases if case.failed and case.id in attempt.settled]
    rest = replace(
        earlier,
        results=replace(earlier.results, cases=kept, exit_status=int(any(case.failed for case in kept))),
        gaps={id_: ranks for id_, ranks in earlier.gaps.items() if id_ not in again},
        jobs=tuple(job for job in earlier.jobs if job.case not in again),
        notes=(*earlier.notes, *(f"{id_} failed in an earlier attempt on the same code" for id_ in failed)),
    )
    return add([rest, attempt])


def write_evidence(folder: Path, evidence: Evidence) -> None:
    stored.write(folder / FILE_NAME, evidence, FORMAT, VERSION)


def read_earlier(folder: Path, stamp: Stamp, shard: Shard, snapshot: Mapping[str, str]) -> Evidence | str:
    """The last attempt, or why this one cannot reuse it."""
    if not (folder / FILE_NAME).is_file():
        return f"there is none in {folder}"
    try:
        earlier = stored.read(folder / FILE_NAME, Evidence, FORMAT, VERSION)
    except HarnessError as error:
        return str(error)
    if earlier.problems or earlier.shards != (shard,):
        return "it could not be judged" if earlier.problems else "it ran another shard"
    if earlier.snapshot is None:
        return "it did not record which files it ran on"
    changed = first_change(earlier.snapshot, snapshot)
    return earlier.stamp.difference(stamp) or (f"{changed} has changed" if changed else earlier)


def read_shards(places: Iterable[Path], stamp: Stamp) -> Evidence:
    """Every shard under `places`, once it is sure that none is missing and all ran this checkout's code."""
    files = []
    for place in places:
        if not (found := [place] if place.is_file() else sorted(place.rglob(FILE_NAME))):
            raise HarnessError(f"there is no {FILE_NAME} in {place}: give the folders that the shards wrote")
        files += found
    parts = []
    for file in dict.fromkeys(file.resolve() for file in files):
        parts.append(stored.read(file, Evidence, FORMAT, VERSION))
        if difference := parts[-1].stamp.difference(stamp):
            raise HarnessError(f"the shard in {file} does not fit: {difference}. Run it again, on this code")
    merged = add(parts)
    expected = (Shard(n + 1, shard.count) for shard in merged.shards for n in range(shard.count))
    if missing := [str(shard) for shard in dict.fromkeys(expected) if shard not in merged.shards]:
        raise HarnessError(f"shard {', '.join(missing)} is missing: run it, and give --merge its folder too")
    if lost := [id_ for id_ in merged.elsewhere if id_ not in merged.selected]:
        raise HarnessError(
            f"no shard took {lost[0]}, so they did not all collect the same cases: "
            "give each the same pytest arguments, and keep test ids the same from run to run"
        )
    return merged
