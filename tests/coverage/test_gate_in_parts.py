"""Shards that are judged once, and attempts that run only what failed."""

import json
import shutil
from pathlib import Path

import pytest

from tests.coverage.project import HEAD, gate, open_pull_request, outcomes
from tests.coverage.repository import Repository

STORED = Path(__file__).with_name("stored")
# The first reaches no parallel line, and the second fails for as long as a variable says so.
TESTS = """
def test_a(launch):
    open(os.environ["RUNS"], "a").write("a")
    launch(job, "single")

def test_b(parity):
    open(os.environ["RUNS"], "a").write("b")
    parity(job, "dp2")
    assert not os.environ.get("BROKEN")
"""


@pytest.fixture
def runs(repository, monkeypatch):
    """Returns the letters of the tests that have run."""
    open_pull_request(repository, TESTS)
    monkeypatch.setenv("RUNS", str(repository.beside / "runs"))
    return (repository.beside / "runs").read_text


def test_shards_from_two_machines_are_judged_once(repository, runs, capfd):
    shards = repository.beside / "shards"
    shutil.copytree(repository.root, repository.beside / "elsewhere")
    for number, machine in enumerate([repository, Repository(repository.beside / "elsewhere", capfd)], 1):
        ran = gate(machine, "--shard", f"{number}/2", "--output", shards / str(number))
        assert (ran.status, ran.json["shard"], len(ran.json["cases"])) == (0, f"{number}/2", 1)

    def merge(folder):
        return gate(repository, "--merge", folder, pytest_args=())

    ran = merge(shards)
    assert (ran.status, ran.patch, runs()) == (0, (6, 0, 0, "100.00"), "ab")
    assert outcomes(ran) == {"test_a": "passed", "test_b": "passed"}

    def refusal(folder):
        ran = merge(folder)
        assert ran.status == 2
        return ran.output

    assert "shard 2/2 is missing" in refusal(shards / "1")
    assert "no evidence.json in pkg" in refusal("pkg")
    gate(repository, "--shard", "2/2", "--output", shards / "2", pytest_args=("tests", "-k", "misspelt"))
    assert "no shard took tests/test_model.py::test_b" in refusal(shards)
    repository.write({"codecov.yml": "{}"})
    assert "it ran another codecov.yml" in refusal(shards)
    repository.git("restore", ".")
    repository.write({"pkg/model.py": HEAD.replace("8.0", "9.0")})
    assert "it ran another pkg/model.py" in refusal(shards)
    repository.commit()
    assert "it ran on commit" in refusal(shards)
    (shards / "1/evidence.json").write_text("{")
    assert "cut short" in refusal(shards)


def test_only_failed_cases_run_again_while_the_code_is_the_same(repository, runs, monkeypatch):
    monkeypatch.setenv("BROKEN", "1")
    assert (gate(repository).status, runs()) == (1, "ab")
    monkeypatch.delenv("BROKEN")
    # A failure that is left out of an attempt still stands.
    assert (gate(repository, "--failed", pytest_args=("tests", "-k", "test_a")).status, runs()) == (1, "ab")
    ran = gate(repository, "--failed")
    assert (ran.status, ran.patch, runs(), len(ran.json["cases"])) == (0, (6, 0, 0, "100.00"), "abb", 2)
    assert "test_b failed in an earlier attempt" in ran.comment
    for number, name in enumerate(["pytest.ini", "new.json", ".coverage-ignored-by-git"], 1):
        with (repository.root / name).open("a") as file:
            file.write("\n")
        assert (name in gate(repository, "--failed").json["notes"][0], runs()) == (
            True,
            "abb" + "ab" * number,
        )
    ran = gate(repository, "--failed", pytest_args=("tests", "--multigpu-seed=1"))
    assert "a multigpu option has changed" in ran.output


def test_the_files_of_the_first_release_still_open(repository):
    """That release wrote the files in stored/, for the pull request that `open_pull_request` makes."""
    open_pull_request(repository)
    evidence, verdict = (
        json.loads((STORED / name).read_text()) for name in ("evidence.json", "verdict.json")
    )
    evidence["stamp"]["commit"] = repository.git("rev-parse", "HEAD")
    repository.write({".multigpu/evidence.json": json.dumps(evidence)})
    ran = gate(repository, "--merge", ".multigpu", pytest_args=())
    same = ["version", "patch", "project", "files", "uncompared"]
    assert [ran.json[key] for key in same] == [verdict[key] for key in same]
    assert verdict.keys() <= ran.json.keys()
    assert verdict["cases"][0].items() <= ran.json["cases"][0].items()
    assert all(status in ran.json["statuses"] for status in verdict["statuses"])
    assert "it did not record which files it ran on" in gate(repository, "--failed").output
