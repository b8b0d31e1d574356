"""What the harness, or a case, changed about the code under test. Reports list it with the case.

A rank's process runs one job, so the list belongs to the process and any patch can add to it.
"""

from typing import Literal

#: A setting that was overridden, a workaround for an upstream bug, or a kernel that was stood in for.
Kind = Literal["override", "workaround", "stand-in"]

_noted: dict[str, None] = {}


def note(kind: Kind, text: str) -> None:
    """Call it when the change takes effect, as in ``note("override", "max_steps=2 (was 10000)")``."""
    _noted[f"{kind}: {text}"] = None


def noted() -> list[str]:
    return list(_noted)
