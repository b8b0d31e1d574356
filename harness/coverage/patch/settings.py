"""Read ``codecov.yml``. A setting that could change the verdict is honoured, or refused by name."""

from __future__ import annotations

import decimal
import difflib
import re
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, replace
from decimal import Decimal
from pathlib import Path
from typing import Any, Literal, TypeVar

import yaml

from harness.coverage.patch.patterns import Fix, Paths
from harness.errors import HarnessError

T = TypeVar("T")
Kind = Literal["project", "patch"]

_KINDS: tuple[Kind, ...] = ("project", "patch")
_FOLDERS = ("", ".github", "dev")
_NAMES = ("codecov.yml", ".codecov.yml", "codecov.yaml", ".codecov.yaml")
_ROUNDING = {"down": decimal.ROUND_FLOOR, "up": decimal.ROUND_CEILING, "nearest": decimal.ROUND_HALF_EVEN}
_IF_NOT_FOUND = {"success": True, "failure": False, "error": False}
_MAX_FILE_SIZE = 1 << 20

# The keys that Codecov knows. Those that this module never reads have no bearing on a verdict.
_TOP_KEYS = (
    "ai_pr_review beta_groups bundle_analysis cli codecov comment component_management coverage fixes "
    "flag_management flags github_checks ignore parsers profiling slack_app test_analytics"
)
_COVERAGE_KEYS = "fixes ignore notify precision range round status"
_STATUSES_KEYS = "changes default_rules no_upload_behavior patch project"
_STATUS_KEYS = (
    "base branches enabled flag_coverage_not_uploaded_behavior flags if_ci_failed if_no_uploads if_not_found "
    "informational only_pulls paths removed_code_behavior target threshold"
)
_COMPONENT_KEYS = "component_id flag_regexes name paths statuses"

_NO_FLAGS = "flags belong to uploads, which an offline verdict does not see; select by `paths` instead"
_NO_HISTORY = "it needs Codecov's stored history; pass every job's report instead"


@dataclass(frozen=True)
class Rule:
    """One status. A `target` of None is ``auto``: the base's project coverage."""

    kind: Kind
    name: str
    target: Decimal | None = None
    threshold: Decimal = Decimal(0)
    paths: Paths = Paths()  # noqa: RUF009
    informational: bool = False
    passes_without_base: bool = True
    adjust_base: bool = True


@dataclass(frozen=True)
class Settings:
    rules: tuple[Rule, ...] = (Rule("project", "project"), Rule("patch", "patch"))
    ignore: Paths | None = None
    fixes: tuple[Fix, ...] = ()
    precision: int = 2
    rounding: str = decimal.ROUND_FLOOR
    partials_as_hits: bool = False
    comment: bool = True
    annotations: bool = True

    def ignores(self, path: str) -> bool:
        return self.ignore is not None and path in self.ignore

    def show(self, percent: Decimal) -> str:
        return f"{percent.quantize(Decimal(1).scaleb(-self.precision), self.rounding):f}"


def load_settings(root: Path, file: Path | None = None) -> Settings:
    """Read `file`, or the checkout's own file. Without either, Codecov's defaults apply."""
    places = (root / folder / name for folder in _FOLDERS for name in _NAMES)
    file = file or next(filter(Path.is_file, places), None)
    if file is None:
        return Settings()
    if file.stat().st_size > _MAX_FILE_SIZE:
        raise HarnessError(f"{file} is over 1 MiB, so it is no codecov.yml")
    try:
        return parse_settings(yaml.safe_load(file.read_bytes()))
    except (yaml.YAMLError, RecursionError) as error:
        raise HarnessError(f"{file} is not valid YAML, or not saved as UTF-8: {error}") from None
    except HarnessError as error:
        raise HarnessError(f"{file}: {error}") from None


def parse_settings(document: object) -> Settings:
    top = _Node(document).having(_TOP_KEYS)
    coverage = top["coverage"].having(_COVERAGE_KEYS)
    _refuse_what_needs_the_service(top)
    ignore = [*top["ignore"].items(), *coverage["ignore"].items()]
    checks = top["github_checks"]
    return Settings(
        rules=(*_status_rules(coverage["status"]), *_component_rules(top["component_management"])),
        ignore=_paths(ignore) if ignore else None,
        fixes=tuple(_fix(node) for node in [*top["fixes"].items(), *coverage["fixes"].items()]),
        precision=coverage["precision"].choice({str(digits): digits for digits in range(6)}, 2),
        rounding=coverage["round"].choice(_ROUNDING, decimal.ROUND_FLOOR),
        partials_as_hits=top["parsers"]["cobertura"]["partials_as_hits"].switch(False),
        comment=not top["comment"].is_off,
        annotations=not checks.is_off and checks["annotations"].switch(True),
    )


@dataclass(frozen=True)
class _Node:
    """A value in the file, and the dotted name by which messages know it."""

    value: Any
    name: str = ""

    def fault(self, text: str) -> HarnessError:
        return HarnessError(f"`{self.name}` {text}" if self.name else f"the file {text}")

    @property
    def is_off(self) -> bool:
        return self.value is False or self.text in ("off", "false", "no")

    @property
    def text(self) -> str:
        return "" if isinstance(self.value, list | dict) else str(self.value).strip().lower()

    def keys(self) -> Collection[Any]:
        if isinstance(self.value, dict):
            return self.value.keys()
        if self.value is None or self.is_off or self.text in ("on", "true", "yes"):
            return ()
        raise self.fault("must hold `name: value` settings; check its indentation")

    def __getitem__(self, key: Any) -> _Node:
        value = self.value[key] if key in self.keys() else None
        return _Node(value, f"{self.name}.{key}".lstrip("."))

    def having(self, known: str) -> _Node:
        for key in self.keys():
            if key not in known.split():
                near = difflib.get_close_matches(str(key).lower(), known.split(), n=1)
                hint = f"did you mean `{near[0]}`?" if near else "check its spelling and indentation"
                raise self[key].fault(f"is no Codecov setting: {hint}")
        return self

    def items(self) -> list[_Node]:
        if not isinstance(self.value, list):
            return [] if self.value is None else [self]
        return [_Node(value, f"{self.name}[{index}]") for index, value in enumerate(self.value)]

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

    def refuse(self, reason: str) -> None:
        if self.value and not self.is_off:
            raise self.fault(f"would change the verdict, and cannot be honoured here: {reason}")


def _refuse_what_needs_the_service(top: _Node) -> None:
    top["codecov"]["strict_yaml_branch"].refuse("pass that branch's file with --config, without this key")
    top["codecov"]["disable_default_path_fixes"].refuse("paths are always matched against the checkout")
    top["parsers"]["cobertura"]["handle_missing_conditions"].refuse("remove it")
    flags, management = top["flags"], top["flag_management"]
    names = flags.keys()
    for flag in [
        *(flags[name] for name in names),
        management["default_rules"],
        *management["individual_flags"].items(),
    ]:
        flag["carryforward"].refuse(_NO_HISTORY)
        flag["statuses"].refuse(_NO_FLAGS)
        if flag["joined"].is_off:
            raise flag["joined"].fault(f"cannot be honoured here: {_NO_FLAGS}")


def _status_rules(statuses: _Node) -> Iterator[Rule]:
    if statuses.having(_STATUSES_KEYS).is_off:
        return
    for status in _named(statuses["changes"]).values() if statuses["changes"].value else ():
        _Node(True, status.name).refuse("indirect changes are not judged; set `changes: off`")
    for kind in _KINDS:
        for name, status in _named(statuses[kind]).items():
            yield _rule(kind, kind if name == "default" else f"{kind}/{name}", status.having(_STATUS_KEYS))


def _named(group: _Node) -> dict[str, _Node]:
    """The statuses of one kind that are switched on."""
    names = group.keys()
    for name in names:
        if name in _STATUS_KEYS.split() and not isinstance(group[name].value, dict):
            raise group[name].fault("stands where a status's name belongs: indent it under `default:`")
    statuses = {str(name): group[name] for name in names} or {"default": group}
    return {name: node for name, node in statuses.items() if not node.is_off and node["enabled"].switch(True)}


def _component_rules(management: _Node) -> Iterator[Rule]:
    defaults = management.having("default_rules individual_components")["default_rules"].having(
        _COMPONENT_KEYS
    )
    for component in management["individual_components"].items():
        component.having(_COMPONENT_KEYS)
        paths, statuses, flags = (
            (defaults if component[key].value is None else component)[key]
            for key in ("paths", "statuses", "flag_regexes")
        )
        title = component["name"].value or component["component_id"].value
        if not isinstance(title, str | int):
            raise component.fault("needs a `component_id`")
        for status in statuses.items():
            flags.refuse(_NO_FLAGS)
            status.having(f"{_STATUS_KEYS} name_prefix type")
            kind = status["type"].choice({kind: kind for kind in _KINDS}, None)
            if kind is None:
                raise status.fault("needs a `type`: project or patch")
            if status["enabled"].switch(True):
                rule = _rule(kind, f"{kind}/{status['name_prefix'].value or ''}{title}", status)
                yield replace(rule, paths=_paths(paths.items()))


def _rule(kind: Kind, name: str, status: _Node) -> Rule:
    status["flags"].refuse(_NO_FLAGS)
    status["branches"].refuse("remove it, and choose the branches in the workflow's `on:`")
    target, threshold, removed = status["target"], status["threshold"], status["removed_code_behavior"]
    if removed.text != "adjust_base":
        removed.refuse("use `adjust_base` or `off`")
    return Rule(
        kind,
        name,
        target=None if target.value is None or target.text == "auto" else target.percent(),
        threshold=Decimal(0) if threshold.value is None else threshold.percent(),
        paths=_paths(status["paths"].items()),
        informational=status["informational"].switch(False),
        passes_without_base=status["if_not_found"].choice(_IF_NOT_FOUND, True),
        adjust_base=not removed.is_off,
    )


def _paths(nodes: list[_Node]) -> Paths:
    each = [node.pattern(lambda text: Paths.of([text])) for node in nodes]
    return Paths(sum((paths.wanted for paths in each), ()), sum((paths.refused for paths in each), ()))


def _fix(node: _Node) -> Fix:
    if "::" not in node.text:
        raise node.fault('must read "before/::after/", in quotes')
    return node.pattern(Fix.of)
