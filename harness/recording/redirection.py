"""Keeping what a script writes inside its job's scratch folder.

While `redirected_writes` is in force, Python's file calls and safetensors' writer go to a mirror of the file
system, and reads find what is there. Other native code goes around them.
"""

import builtins
import io
import os
import shutil
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from harness import changes
from harness.patching import replaced

_stat, _mkdir = os.stat, os.mkdir


@dataclass(frozen=True)
class _Mirror:
    root: str
    #: Folders that may be written to, each with a slash at its end.
    allowed: tuple[str, ...]

    def of(self, path: Any) -> Any:
        if not isinstance(path, str | os.PathLike):
            return path
        whole = os.fsdecode(os.path.abspath(path))  # noqa: PTH100 - `resolve` would call what is patched here
        return path if f"{whole}/".startswith(self.allowed) else self.root + whole

    def for_writing(self, path: Any) -> Any:
        if (target := self.of(path)) is not path:
            changes.note("override", "what the script writes goes to the job's scratch folder")
            for folder in reversed(Path(target).parents):
                with suppress(FileExistsError):
                    _mkdir(folder)
        return target

    def for_reading(self, path: Any) -> Any:
        """The mirror's file if it has one, and its folder only if there is no real one."""
        target = self.of(path)
        if target is not path and _exists(target) and not (_exists(path) and _exists(f"{target}/.")):
            return target
        return path


_in_force: list[_Mirror] = []


def destination(path: Path) -> Path:
    """Where a write to `path` goes now."""
    return Path(_in_force[-1].of(path)) if _in_force else path


@contextmanager
def redirected_writes(scratch: Path, *allowed: Path) -> Iterator[None]:
    mirror = _Mirror(
        f"{scratch}/written", tuple(f"{folder}/" for folder in (scratch, *allowed, "/dev", "/proc"))
    )
    real_open = builtins.open

    def opened(file: Any, mode: str = "r", *rest: Any, **named: Any) -> Any:
        place = mirror.for_writing if set(mode) & set("wax+") else mirror.for_reading
        # With an opener, `file` may not be the path that is opened.
        return real_open(file if named.get("opener") else place(file), mode, *rest, **named)

    with ExitStack() as patches:
        for owner in (builtins, io):
            patches.enter_context(replaced(owner, "open", opened))
        for owner, name, call in _other_calls(mirror):
            patches.enter_context(replaced(owner, name, call))
        patches.enter_context(replaced(tempfile, "tempdir", str(scratch)))
        _in_force.append(mirror)
        patches.callback(_in_force.pop)
        yield


def _other_calls(mirror: _Mirror) -> Iterator[tuple[Any, str, Callable[..., Any]]]:
    for name in ("stat", "lstat", "listdir", "scandir"):
        yield os, name, _mapped(getattr(os, name), mirror.for_reading, 0)
    for name in ("mkdir", "chmod", "utime"):
        yield os, name, _mapped(getattr(os, name), mirror.for_writing, 0)
    for name in ("rename", "replace"):
        yield os, name, _mapped(getattr(os, name), mirror.for_writing, 0, 1)
    # What is only in the real folder stays there.
    for owner, name in ((os, "remove"), (os, "unlink"), (os, "rmdir"), (shutil, "rmtree")):
        yield owner, name, _deleting(getattr(owner, name), mirror)
    for name in ("safetensors.numpy", "safetensors.paddle"):
        if writer := getattr(sys.modules.get(name), "serialize_file", None):
            yield sys.modules[name], "serialize_file", _mapped(writer, mirror.for_writing, 1)


def _mapped(call: Callable[..., Any], place: Callable[[Any], Any], *paths: int) -> Callable[..., Any]:
    """`paths` are the positions of the arguments to redirect."""

    def redirected(*given: Any, **named: Any) -> Any:
        if any(value is not None for key, value in named.items() if key.endswith("dir_fd")):
            return call(*given, **named)
        return call(*(place(value) if at in paths else value for at, value in enumerate(given)), **named)

    return redirected


def _deleting(call: Callable[..., Any], mirror: _Mirror) -> Callable[..., Any]:
    def delete(path: Any, *rest: Any, **named: Any) -> None:
        target = path if named.get("dir_fd") is not None else mirror.of(path)
        if target is path or _exists(target) or not _exists(path):
            call(target, *rest, **named)

    return delete


def _exists(path: Any) -> bool:
    with suppress(OSError, ValueError):
        return bool(_stat(path))
    return False
