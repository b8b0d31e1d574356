"""All that a pass may have depended on. ``--failed`` keeps a pass only while none of it has changed."""

import hashlib
import os
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from importlib.metadata import distributions
from pathlib import Path

from harness.coverage.patch.checkout import Checkout
from harness.results import FILE_NAME

#: Folders that running the tests writes to, by their name or by a file that marks them.
GENERATED = {".git", "__pycache__", ".hypothesis", ".multigpu", ".pytest_cache"}
_MARKS_OF_GENERATED = ("pyvenv.cfg", "conda-meta", "CACHEDIR.TAG")
#: A larger file is known by its size and its time, since a checkout may hold data sets.
_MAX_HASHED_BYTES = 1 << 20


def take_snapshot(checkout: Checkout, outputs: Collection[Path], options: Sequence[str]) -> dict[str, str]:
    """A digest for each edited, untracked or ignored file, except the gate's own `outputs`."""
    edited = checkout.differing(checkout.head)
    committed = checkout.files - checkout.untracked() - edited
    paths = set(_files(checkout.root, {output.resolve() for output in outputs})) - committed
    return {
        **{path: _digest(checkout.root / path) for path in sorted(paths | edited)},
        "the list of installed packages": installed_packages(),
        "a multigpu option": " ".join(options),
    }


def installed_packages() -> str:
    """A digest of their versions and native libraries. Paddle's nightly builds all have one version."""
    lines = set()
    for package in distributions():
        # `package.version` parses the whole description, which is slow.
        head = (package.read_text("METADATA") or package.read_text("PKG-INFO") or "").partition("\n\n")[0]
        lines.add(" ".join(re.findall(r"(?m)^(?:Name|Version): .*", head)))
        lines.update(
            line
            for line in (package.read_text("RECORD") or "").splitlines()
            if ".so" in line and ".py" not in line
        )
    return hashlib.sha256(ascii(sorted(lines)).encode()).hexdigest()[:16]


def data_places(checkout: Checkout, outputs: Collection[Path]) -> tuple[str, ...]:
    """The folders that hold a file which is not Python, and the links that lead elsewhere."""
    places = set()
    for path in _files(checkout.root, {output.resolve() for output in outputs}):
        if not path.endswith(".py") and (file := checkout.root / path).exists():
            places.add(str(file if file.is_symlink() else file.parent))
    return tuple(sorted(places))


def first_change(before: Mapping[str, str], after: Mapping[str, str]) -> str | None:
    return min((name for name, _ in before.items() ^ after.items()), default=None)


def _files(root: Path, outputs: Collection[Path]) -> Iterator[str]:
    def is_generated(folder: Path) -> bool:
        is_report = (folder / FILE_NAME).exists() and (folder / "report.html").exists()
        marked = any((folder / mark).exists() for mark in _MARKS_OF_GENERATED)
        return folder.name in GENERATED or folder in outputs or is_report or marked

    for parent, folders, names in os.walk(root):
        names += [name for name in folders if Path(parent, name).is_symlink()]
        folders[:] = [name for name in folders if not is_generated(Path(parent, name))]
        files = (Path(parent, name) for name in names if name != ".git")
        yield from (str(file.relative_to(root)) for file in files if file not in outputs)


def _digest(file: Path) -> str:
    try:
        status = file.stat()
        if not file.is_file() or status.st_size > _MAX_HASHED_BYTES:
            return f"{status.st_size} {status.st_mtime_ns}"
        return hashlib.sha256(file.read_bytes()).hexdigest()[:16]
    except OSError as error:
        return type(error).__name__
