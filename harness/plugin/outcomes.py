"""How a case's markers change its outcome, and what its reports carry to the summary."""

from __future__ import annotations

import re
import shlex
from typing import TYPE_CHECKING, Any

import pytest

from harness import stored
from harness.builtin import cases_folder
from harness.paddle.environment import choose_device
from harness.plugin.options import read_options

if TYPE_CHECKING:
    from harness.parity import Case

CASE: pytest.StashKey[Case] = pytest.StashKey()
_DECLARED = pytest.StashKey[bool]()


def known_bug(bug: str, *, symptom: str | re.Pattern[str]) -> pytest.MarkDecorator:
    """A strict xfail: the test must fail, and `symptom`, a regular expression, must be in the error."""
    pattern = re.compile(symptom)
    if pattern.search(""):
        raise ValueError(f"known_bug({bug!r}): the symptom {pattern.pattern!r} would match any failure")
    return pytest.mark.multigpu_known_bug(bug, symptom=pattern)


def skip_if_gpu_only(item: pytest.Item) -> None:
    for mark in item.iter_markers("multigpu"):
        reason = mark.kwargs.get("gpu_only", "")
        if mark.args or (mark.kwargs and (len(mark.kwargs) > 1 or not reason or not isinstance(reason, str))):
            pytest.fail('the multigpu marker takes one option, gpu_only="the reason"', pytrace=False)
        if reason and choose_device(read_options(item.config).device) == "cpu":
            item.stash[_DECLARED] = True
            raise pytest.skip.Exception(f"needs GPUs: {reason}", _use_item_location=True)


def annotate(item: pytest.Item, call: pytest.CallInfo[None], report: pytest.TestReport) -> None:
    """Apply `known_bug`, and put the case's details on the report, which xdist carries to its controller."""
    details: dict[str, Any] = {
        "declared_skip": item.stash.get(_DECLARED, False),
        "reproduce": reproduce(item),
    }
    if report.failed and call.excinfo:
        details["message"] = call.excinfo.exconly()
    if call.when == "call" and not report.skipped:
        details |= _apply_known_bug(item, report, details.get("message", ""))
    if report.failed:
        report.sections.append(("reproduce", details["reproduce"]))
    if call.when == "call" and CASE in item.stash:
        jobs = item.stash[CASE].results(read_options(item.config).report, failed=not report.passed)
        details["jobs"] = stored.dumps(jobs)
        if notices := item.stash[CASE].notices:
            details["notice"] = "; ".join(dict.fromkeys(notices))
        del item.stash[CASE]
    vars(report)["multigpu"] = details


def _apply_known_bug(item: pytest.Item, report: pytest.TestReport, error: str) -> dict[str, str]:
    bugs = {mark.args[0]: mark.kwargs["symptom"] for mark in item.iter_markers("multigpu_known_bug")}
    if not bugs:
        return {}
    names = " or ".join(bugs)
    if report.passed:
        text = f"known bug {names} no longer shows: if it is fixed, remove its known_bug mark"
        if read_options(item.config).fixed_bugs == "notice":
            return {"known_bug": names, "notice": text}
        report.outcome, report.longrepr = "failed", text
        return {"known_bug": names, "message": text}
    # Log paths hold the test's name, which often holds the words of its symptom.
    evidence = re.sub(r"\S*workerlog\.\S+", "", error)
    for bug, symptom in bugs.items():
        if re.search(symptom, evidence):
            report.outcome, report.wasxfail = "skipped", f"known bug {bug}"
            return {"known_bug": bug}
    symptoms = " or ".join(repr(re.compile(symptom).pattern) for symptom in bugs.values())
    text = f"this is not known bug {names}, whose symptom is {symptoms}"
    report.sections.append(("known bug", text))
    return {"known_bug": names, "message": f"{error}\n{text}"}


def reproduce(item: pytest.Item) -> str:
    """The command that runs this test alone, from the folder that this run was started in."""
    config = item.config
    here = config.invocation_params.dir
    path = item.path.relative_to(here) if item.path.is_relative_to(here) else item.path
    words = ["pytest", f"{path}::{item.nodeid.partition('::')[2]}"]
    if config.pluginmanager.has_plugin("harness.plugin.builtin_paths") and item.path.is_relative_to(
        cases_folder()
    ):
        words = ["multigpu", "run", item.nodeid]
    for name in ("device", "timeout", "start", "seed", "preload"):
        if (value := config.getoption(f"multigpu_{name}")) is not None:
            words.append(f"--multigpu-{name}={value}")
    overrides = config.option.override_ini or ()
    words += [f"--override-ini={pair}" for pair in overrides if pair.startswith("multigpu_")]
    return shlex.join(words)
