"""The settings of the base commit, which a patch is judged by, so that it cannot lower its own targets."""

import tempfile
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from harness.coverage.patch.checkout import Checkout
from harness.coverage.patch.rules import Rule
from harness.coverage.patch.settings import PLACES, Settings, find_settings, load_settings
from harness.coverage.patch.source import Project, project_at
from harness.errors import HarnessError

_COVERAGE_FILES = (".coveragerc", ".coveragerc.toml", "setup.cfg", "tox.ini", "pyproject.toml")
_COVERAGE_OPTIONS = (
    *("source", "source_pkgs", "source_dirs", "run_omit", "report_omit"),
    *("run_include", "report_include", "exclude_list", "partial_list", "branch"),
)


@contextmanager
def exported(checkout: Checkout, commit: str, paths: Collection[str]) -> Iterator[Path]:
    """A temporary folder with those of these files that the commit has."""
    with tempfile.TemporaryDirectory(prefix="multigpu-base-") as name:
        folder = Path(name).resolve()
        checkout.export(commit, checkout.files_at(commit).intersection(paths), folder)
        yield folder


def codecov_settings(checkout: Checkout, fork: str, *, has_base_report: bool) -> Settings:
    """The base's ``codecov.yml``, with a note on what the patch changes in it."""
    # A mistake in the checkout's file is refused now, while it can still be mended before the merge.
    ours = load_settings(find_settings(checkout.root))
    with exported(checkout, fork, PLACES) as folder:
        try:
            base = load_settings(file := find_settings(folder))
        except HarnessError:
            return _noted(
                replace(ours, from_patch=True),
                "the base's codecov.yml cannot be read, so the patch's own is used",
            )
    if not (changes := "; ".join(_differences(base, ours))):
        return ours
    # Codecov's default targets are `auto`, so without a base report there is no target to lower.
    if file is None and not has_base_report:
        return _noted(
            replace(ours, from_patch=True),
            f"the base has no codecov.yml, so the patch's own is used: {changes}",
        )
    note = f"the patch changes codecov.yml ({changes}), which takes effect once it is merged"
    return _noted(replace(base, fixes=ours.fixes), note)


def coverage_settings(checkout: Checkout, fork: str) -> tuple[Project | None, list[str]]:
    """The base's settings for coverage.py, and a note if the patch changes what they measure."""
    ours = project_at(checkout.root)
    with exported(checkout, fork, _COVERAGE_FILES) as folder:
        try:
            base = project_at(folder)
        except HarnessError:
            return None, ["the base's settings for coverage.py cannot be read"]
    configs = base.coverage.config, ours.coverage.config
    changed = [name for name in _COVERAGE_OPTIONS if getattr(configs[0], name) != getattr(configs[1], name)]
    return base, [f"the patch changes what coverage.py measures: {', '.join(changed)}"] if changed else []


def _noted(settings: Settings, note: str) -> Settings:
    return replace(settings, notes=(*settings.notes, note))


def _differences(base: Settings, ours: Settings) -> Iterator[str]:
    before, after = ({rule.name: rule for rule in settings.rules} for settings in (base, ours))
    for name in sorted(before | after):
        if before.get(name) != after.get(name):
            was, now = _describe(before.get(name)), _describe(after.get(name))
            yield f"{name} from {was} to {now}" if was != now else f"the paths or options of {name}"
    for name in ("ignore", "partials_as_hits", "comment", "annotations"):
        if getattr(base, name) != getattr(ours, name):
            yield f"`{name}`"


def _describe(rule: Rule | None) -> str:
    if rule is None:
        return "off"
    target = "auto" if rule.target is None else f"{rule.target}%"
    threshold = f" less {rule.threshold}%" if rule.threshold else ""
    return f"{target}{threshold}{', informational' if rule.informational else ''}"
