"""Codecov's path patterns, which are neither fnmatch nor gitignore.

There are three kinds. A glob has to match the whole path, and a regular expression its start. A prefix is
matched as a regular expression too, so ``pkg/v[12]`` and ``pkg/(a|b)/`` both choose between two folders.
"""

from __future__ import annotations

import re
from collections.abc import Iterable
from dataclasses import dataclass

_WILDCARD = re.compile(r"(\*\*+|\*|\?|\[[^]]+\])")
_MEANING = {"*": "[^/]*", "?": "."}


@dataclass(frozen=True)
class Paths:
    """A list of patterns. A leading ``!`` negates and wins; with no other pattern, the rest matches."""

    wanted: tuple[re.Pattern[str], ...] = ()
    refused: tuple[re.Pattern[str], ...] = ()

    @classmethod
    def of(cls, patterns: Iterable[str]) -> Paths:
        texts = list(patterns)
        return cls(
            tuple(_compile(text) for text in texts if not text.startswith("!")),
            tuple(_compile(text[1:]) for text in texts if text.startswith("!")),
        )

    def __contains__(self, path: str) -> bool:
        if any(pattern.match(path) for pattern in self.refused):
            return False
        return not self.wanted or any(pattern.match(path) for pattern in self.wanted)


@dataclass(frozen=True)
class Fix:
    """``before::after`` replaces the start of a report's path."""

    before: re.Pattern[str]
    after: str

    @classmethod
    def of(cls, text: str) -> Fix:
        before, _, after = text.partition("::")
        return cls(re.compile("/?" + _expression(before.lstrip("/"))), after)

    def __call__(self, path: str) -> str | None:
        match = self.before.match(path)
        return f"{self.after.rstrip('/')}/{path[match.end() :].lstrip('/')}".lstrip("/") if match else None


def _compile(text: str) -> re.Pattern[str]:
    text = text.removeprefix("./")
    is_glob = not _is_regex(text) and _WILDCARD.search(text)
    return re.compile(_expression(text) + (r"\Z" if is_glob else ""), re.DOTALL)


def _is_regex(text: str) -> bool:
    """A star makes a glob, unless the pattern has ``.*`` or ``]*`` and neither ``**`` nor ``/*``."""
    if "*" in text and (re.search(r"[*/]\*", text) or not re.search(r"[].]\*", text)):
        return False
    try:
        re.compile(text)
    except re.error:
        return False
    return True


def _expression(text: str) -> str:
    if _is_regex(text):
        return text
    parts = _WILDCARD.split(text)
    parts[::2] = map(re.escape, parts[::2])
    parts[1::2] = (
        wildcard.replace("[!", "[^", 1) if wildcard.startswith("[") else _MEANING.get(wildcard, ".*")
        for wildcard in parts[1::2]
    )
    return "".join(parts)
