"""Read ``codecov.yml``. What would change the verdict is honoured or refused, and the rest is noted."""

from __future__ import annotations

import decimal
from dataclasses import dataclass
from decimal import Decimal
from pathlib import Path

from harness.coverage.patch.patterns import Fix, Paths
from harness.coverage.patch.rules import Rule, read_paths, read_rules
from harness.coverage.patch.yaml_file import Setting, load_yaml
from harness.errors import HarnessError

#: Where Codecov looks, in its order.
PLACES = [
    f"{folder}{name}"
    for folder in ("", ".github/", "dev/")
    for name in ("codecov.yml", ".codecov.yml", "codecov.yaml", ".codecov.yaml")
]
_ROUNDING = {"down": decimal.ROUND_FLOOR, "up": decimal.ROUND_CEILING, "nearest": decimal.ROUND_HALF_EVEN}
_MAX_FILE_SIZE = 1 << 20

# The keys that Codecov knows. Those that are never read have no bearing on a verdict.
_TOP_KEYS = (
    "ai_pr_review beta_groups bundle_analysis cli codecov comment component_management coverage fixes "
    "flag_management flags github_checks ignore parsers profiling slack_app test_analytics"
)
_COVERAGE_KEYS = "fixes ignore notify precision range round status"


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
    #: Whether the patch that is judged wrote them, as the base has none to go by.
    from_patch: bool = False
    notes: tuple[str, ...] = ()

    def ignores(self, path: str) -> bool:
        return self.ignore is not None and path in self.ignore

    def show(self, percent: Decimal) -> str:
        return f"{percent.quantize(Decimal(1).scaleb(-self.precision), self.rounding):f}"


def find_settings(root: Path) -> Path | None:
    return next(filter(Path.is_file, (root / place for place in PLACES)), None)


def load_settings(file: Path | None) -> Settings:
    """Without a file, Codecov's defaults apply."""
    if file is None:
        return Settings()
    if file.stat().st_size > _MAX_FILE_SIZE:
        raise HarnessError(f"{file} is over 1 MiB, so it is no codecov.yml")
    try:
        return parse_settings(load_yaml(file.read_bytes()))
    except HarnessError as error:
        raise HarnessError(f"{file}: {error}") from None


def parse_settings(document: object) -> Settings:
    top = Setting(document).having(_TOP_KEYS)
    coverage, checks = top["coverage"].having(_COVERAGE_KEYS), top["github_checks"]
    for setting, instead in (
        (top["codecov"]["strict_yaml_branch"], "the base's file is read"),
        (top["codecov"]["disable_default_path_fixes"], "paths are always matched against the checkout"),
        (top["parsers"]["cobertura"]["handle_missing_conditions"], "branches count as the report gives them"),
    ):
        if setting.is_set:
            setting.note(f"is left out: {instead}")
    ignore = [*top["ignore"].items(), *coverage["ignore"].items()]
    return Settings(
        rules=read_rules(top),
        ignore=read_paths(ignore) if ignore else None,
        fixes=tuple(map(_fix, [*top["fixes"].items(), *coverage["fixes"].items()])),
        precision=coverage["precision"].choice({str(digits): digits for digits in range(6)}, 2),
        rounding=coverage["round"].choice(_ROUNDING, decimal.ROUND_FLOOR),
        partials_as_hits=top["parsers"]["cobertura"]["partials_as_hits"].switch(False),
        comment=not top["comment"].is_off,
        annotations=not checks.is_off and checks["annotations"].switch(True),
        notes=tuple(dict.fromkeys(top.notes)),
    )


def _fix(setting: Setting) -> Fix:
    if "::" not in setting.text:
        raise setting.fault('must read "before/::after/", in quotes')
    return setting.pattern(Fix.of)
