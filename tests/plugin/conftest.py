import textwrap

import pytest

from harness.parity import Runner
from harness.results import read_results

PRELUDE = """
import os
import numpy as np
import pytest
import harness

pytestmark = pytest.mark.multigpu

def train(rank, factor=1.0):
    print("\\x1b[32mhello\\x1b[0m from", rank.index)
    gradient = np.arange(1, 13, dtype="float32") * np.float32(factor if rank.index else 1)
    rank.record("loss", 1.5, mean_over="dp")
    rank.record("grad w", np.array_split(gradient, rank.layout.tp)[rank.coordinates["tp"]], split={"tp": 0})

def wrong(rank):
    train(rank, 1.001)
"""


@pytest.fixture
def run(pytester, monkeypatch):
    """Run pytest in a new process, on `source` if there is one. The result gains its ``cases``, by name."""
    monkeypatch.delenv("PYTEST_ADDOPTS", raising=False)
    monkeypatch.setenv("COLUMNS", "120")

    def run(source=None, *options):
        if source is not None:
            pytester.makepyfile(test_job=PRELUDE + textwrap.dedent(source))
        quick = ("--multigpu-preload=", "--multigpu-device=cpu", "-p", "no:hypothesispytest")
        result = pytester.runpytest_subprocess(*quick, *options, timeout=240)
        report = pytester.path / ".multigpu" / "report.json"
        cases = read_results(report).cases if report.exists() else ()
        result.cases = {case.id.rpartition("::")[2]: case for case in cases}
        return result

    return run


@pytest.fixture(scope="module")
def runner(tmp_path_factory):
    runner = Runner(tmp_path_factory.mktemp("run"), device="cpu", preload=())
    yield runner
    runner.close()
