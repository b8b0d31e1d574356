"""A pull request to a small NumPy project, and the gate on it."""

from textwrap import dedent

BASE = """\
import numpy as np

def total(rank):
    return np.arange(8.0).sum()
"""
#: Lines 8 and 9 run only on parallel ranks, and line 9 only on the second.
HEAD = """\
import numpy as np

def total(rank):
    rows = np.arange(8.0)
    if rank.world_size == 1:
        return rows.sum()
    if rank.index == 0:
        return rows[:4].sum()
    return rows[4:].sum()
"""
INI = "[pytest]\nmultigpu_preload =\naddopts = -p no:hypothesispytest\n"
PRELUDE = """\
import os, sys, pytest
from harness import JobError, known_bug

pytestmark = pytest.mark.multigpu

def job(rank):
    from pkg.model import total
    rank.record("total", total(rank), step=0, sum_over="dp")
"""
PARITY = """
def test_total(parity):
    parity(job, "dp2")
"""


def cases(*texts):
    return PRELUDE + "".join(map(dedent, texts))


def open_pull_request(repository, tests=PARITY, head=None, package="pkg", **ini):
    settings = {"multigpu_preload": "", "addopts": "-p no:hypothesispytest", **ini}
    repository.pull_request(
        {
            "codecov.yml": "coverage: {status: {patch: {default: {target: 80%}}}}",
            "pytest.ini": "[pytest]\n" + "".join(f"{name} = {value}\n" for name, value in settings.items()),
            f"{package}/__init__.py": "",
            f"{package}/model.py": BASE,
            "tests/test_model.py": cases(tests),
        },
        {f"{package}/model.py": HEAD, **(head or {})},
    )


def gate(repository, *options, pytest_args=("tests",)):
    return repository.verdict("gate", *options, *(("--", *pytest_args) if pytest_args else ()))


def problems(ran):
    assert ran.status == 2, ran.output
    return "\n".join(ran.json["problems"])


def outcomes(ran):
    return {case["id"].partition("::")[2]: case["outcome"] for case in ran.json["cases"]}
