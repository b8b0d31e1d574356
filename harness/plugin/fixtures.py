"""The ``launch`` and ``parity`` fixtures, and the one runner of a pytest process behind them."""

import os
import uuid
from collections.abc import Callable, Iterable, Mapping
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any, TypeVar

import pytest

from harness import log
from harness.compare.explanation import ParityError
from harness.compare.tolerances import Tolerance
from harness.errors import HarnessError
from harness.launch import NotEnoughDevices
from harness.layout import Layout
from harness.parity import Case, ParityResult, Runner, check_parity
from harness.parity.base_commit import BaseCommit, check_against_base
from harness.parity.folders import claim_run_folder
from harness.parity.known_bugs import check_with_workarounds
from harness.parity.runner import DEFAULT_TIMEOUT, Job
from harness.plugin.options import read_options
from harness.plugin.outcomes import CASE
from harness.plugin.skips import PytestHook
from harness.report.progress import progress
from harness.upstream import as_workarounds

T = TypeVar("T")

#: Set by ``multigpu gate --against-base``.
BASE_COMMIT = pytest.StashKey[BaseCommit]()


@dataclass(frozen=True)
class _Session:
    runner: Runner
    #: The real standard error, which pytest's capture hides while a test runs.
    console: int
    in_place: bool


_SESSION = pytest.StashKey[_Session]()


def launch_for(item: pytest.Item) -> Callable[..., list[Any]]:
    def launch(job: Job, layout: str | Layout, *, timeout: float | None = None) -> list[Any]:
        __tracebackhide__ = True
        return _run(item, lambda case: case.launch(job, layout, timeout=timeout))

    return launch


def parity_for(item: pytest.Item) -> Callable[..., ParityResult]:
    def parity(
        job: Job,
        layout: str | Layout,
        *,
        baseline: Job | None = None,
        tolerances: Mapping[str, float | Tolerance] | None = None,
        timeout: float | None = None,
        follow: bool = True,
        resume_under: str | Layout | None = None,
        workarounds: str | Iterable[str] = (),
    ) -> ParityResult:
        __tracebackhide__ = True
        options: dict[str, Any] = {"tolerances": tolerances, "timeout": timeout}
        sound = item.get_closest_marker("multigpu_known_bug") is None

        def check(case: Case) -> ParityResult:
            def compare(patched: Callable[[Job], Job], rerun: bool) -> tuple[ParityResult, Job]:
                single_card, localise = patched(job if baseline is None else baseline), sound and not rerun
                result = check_parity(
                    case,
                    patched(job),
                    layout,
                    baseline=single_card,
                    follow=follow,
                    resume_under=resume_under,
                    localise=localise,
                    **options,
                )
                return result, single_card

            bugs = as_workarounds(workarounds)
            result, single_card = check_with_workarounds(
                case, compare, Layout.parse(layout), bugs, diagnose=sound
            )
            # The patch that fixes a known bug changes results, and must not be held to the base's.
            if sound and (base := item.config.stash.get(BASE_COMMIT, None)):
                check_against_base(case, item.nodeid, single_card, result.baseline_trace, base, **options)
            return result

        return _run(item, check)

    return parity


def _run(item: pytest.Item, work: Callable[[Case], T]) -> T:
    __tracebackhide__ = True
    try:
        session = _session(item.config)
        item.add_marker("multigpu")  # It may have asked for the fixture while it ran.
        case = item.stash.setdefault(CASE, Case(session.runner, item.name))

        def doing() -> str:
            running = dict.fromkeys(list(case.running.values()))
            return ", ".join(running) or "comparing"

        with progress(session.console, item.name, doing, in_place=session.in_place):
            return work(case)
    except NotEnoughDevices as shortage:
        raise pytest.skip.Exception(str(shortage), _use_item_location=True) from None
    except (HarnessError, ParityError) as error:
        raised = getattr(error, "exception", None)
        if isinstance(raised, pytest.skip.Exception | pytest.xfail.Exception):
            raise raised from None
        # The message says it all; the harness's own frames would only bury it.
        raise error.with_traceback(None) from None


def _session(config: pytest.Config) -> _Session:
    if _SESSION not in config.stash:
        options = read_options(config)
        log.start()
        share = getattr(config, "workerinput", {}).get("testrunuid")
        folder, claim = claim_run_folder(options.report, _run_name(share))
        config.add_cleanup(claim.close)
        runner = Runner(
            folder,
            device=options.device,
            timeout=options.timeout or DEFAULT_TIMEOUT,
            seed=options.seed,
            start=options.start,
            preload=options.preload,
            share=share,
            hooks=[PytestHook()],
        )
        config.add_cleanup(runner.close)
        capture = config.pluginmanager.get_plugin("capturemanager")
        with capture.global_and_fixture_disabled() if capture else nullcontext():
            console = os.dup(2)
        config.add_cleanup(lambda: os.close(console))
        plain = share or os.environ.get("CI") or os.environ.get("TERM") == "dumb"
        config.stash[_SESSION] = _Session(runner, console, os.isatty(console) and not plain)
    return config.stash[_SESSION]


def _run_name(share: str | None) -> str:
    # xdist's --testrunuid takes any text, and may be the same from one run to the next.
    return uuid.uuid5(uuid.NAMESPACE_OID, f"{share} {os.getppid()}").hex if share else uuid.uuid4().hex
