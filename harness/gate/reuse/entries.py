"""What the cache holds for a case. The key covers the harness's own code, so no other release reads these."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Part:
    """A batch of a process, with the state that each of its inputs was in. Many cases share most parts."""

    lines: dict[str, str]
    states: dict[str, str]


@dataclass(frozen=True)
class Entry:
    """One result of one case. Its other fields name objects in the store."""

    key: str
    case: str
    seconds: float
    #: When it was written, in nanoseconds.
    time: int
    #: The `CaseResult`.
    result: str
    #: The project's files that pytest had loaded to collect the cases.
    loaded: str
    #: The parts that hold its coverage: those of each job, and those of the test itself.
    jobs: tuple[tuple[str, ...], ...]
    test: tuple[str, ...]
    #: Further parts that it depends on, such as what ran before it in its pytest process.
    others: tuple[str, ...]

    @property
    def own_parts(self) -> tuple[str, ...]:
        return (*(part for job in self.jobs for part in job), *self.test)
