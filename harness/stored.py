"""Frozen dataclasses as versioned JSON files, written whole or not at all."""

import json
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TypeVar

import msgspec

from harness.errors import HarnessError

T = TypeVar("T")


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """A draft that takes the file's place in one step, so that no reader sees half of it."""
    draft = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}")
    try:
        yield draft
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    with replacing(path) as draft:
        draft.write_text(text, encoding="utf-8", errors="backslashreplace")


def dumps(value: object) -> str:
    return json.dumps(value, default=vars)


def write(path: Path, value: object, format_name: str, version: int) -> None:
    write_text(path, dumps({"format": format_name, "version": version, **vars(value)}) + "\n")


def read(path: Path, kind: type[T], format_name: str, version: int) -> T:
    """Read what `write` wrote, or say why the file is something else."""
    try:
        data = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise HarnessError(f"{path} is cut short or is not JSON: {error}") from None
    if not isinstance(data, dict) or data.get("format") != format_name:
        raise HarnessError(f"{path} is not a {format_name} file: something else wrote it")
    if data.get("version") != version:
        raise HarnessError(
            f"{path} has format version {data.get('version')!r}, and this release reads version {version}: "
            "use the release that wrote it, or write it again"
        )
    try:
        return msgspec.convert(data, kind)
    except msgspec.ValidationError as error:
        raise HarnessError(f"{path} is damaged: {error}") from None
