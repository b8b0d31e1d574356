"""Waivers: commit trailers that let changed parallel code merge uncompared, for a stated reason."""

from __future__ import annotations

import shlex
from dataclasses import dataclass
from fnmatch import fnmatchcase

from harness.coverage.parallel.statements import Statement

TRAILER = "Multigpu-Waive"
_PLACEHOLDER = "REASON"


@dataclass(frozen=True)
class Waiver:
    commit: str
    #: A file, ``file::Class`` or ``file::function``, with shell wildcards.
    pattern: str
    reason: str

    @classmethod
    def read(cls, commit: str, value: str) -> Waiver:
        pattern, _, reason = value.strip().replace("\t", " ").partition(" ")
        has_words = any(map(str.isalpha, reason)) and reason.strip() != _PLACEHOLDER
        return cls(commit, pattern.rstrip(":,"), reason.strip(" -") if has_words else "")

    def names(self, statement: Statement) -> bool:
        path, owner = statement.path, statement.owner
        spellings = (path, f"{path}::{owner}", f"{path}::{owner.partition('.')[0]}")
        return any(name == self.pattern or fnmatchcase(name, self.pattern) for name in spellings)


def waiver_command(path: str, owner: str) -> str:
    trailer = f"{TRAILER}: {path.replace(' ', '?')}::{owner} {_PLACEHOLDER}"
    return shlex.join(["git", "commit", "--allow-empty", "-m", "Waive a comparison", "-m", trailer])
