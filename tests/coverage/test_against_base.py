"""``multigpu gate --against-base``: a change that every layout shares."""

from tests.coverage.project import gate, outcomes

MODEL = """\
import numpy as np

def total(rank):
    return np.linspace(0, 1, 96, dtype="float32")[rank.index :: rank.world_size].sum()
"""
TESTS = """\
import pytest
from pkg.model import total

@pytest.mark.parametrize("layout", ["dp2", "dp3"])
def test_total(parity, layout):
    parity(lambda rank: rank.record("total", total(rank), sum_over="dp"), layout)
"""
NEW_TEST = """
def test_new(parity):
    from pkg.new import one
    parity(lambda rank: rank.record("one", one()), "dp2")
"""
NEW = {"pkg/new.py": "def one():\n    return 1\n", "tests/test_model.py": TESTS + NEW_TEST}
WRONG = {"pkg/model.py": MODEL.replace(".sum()", ".sum() * np.float32(1.001)")}


def pull_request(repository, head, tests=TESTS):
    base = {
        "codecov.yml": "coverage: {status: {patch: {default: {target: 80%}}}}",
        "pytest.ini": "[pytest]\nmultigpu_preload =\naddopts = -p no:hypothesispytest\n",
        "pkg/__init__.py": "",
        "pkg/model.py": MODEL,
        "tests/test_model.py": tests,
    }
    repository.pull_request(base, head)


def test_a_regression_that_one_card_shares_is_red_until_it_is_accepted(repository):
    pull_request(repository, WRONG)
    assert gate(repository).status == 0
    ran = gate(repository, "--against-base")
    assert (ran.status, set(outcomes(ran).values())) == (1, {"failed"})
    assert "the single card differs from the base commit" in ran.comment
    assert "Multigpu-Accept: tests/test_model.py::test_total[dp2]" in ran.output

    trailer = "Multigpu-Accept: tests/test_model.py::test_total[dp2]"
    repository.git("commit", "--allow-empty", "-m", "Scale the total", "-m", trailer)
    ran = gate(repository, "--against-base")
    assert (ran.status, outcomes(ran)) == (1, {"test_total[dp2]": "notice", "test_total[dp3]": "failed"})
    assert gate(repository, "--against-base", "--accept", "*dp3*").status == 0

    only_dp2 = ("tests", "-k", "dp2")
    repository.commit({"README.md": "A later commit that changes no result."})
    assert gate(repository, "--against-base", pytest_args=only_dp2).status == 0
    repository.commit({"pkg/model.py": WRONG["pkg/model.py"].replace("1.001", "1.5")})
    ran = gate(repository, "--against-base", pytest_args=only_dp2)
    assert (ran.status, "and is compared with that commit" in ran.comment) == (1, True)


def test_a_reordered_sum_passes_and_a_new_case_is_a_notice(repository):
    pull_request(
        repository, {"pkg/model.py": MODEL.replace(".sum()", ".cumsum()[-1] * np.float32(1.0000002)"), **NEW}
    )
    ran = gate(repository, "--against-base")
    assert (ran.status, list(outcomes(ran).values())) == (0, ["passed", "passed", "notice"])
    assert "No module named 'pkg.new'" in ran.output


def test_it_is_no_pass_when_nothing_ran_on_the_base(repository):
    pull_request(repository, NEW)
    ran = gate(repository, "--against-base", pytest_args=("tests", "-k", "test_new"))
    assert ran.status == 2
    assert "no case ran on the base commit" in ran.json["problems"][0]


def test_a_job_that_reaches_the_checkouts_code_by_its_own_path_is_refused(repository):
    stubborn = """\
import sys
from pathlib import Path

def job(rank):
    sys.path.insert(0, str(Path.cwd()))
    from pkg.model import total
    rank.record("total", total(rank), sum_over="dp")

def test_total(parity):
    parity(job, "dp2")
"""
    pull_request(repository, WRONG, stubborn)
    ran = gate(repository, "--against-base")
    assert ran.status == 1
    assert "pkg/model.py from the checkout when it was to run on the base commit" in ran.output
