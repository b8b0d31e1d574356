"""The YAML of ``codecov.yml``, as values that know their own name for a message."""

from __future__ import annotations

import difflib
import re
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from decimal import Decimal
from typing import Any, TypeVar

import yaml

from harness.errors import HarnessError

T = TypeVar("T")

#: A misspelling of one of these, or one in the wrong place, would lose a setting that the verdict needs.
_DECISIVE = (
    "coverage",
    "status",
    "patch",
    "project",
    "target",
    "threshold",
    "informational",
    "paths",
    "ignore",
)


class _Loader(yaml.SafeLoader):
    def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
        node = super().compose_mapping_node(anchor)
        lines: dict[str, int] = {}
        for key in (key for key, _ in node.value if isinstance(key, yaml.ScalarNode) and key.value != "<<"):
            line = key.start_mark.line + 1
            if key.value in lines:
                raise HarnessError(
                    f"`{key.value}` is on line {lines[key.value]} and again on line {line}: keep one"
                )
            lines[key.value] = line
        return node

    def construct_negation(self, name: str, node: yaml.Node) -> str:
        """Codecov writes "not this" as ``!name``, which YAML takes for a tag."""
        if node.value != "":
            raise HarnessError(
                f"line {node.start_mark.line + 1} has the YAML tag !{name}: put the text in quotes"
            )
        return f"!{name}"


_Loader.add_multi_constructor("!", _Loader.construct_negation)


def load_yaml(text: bytes) -> object:
    try:
        return yaml.load(text, _Loader)
    except (yaml.YAMLError, RecursionError, ValueError) as error:
        raise HarnessError(f"it is not valid YAML, or not saved as UTF-8: {error}") from None


@dataclass(frozen=True)
class Setting:
    """A value in the file, and the dotted name by which messages know it."""

    value: Any
    name: str = ""
    #: What was not followed as Codecov would. All settings of one file share the list.
    notes: list[str] = field(default_factory=list)

    def fault(self, text: str) -> HarnessError:
        return HarnessError(f"`{self.name}` {text}" if self.name else f"the file {text}")

    def note(self, text: str) -> None:
        self.notes.append(f"codecov.yml: `{self.name}` {text}")

    @property
    def is_off(self) -> bool:
        return self.value is False or self.text in ("off", "false", "no")

    @property
    def is_set(self) -> bool:
        return bool(self.value) and not self.is_off

    @property
    def text(self) -> str:
        return "" if isinstance(self.value, list | dict) else str(self.value).strip().lower()

    def keys(self) -> Collection[Any]:
        if isinstance(self.value, dict):
            return self.value.keys()
        if self.value is None or self.is_off or self.text in ("on", "true", "yes"):
            return ()
        raise self.fault("must hold `name: value` settings; check its indentation")

    def __getitem__(self, key: Any) -> Setting:
        value = self.value[key] if key in self.keys() else None
        return Setting(value, f"{self.name}.{key}".lstrip("."), self.notes)

    def having(self, known: str) -> Setting:
        """Note each key that is not among the `known` words, unless the verdict would miss it."""
        for key in self.keys():
            if key in known.split():
                continue
            near = difflib.get_close_matches(str(key).lower(), [*known.split(), *_DECISIVE], 1, 0.75)
            if near and near[0] in known.split():
                raise self[key].fault(f"is no Codecov setting: did you mean `{near[0]}`?")
            if near or _holds_decisive(self[key].value):
                raise self[key].fault(
                    "is no Codecov setting in this place: check its spelling and indentation"
                )
            self[key].note("is no Codecov setting, and is left out")
        return self

    def items(self) -> list[Setting]:
        if not isinstance(self.value, list):
            return [] if self.value is None else [self]
        listed = enumerate(self.value)
        return [Setting(item, f"{self.name}[{n}]", self.notes) for n, item in listed if item is not None]

    def choice(self, meanings: Mapping[str, T], default: T) -> T:
        if self.value is not None and self.text not in meanings:
            raise self.fault(f"is {self.text or 'a list or table'}; use one of {', '.join(meanings)}")
        return default if self.value is None else meanings[self.text]

    def switch(self, default: bool) -> bool:
        return not self.is_off and self.choice(
            {"true": True, "yes": True, "on": True, "false": False}, default
        )

    def percent(self) -> Decimal:
        number = re.fullmatch(r"(\d+\.?\d*|\.\d+)\s*%?", self.text)
        if not number or Decimal(number[1]) > 100:
            raise self.fault(
                f"is {self.text or 'a list or table'}; write a number from 0 to 100, such as 80%"
            )
        return Decimal(number[1])

    def pattern(self, build: Callable[[str], T]) -> T:
        if not isinstance(self.value, str) or not self.value.strip():
            raise self.fault("must be a path pattern, in quotes")
        try:
            return build(self.value.strip())
        except re.error as error:
            raise self.fault(f"is no valid pattern: {error}") from None


def _holds_decisive(value: object) -> bool:
    return isinstance(value, dict) and any(key in _DECISIVE for key in value)
