"""The status of each rank of a failed job, and the error that a user reads."""

import math
import os
import re
import signal
import textwrap
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path
from typing import IO

from harness.errors import JobError
from harness.launch import serialisation, stacks
from harness.launch.hooks import RankSpec
from harness.launch.messages import Frame, Raised, log_file

_TAIL_BYTES = 2000
_TAIL_LINES = 15
_MAX_LINE = 300
_MAX_TEXT = 12_000
_MAX_GROUPS = 8
_CONTROL = re.compile(r"\x1b\[[0-9;]*[A-Za-z]|[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")


@dataclass
class RankStatus:
    """What is known of one rank so far."""

    spec: RankSpec
    pid: int = 0
    finished: bool = False
    raised: Raised | None = None
    #: How its process ended; negative for a signal.
    exit_code: int | None = None
    #: When the launcher first noticed its error or its exit.
    noticed: float = math.inf
    #: It was still running when the time ran out.
    timed_out: bool = False
    #: The launcher ended it to get its stack, so its exit code means nothing.
    dumped: bool = False
    diagnostics: str | None = None
    stack: tuple[Frame, ...] = ()

    @property
    def failed(self) -> bool:
        return self.raised is not None or (self.exit_code is not None and not self.dumped)

    @property
    def lost_peer(self) -> bool:
        return self.raised is not None and self.raised.kind == "lost peer"

    def headline(self) -> str:
        if self.raised:
            return f"raised {_clip(self.raised.summary.splitlines()[0], _MAX_LINE)}"
        assert self.exit_code is not None
        if self.exit_code >= 0:
            return f"exited with status {self.exit_code} before the job was done"
        with suppress(ValueError):
            name = signal.Signals(-self.exit_code).name
            hint = "; the machine may be out of memory" if name == "SIGKILL" else ""
            return f"was killed by {name} ({signal.strsignal(-self.exit_code)}{hint})"
        return f"was killed by signal {-self.exit_code}"


def explain(statuses: Sequence[RankStatus], timeout: float | None) -> JobError:
    """The error for a job in which a rank failed, or which ran past `timeout`."""
    if timeout is not None:
        timed_out = [status for status in statuses if status.timed_out]
        summary = f"TimeoutError: the job timed out after {timeout:g} s"
        cause, exception = timed_out[0], None
        finished = [status for status in statuses if not status.timed_out]
        parts = [
            f"the job timed out after {timeout:g} s, with {_ranks(timed_out)} still running"
            + (f" and {_ranks(finished)} finished" if finished else ""),
            *_group_by_text(timed_out, _location),
            _log_tail(cause),
        ]
    else:
        cause, *others = sorted((status for status in statuses if status.failed), key=_cause_order)
        parts = [f"rank {cause.spec.index} of {len(statuses)} {cause.headline()}"]
        if cause.raised:
            summary = _clip(cause.raised.summary, _MAX_TEXT)
            exception = serialisation.unpack_exception(cause.raised.exception)
            parts.append(_clip(cause.raised.traceback.rstrip(), _MAX_TEXT))
        else:
            summary, exception = f"RankDied: {cause.headline()}", None
            parts += [_indent(stacks.show(cause.stack)), _log_tail(cause)]
        parts += _group_by_text(
            others, lambda status: " only lost a peer" if status.lost_peer else f" also {status.headline()}"
        )
    parts += _group_by_text(
        statuses,
        lambda status: (
            f":\n{_indent(_clip(status.diagnostics, _MAX_TEXT // 3))}" if status.diagnostics else ""
        ),
    )
    parts.append(f"logs: {log_file(cause.spec)}")
    message = _CONTROL.sub("", "\n".join(filter(None, parts)))
    return JobError(message, rank=cause.spec.index, exception=exception, summary=summary)


def server_death(folder: Path) -> JobError:
    summary = "the warm server died while the job ran"
    return JobError(
        f"{summary}, and its ranks with it. The machine may be out of memory. The next job gets a new "
        f"server.\nlogs: {folder}",
        summary=summary,
    )


def _cause_order(status: RankStatus) -> tuple[int, float, float]:
    """Deaths first, then errors, skips and lost peers; within each kind, the one that was noticed first."""
    if status.raised is None:
        return 0, status.noticed, 0
    return ("error", "skip", "lost peer").index(status.raised.kind), status.noticed, status.raised.when


def _location(status: RankStatus) -> str:
    if not (shown := stacks.show(status.stack)):
        return ": no Python stack; the process may be stopped, or stuck in the kernel"
    return f"{', stuck with the GIL held,' if status.dumped else ''} at:\n{_indent(shown)}"


def _group_by_text(statuses: Sequence[RankStatus], describe: Callable[[RankStatus], str]) -> Iterator[str]:
    """One paragraph for each set of ranks that have the same description."""
    groups: dict[str, list[RankStatus]] = {}
    for status in statuses:
        if text := describe(status):
            groups.setdefault(text, []).append(status)
    for text, group in list(groups.items())[:_MAX_GROUPS]:
        yield f"{_ranks(group)}{text}"
    if rest := [status for group in list(groups.values())[_MAX_GROUPS:] for status in group]:
        yield f"{_ranks(rest)}: left out"


def _ranks(statuses: Sequence[RankStatus]) -> str:
    """Such as "rank 1" or "ranks 0, 2-5"."""
    indices = sorted(status.spec.index for status in statuses)
    runs = [[index for _, index in run] for _, run in groupby(enumerate(indices), lambda at: at[1] - at[0])]
    listed = (f"{run[0]}-{run[-1]}" if len(run) > 2 else ", ".join(map(str, run)) for run in runs)
    return f"rank{'s' * (len(indices) > 1)} {', '.join(listed)}"


def _log_tail(status: RankStatus) -> str:
    with suppress(OSError), log_file(status.spec).open("rb") as log:
        if text := tail(log):
            return f"the log of rank {status.spec.index} ends:\n{_indent(text)}"
    return ""


def tail(log: IO[bytes]) -> str:
    """The last few lines of a log of any size and content."""
    size = os.fstat(log.fileno()).st_size
    text = os.pread(log.fileno(), _TAIL_BYTES, max(size - _TAIL_BYTES, 0)).decode(errors="replace")
    return "\n".join(_clip(line, _MAX_LINE) for line in text.rstrip().splitlines()[-_TAIL_LINES:])


def _clip(text: str, most: int) -> str:
    if len(text) <= most:
        return text
    return f"{text[: most // 2]} ... {len(text) - most:,} characters left out ... {text[-most // 2 :]}"


def _indent(text: str) -> str:
    return textwrap.indent(text, "  ")
