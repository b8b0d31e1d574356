"""``multigpu doctor``: what is installed, what would run where, and whether it does."""

import importlib
import platform
import sys
import tempfile
import textwrap
from collections.abc import Iterator
from contextlib import closing
from functools import partial
from importlib.util import find_spec
from operator import attrgetter
from pathlib import Path

from harness.cli import command_parser
from harness.errors import HarnessError, JobError
from harness.launch import NotEnoughDevices, devices
from harness.paddle.setup.requirements import Problem, installed_versions, problems
from harness.paddle.setup.trial_jobs import all_reduce, matmul, read_json
from harness.parity import Case, Runner
from harness.parity.runner import Job
from harness.rank import Rank

_EXAMPLE = """multigpu doctor
CUDA_VISIBLE_DEVICES=2,3 multigpu doctor --device gpu"""
_BACKENDS = {"cpu": "CPU ranks, with the harness's own collectives", "gpu": "GPU ranks, with NCCL"}
_TIMEOUT = 120


def main(arguments: list[str]) -> int:
    parser = command_parser("doctor", _EXAMPLE)
    parser.add_argument(
        "--device", choices=["auto", "gpu", "cpu"], default="auto", help="auto follows the installed Paddle"
    )
    device = parser.parse_args(arguments).device
    versions = installed_versions()
    _say("python", f"{platform.python_version()} ({sys.executable})")
    _say("packages", "\n".join(f"{name} {version}" for name, version in versions.items()))
    _say("devices", "\n".join(_devices()))
    found = [_show(problem) for problem in problems(versions)]
    try:
        for problem in _try_jobs(device):
            found.append(_show(problem))
    except NotEnoughDevices as shortage:
        unjudged = f"the two-rank job {shortage}; try --device cpu"
        if not any(problem.fatal for problem in found):
            raise HarnessError(unjudged) from None
        _say("not run", unjudged)
    failed = sum(problem.fatal for problem in found)
    _say("result", f"{failed} problem{'s' * (failed > 1)}" if failed else "passed")
    return int(failed > 0)


def _devices() -> Iterator[str]:
    yield f"CPU: {len(devices.cpu_slots())} ranks at once"
    try:
        cards = [
            f"{gpu.uuid}: {gpu.name}" + (f", {gpu.memory / 2**30:.0f} GiB" if gpu.memory else "")
            for gpu in devices.visible_gpus()
        ]
    except HarnessError as error:  # It is a problem only for a run that wants GPUs.
        cards = [f"GPUs unknown: {error}"]
    yield from cards or ["no GPU is visible"]


def _try_jobs(device: str) -> Iterator[Problem]:
    paddle = find_spec("paddle") is not None
    with tempfile.TemporaryDirectory(prefix="multigpu-doctor-") as folder:
        try:
            runner = Runner(Path(folder), device=device, timeout=_TIMEOUT, preload=["paddle"] * paddle)
        except HarnessError as error:
            yield Problem(str(error), "put that right, or check the CPU alone with --device cpu")
            return
        _say("backend", _BACKENDS[runner.device])
        with closing(runner):
            if paddle:
                yield from _try(runner, "a matrix product on one rank", matmul, "single", [[7, 10, 15, 22]])
                for package in filter(find_spec, ["paddlenlp", "paddleformers"]):
                    module = f"{package}.trainer"
                    yield from _try(runner, f"import {module}", partial(_load, module), "single", [module])
                    reading = partial(read_json, package)
                    yield from _try(
                        runner, f"{package} loads a JSON data set", reading, "single", [["a", "b"]]
                    )
                yield from _try(runner, "an all-reduce on two ranks", all_reduce, "dp2", [3, 3])
            else:
                yield from _try(runner, "two ranks without Paddle", attrgetter("index"), "dp2", [0, 1])


def _try(runner: Runner, task: str, job: Job, layout: str, expected: list[object]) -> Iterator[Problem]:
    remedy = "fix any problem above; failing that, install into a new environment"
    try:
        results = Case(runner, "doctor").launch(job, layout)
    except JobError as error:
        # Its last line points to logs that are about to go, or to this very command.
        yield Problem(f"{task}: " + str(error).rsplit("\n", 1)[0], remedy)
    else:
        if results == expected:
            _say("ok", task)
        else:
            yield Problem(f"{task} gave {results}, not {expected}", remedy)


def _load(module: str, _: Rank) -> str:
    return importlib.import_module(module).__name__


def _show(problem: Problem) -> Problem:
    _say("PROBLEM" if problem.fatal else "warning", problem.what)
    _say("  remedy", problem.remedy)
    return problem


def _say(label: str, text: str) -> None:
    print(f"{label:<10}{textwrap.indent(text, ' ' * 10).lstrip()}", flush=True)
