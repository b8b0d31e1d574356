"""The statuses that ``codecov.yml`` asks for."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from decimal import Decimal
from typing import Literal

from harness.coverage.patch.patterns import Paths
from harness.coverage.patch.yaml_file import Setting

Kind = Literal["project", "patch"]

_KINDS: tuple[Kind, ...] = ("project", "patch")
_IF_NOT_FOUND = {"success": True, "failure": False, "error": False}
_REMOVED_CODE = {
    name: name == "adjust_base" for name in ("adjust_base", "removals_only", "fully_covered_patch")
}
_STATUSES_KEYS = "changes default_rules no_upload_behavior patch project"
_STATUS_KEYS = (
    "base branches enabled flag_coverage_not_uploaded_behavior flags if_ci_failed if_no_uploads if_not_found "
    "informational only_pulls paths removed_code_behavior target threshold"
)
_COMPONENT_KEYS = "component_id flag_regexes name paths statuses"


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


def read_rules(top: Setting) -> tuple[Rule, ...]:
    flags = _flags(top)
    return (
        *_status_rules(top["coverage"]["status"], flags),
        *_component_rules(top["component_management"], flags),
    )


def read_paths(settings: Sequence[Setting]) -> Paths:
    each = [setting.pattern(lambda text: Paths.of([text])) for setting in settings]
    return Paths(sum((paths.wanted for paths in each), ()), sum((paths.refused for paths in each), ()))


def _flags(top: Setting) -> dict[str, list[Setting]]:
    """The paths of each flag. Flags label uploads, so all else about them is left to Codecov."""
    management, names = top["flag_management"], top["flags"].keys()
    flags = {str(name): top["flags"][name] for name in names}
    flags |= {flag["name"].text: flag for flag in management["individual_flags"].items()}
    for flag in (*flags.values(), management["default_rules"]):
        if flag["carryforward"].is_set or flag["joined"].is_off:
            flag.note("chooses among uploads; here the reports that are passed count, and no others")
        if flag["statuses"].is_set:
            flag["statuses"].note("judge uploads, and are left to Codecov")
    return {name.lower(): flag["paths"].items() for name, flag in flags.items()}


def _status_rules(statuses: Setting, flags: Mapping[str, list[Setting]]) -> Iterator[Rule]:
    if statuses.having(_STATUSES_KEYS).is_off:
        return
    if statuses["changes"].is_set:
        statuses["changes"].note("is left to Codecov: indirect changes are not judged")
    for kind in _KINDS:
        for name, status in _named(statuses[kind]).items():
            yield _rule(
                kind, kind if name == "default" else f"{kind}/{name}", status.having(_STATUS_KEYS), flags
            )


def _named(group: Setting) -> dict[str, Setting]:
    """The statuses of one kind that are switched on."""
    names = group.keys()
    stray = [
        name for name in names if name in _STATUS_KEYS.split() and not isinstance(group[name].value, dict)
    ]
    statuses = {str(name): group[name] for name in names if name not in stray}
    if stray:
        default, present = group["default"], group["default"].keys()
        if default.is_off or any(name in present for name in stray):
            raise group[stray[0]].fault("stands where a status's name belongs: indent it under `default:`")
        group[stray[0]].note("is read as if it were indented under `default:`, where Codecov needs it")
        values = {name: default[name].value for name in present} | {name: group[name].value for name in stray}
        statuses["default"] = replace(default, value=values)
    statuses = statuses or {"default": group}
    return {name: each for name, each in statuses.items() if not each.is_off and each["enabled"].switch(True)}


def _component_rules(management: Setting, flags: Mapping[str, list[Setting]]) -> Iterator[Rule]:
    defaults = management.having("default_rules individual_components")["default_rules"].having(
        _COMPONENT_KEYS
    )
    for component in management["individual_components"].items():
        component.having(_COMPONENT_KEYS)
        paths, statuses, regexes = (
            (defaults if component[key].value is None else component)[key]
            for key in ("paths", "statuses", "flag_regexes")
        )
        title = component["name"].value or component["component_id"].value
        if not isinstance(title, str | int):
            raise component.fault("needs a `component_id`")
        for status in statuses.items():
            status.having(f"{_STATUS_KEYS} name_prefix type")
            if status["type"].text == "changes":
                status.note("is left to Codecov: indirect changes are not judged")
            elif (kind := status["type"].choice({kind: kind for kind in _KINDS}, None)) is None:
                raise status.fault("needs a `type`: project or patch")
            elif status["enabled"].switch(True):
                rule = _rule(kind, f"{kind}/{status['name_prefix'].value or ''}{title}", status, flags)
                patterns = [each.pattern(re.compile) for each in regexes.items()]
                chosen = [flags[name] for name in flags if any(pattern.match(name) for pattern in patterns)]
                yield _limited(replace(rule, paths=read_paths(paths.items())), regexes, chosen)


def _rule(kind: Kind, name: str, status: Setting, flags: Mapping[str, list[Setting]]) -> Rule:
    if status["branches"].is_set:
        status["branches"].note("is left out: the status is judged on every branch")
    target, threshold, removed = status["target"], status["threshold"], status["removed_code_behavior"]
    adjust_base = not removed.is_off and removed.choice(_REMOVED_CODE, True)
    if removed.is_set and not adjust_base:
        removed.note("needs indirect changes, and is read as `off`")
    rule = Rule(
        kind,
        name,
        target=None if target.value is None or target.text == "auto" else target.percent(),
        threshold=Decimal(0) if threshold.value is None else threshold.percent(),
        paths=read_paths(status["paths"].items()),
        informational=status["informational"].switch(False),
        passes_without_base=status["if_not_found"].choice(_IF_NOT_FOUND, True),
        adjust_base=adjust_base,
    )
    return _limited(rule, status["flags"], [flags.get(flag.text, []) for flag in status["flags"].items()])


def _limited(rule: Rule, flags: Setting, paths: Sequence[list[Setting]]) -> Rule:
    """A status that is limited to some flags, of which each has these `paths`."""
    if not flags.is_set:
        return rule
    if not rule.paths.wanted and paths and all(paths):
        chosen = read_paths([path for each in paths for path in each])
        rule = replace(rule, paths=Paths(chosen.wanted, chosen.refused + rule.paths.refused))
    if not rule.paths.wanted and not rule.informational:
        raise flags.fault(
            "would change the verdict, and cannot be honoured here: flags belong to uploads, "
            "which an offline verdict does not see. Give the status, or each flag, its `paths`"
        )
    flags.note("selects by paths alone: every report that is passed counts")
    return rule
