"""Find the checkout's file behind each name in a report, which may come from another machine."""

import os
import posixpath
import re
from collections.abc import Collection, Iterable, Sequence
from pathlib import Path

from harness.coverage.patch.patterns import Fix
from harness.errors import HarnessError

_INSTALLED = re.compile(r".*/(?:site|dist)-packages/")


class Resolver:
    """Resolves names against the `files` of one commit."""

    def __init__(self, root: Path, files: Collection[str], fixes: Sequence[Fix]) -> None:
        self.inside, self.files, self.fixes = f"{root}/", files, fixes
        self.by_ending: dict[str, list[str]] = {}
        for path in files:
            parts = path.split("/")
            for start in range(1, len(parts)):
                self.by_ending.setdefault("/".join(parts[start:]), []).append(path)

    def resolve(
        self, report: Path, names: Iterable[str], sources: Sequence[str] = ()
    ) -> dict[str, tuple[str, str]]:
        """For each name that is a file here: its path, and where the report says that it was measured."""
        found = {name: self._candidates(name, sources) for name in names}
        # A file that is missing here must not match one of the same name higher up: under /ci/repo/,
        # /ci/repo/pkg/utils.py is not utils.py.
        roots = {root for candidates in found.values() for _, _, root in candidates if root}
        nested = {
            root
            for root in roots
            if any(root[: slash.end()] in roots for slash in re.finditer("/(?=.)", root))
        }
        resolved = {}
        for name, candidates in found.items():
            origins = {path: origin for path, origin, root in candidates if root not in nested}
            if len(origins) > 1:
                raise HarnessError(
                    f"{name} in {report} could be {' or '.join(sorted(origins)[:3])}: measure with "
                    "`source_pkgs` instead of several `source` folders, or add `fixes` to codecov.yml"
                )
            if origins:
                resolved[name] = origins.popitem()
        return resolved

    def _candidates(self, name: str, sources: Sequence[str]) -> list[tuple[str, str, str]]:
        """Each is a path, its origin, and the checkout's root on the other machine, if that was inferred."""
        name = _normal(name)
        origins = [_normal(posixpath.join(_normal(source), name)) for source in sources] or [name]
        for fix in self.fixes:
            for origin in (name, *origins):
                if (fixed := fix(origin)) and fixed in self.files:
                    return [(fixed, origin, "")]
        candidates = [(path, origin, root) for origin in origins for path, root in self._places(origin)]
        if candidates or any(
            origin.startswith(self.inside) or _INSTALLED.match(origin) for origin in origins
        ):
            return candidates
        return [(path, name, "") for path in self._ending_in(name)]

    def _places(self, origin: str) -> list[tuple[str, str]]:
        if (path := origin.removeprefix(self.inside)) in self.files:
            return [(path, "")]
        if installed := _INSTALLED.match(origin):
            return [(path, "") for path in self._ending_in(origin[installed.end() :])]
        if origin.startswith(self.inside):
            return []
        for slash in re.finditer("/", origin):
            if origin[slash.end() :] in self.files:
                return [(origin[slash.end() :], origin[: slash.end()])]
        return []

    def _ending_in(self, name: str) -> list[str]:
        return [name] if name in self.files else self.by_ending.get(name, [])


def _normal(name: str) -> str:
    """Spelled as the file system spells it, which is not UTF-8 in every locale."""
    return posixpath.normpath(os.fsdecode(name.encode(errors="surrogateescape")).replace("\\", "/"))
