"""The comparisons that the built-in cases ask for, taken out of their tests for a benchmark to vary."""

from __future__ import annotations

import contextlib
import functools
import io
import shutil
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import pytest

from harness import Layout, ParityError
from harness.builtin import cases_folder, pytest_arguments
from harness.compare.verdict import Verdict
from harness.parity import Case, ParityResult, Runner, check_parity
from harness.parity.known_bugs import check_with_workarounds
from harness.parity.runner import Job
from harness.upstream import as_workarounds


@dataclass(frozen=True)
class Comparison:
    """The arguments of one call of ``parity``."""

    job: Job
    layout: str
    baseline: Job
    options: dict[str, Any] = field(default_factory=dict)

    def verdict(
        self, runner: Runner, *, localise: bool = False, look: Callable[[ParityResult], None] | None = None
    ) -> Verdict:
        """`look` is shown a check that passes, before its trace is deleted."""
        case, options = Case(runner, self.layout), dict(self.options)
        bugs = as_workarounds(options.pop("workarounds", ()))

        def check(patched: Callable[[Job], Job], rerun: bool) -> ParityResult:
            job, baseline = patched(self.job), patched(self.baseline)
            return check_parity(case, job, self.layout, baseline=baseline, localise=localise, **options)

        try:
            result = check_with_workarounds(case, check, Layout.parse(self.layout), bugs, diagnose=False)
            if look:
                look(result)
            return result.verdict
        except ParityError as failure:
            return failure.verdict
        finally:
            for job in case.jobs:
                if job.kind == "layout" and not job.error:
                    shutil.rmtree(job.folder)


class _Asked(Exception):
    pass


def comparison(case: str) -> Comparison:
    """What a case, such as ``kto/test_trainer.py::test_kto[dp2-dense]``, hands to ``parity``."""

    def parity(job: Job, layout: str, *, baseline: Job | None = None, **options: Any) -> None:
        raise _Asked(Comparison(job, layout, baseline or job, options))

    item = _items()[case]
    try:
        item.function(parity=parity, **(item.callspec.params if hasattr(item, "callspec") else {}))
    except _Asked as asked:
        return asked.args[0]
    raise LookupError(f"{case} compares nothing")


def case_ids() -> list[str]:
    return list(_items())


@functools.cache
def _items() -> dict[str, Any]:
    items = []

    class Collector:
        def pytest_itemcollected(self, item: pytest.Item) -> None:
            items.append(item)

    with contextlib.redirect_stdout(io.StringIO()) as output:
        status = pytest.main(pytest_arguments(["--collect-only", str(cases_folder())]), [Collector()])
    if status:
        raise RuntimeError(f"the cases cannot be collected:\n{output.getvalue()}")
    return {item.nodeid.removeprefix("cases/"): item for item in items}
