"""The upstream bugs that a user's job can meet, as docs/upstream-bugs.md lists them, and how each shows."""

import re
from collections.abc import Iterable

from harness.errors import HarnessError
from harness.upstream import models, preference, training, whole_run

_ALL = models.BUGS | preference.BUGS | training.BUGS | whole_run.BUGS
BUGS = {name: _ALL[name] for name in sorted(_ALL, key=lambda name: int(name[1:]))}


def as_workarounds(ids: str | Iterable[str]) -> tuple[str, ...]:
    """Check the ids that a test asks for. Text may hold several, as ``"B1, B36"`` does."""
    words = re.findall(r"[^\s,]+", ids) if isinstance(ids, str) else list(ids)
    known = [name for name, bug in BUGS.items() if bug.workaround]
    if unknown := [word for word in words if str(word).upper() not in known]:
        raise HarnessError(f"there is no workaround {unknown[0]!r}: choose from {', '.join(known)}")
    return tuple(name for name in known if name in map(str.upper, words))


def with_symptom(failure: str) -> list[str]:
    return [name for name, bug in BUGS.items() if re.search(bug.symptom, failure, re.DOTALL)]
