"""A git checkout, and the lines in which it differs from where it left its base."""

from __future__ import annotations

import codecs
import os
import re
import subprocess
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from pathlib import Path

from harness.errors import HarnessError

_FETCH = "run `git fetch --unshallow`, or give actions/checkout `fetch-depth: 0`"
_HUNK = re.compile(rb"@@ -(\d+)(?:,(\d+))? \+(\d+)(?:,(\d+))? @@")


@dataclass(frozen=True)
class Change:
    """One changed file. A new file has no `old_path`, and a deleted one no `path`."""

    old_path: str | None
    path: str | None
    removed: frozenset[int]
    added: frozenset[int]


@dataclass(frozen=True)
class Checkout:
    root: Path
    head: str
    #: The files on disk that git tracks or would track.
    files: frozenset[str]

    @classmethod
    def around(cls, folder: Path) -> Checkout:
        root = Path(_line(folder, "rev-parse", "--show-toplevel"))
        listed = _names(root, "ls-files", "-z", "--cached", "--others", "--exclude-standard")
        files = listed - _names(root, "ls-files", "-z", "--deleted")
        return cls(root, _line(root, "rev-parse", "--verify", "HEAD"), files)

    def merge_base(self, base: str) -> str:
        """The commit at which this checkout left `base`."""
        shallow = _line(self.root, "rev-parse", "--is-shallow-repository") == "true"
        tip = self._try("rev-parse", "--verify", "--quiet", "--end-of-options", f"{base}^{{commit}}")
        if not tip:
            also = f". This clone is shallow as well: {_FETCH}" if shallow else ""
            raise HarnessError(
                f"the base {base!r} is no commit in {self.root}: "
                f"check the name, or fetch it with `git fetch origin BRANCH`{also}"
            )
        fork = self._try("merge-base", tip, self.head)
        # A cut history can hide the true fork, unless the base itself is an ancestor.
        if shallow and fork != tip:
            raise HarnessError(f"this shallow clone does not show where HEAD left {base}: {_FETCH}")
        if not fork:
            raise HarnessError(
                f"HEAD and {base} share no history: give --base the branch that you merge into"
            )
        return fork

    def changes(self, commit: str, suffixes: Collection[str]) -> list[Change]:
        """From `commit` to the files on disk, which are what coverage measures, committed or not."""
        kinds = ["--", *(f"*{suffix}" for suffix in sorted(suffixes))]
        # diff-index is plumbing, so git's settings for prefixes, colours and algorithms do not reach it.
        options = ["--patch", "--unified=0", "--find-renames", "-l0", "--text", "--indent-heuristic"]
        changes = list(parse_diff(_git(self.root, "diff-index", *options, commit, *kinds)))
        for path in sorted(_names(self.root, "ls-files", "-z", "--others", "--exclude-standard", *kinds)):
            if (self.root / path).is_file():
                length = len((self.root / path).read_bytes().splitlines())
                changes.append(Change(None, path, frozenset(), frozenset(range(1, length + 1))))
        return changes

    def first_commits(self) -> str:
        """What every clone of a project has in common."""
        return _line(self.root, "rev-list", "--first-parent", "--max-parents=0", self.head)

    def files_at(self, commit: str) -> frozenset[str]:
        return _names(self.root, "ls-tree", "-r", "-z", "--name-only", commit)

    def export(self, commit: str, paths: Collection[str], folder: Path) -> None:
        """Write these files, as they were at `commit`, into `folder`."""
        index = str(folder / ".index")
        _git(self.root, "read-tree", commit, GIT_INDEX_FILE=index)
        names = b"".join(os.fsencode(path) + b"\0" for path in paths)
        _git(
            self.root,
            "checkout-index",
            f"--prefix={folder}/",
            "-z",
            "--stdin",
            stdin=names,
            GIT_INDEX_FILE=index,
        )

    def text_at(self, commit: str, path: str) -> bytes:
        return _git(self.root, "cat-file", "blob", f"{commit}:{path}")

    def differing(self, commit: str) -> frozenset[str]:
        """The tracked files, of any type, that are not as they were at `commit`."""
        return _names(self.root, "diff", "--name-only", "--no-renames", "--no-relative", "-z", commit, "--")

    def untracked(self) -> frozenset[str]:
        return _names(self.root, "ls-files", "-z", "--others", "--exclude-standard")

    def trailers(self, since: str, key: str) -> list[tuple[str, str]]:
        """The commit and the value of each such trailer in the commits after `since`, newest first."""
        form = f"--format=%(trailers:key={key},valueonly,unfold)"
        found, commit = [], ""
        for line in _line(self.root, "rev-list", "--topo-order", form, f"{since}..{self.head}").splitlines():
            if re.fullmatch(r"commit [0-9a-f]{40,}", line):
                commit = line.removeprefix("commit ")
            elif line:
                found.append((commit, line))
        return found

    def commits_between(self, old: str, new: str) -> int:
        """How far `old` is behind `new`; 0 when git does not know `old`."""
        return int(self._try("rev-list", "--count", "--end-of-options", f"{old}..{new}") or 0)

    def _try(self, *arguments: str) -> str:
        try:
            return _line(self.root, *arguments)
        except HarnessError:
            return ""


def parse_diff(diff: bytes) -> Iterator[Change]:
    """Read a diff without context. Its source lines all start with + or -, so none can pass for a header."""
    for section in re.split(rb"^diff --git ", diff, flags=re.MULTILINE)[1:]:
        header, _, _ = section.partition(b"\n@@ ")
        names = re.search(rb"^--- (.*)\n\+\+\+ (.*)", header, flags=re.MULTILINE)
        if not names:
            continue
        removed: set[int] = set()
        added: set[int] = set()
        for line in section.split(b"\n"):
            if hunk := _HUNK.match(line):
                old, old_count, new, new_count = map(int, hunk.groups(b"1"))
                removed.update(range(old, old + old_count))
                added.update(range(new, new + new_count))
        yield Change(_path(names[1]), _path(names[2]), frozenset(removed), frozenset(added))


def _path(name: bytes) -> str | None:
    name = name.removesuffix(b"\t")
    if name == b"/dev/null":
        return None
    if name.startswith(b'"'):
        name = codecs.decode(name[1:-1], "unicode_escape").encode("latin-1")
    return os.fsdecode(name[2:])


def _git(folder: Path, *arguments: str, stdin: bytes = b"", **variables: str) -> bytes:
    # These variables would outrank our options.
    inherited = {k: v for k, v in os.environ.items() if k != "GIT_DIFF_OPTS" and not k.endswith("_PATHSPECS")}
    done = subprocess.run(
        ["git", *arguments], cwd=folder, env=inherited | variables, input=stdin, capture_output=True
    )
    if done.returncode:
        raise HarnessError(
            f"`git {arguments[0]}` failed in {folder}: {os.fsdecode(done.stderr).strip()}. "
            "Run this inside a git checkout that has a commit"
        )
    return done.stdout


def _line(folder: Path, *arguments: str) -> str:
    return os.fsdecode(_git(folder, *arguments)).removesuffix("\n")


def _names(folder: Path, *arguments: str) -> frozenset[str]:
    return frozenset(os.fsdecode(_git(folder, *arguments)).split("\0")[:-1])
