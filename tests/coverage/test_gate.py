"""``multigpu gate`` on real pull requests, with real ranks."""

import shutil
from xml.etree import ElementTree

import pytest

from harness.coverage.patch.cobertura import read_cobertura
from tests.coverage.project import HEAD, PARITY, gate, open_pull_request, outcomes, problems


def junit_totals(repository):
    suite = ElementTree.parse(repository.root / ".multigpu/junit.xml").find("testsuite")
    return tuple(int(suite.get(name)) for name in ("tests", "failures", "errors", "skipped"))


def test_the_ranks_earn_the_patch_of_a_checkout_that_is_also_installed(repository, monkeypatch):
    open_pull_request(repository, package="src/pkg")
    shutil.copytree(repository.root / "src", repository.beside / "installed")
    monkeypatch.setenv("PYTHONPATH", str(repository.beside / "installed"))
    ran = gate(repository, pytest_args=("tests", "-n", "2"))
    assert (ran.status, ran.patch, outcomes(ran)) == (0, (6, 0, 0, "100.00"), {"test_total": "passed"})
    assert ran.json["uncompared"] == {"src/pkg/model.py": [6]}
    assert "1 passed (on CPU)" in ran.comment
    output = repository.root / ".multigpu"
    assert dict(read_cobertura(output / "coverage.xml").files)["src/pkg/model.py"].ran == {1, *range(3, 10)}
    assert "100.00%" in (output / "report.html").read_text()
    assert junit_totals(repository) == (4, 0, 0, 1)
    assert repository.git("status", "--short") == ""


def test_what_the_harness_changed_is_listed_and_known_bugs_take_one_line(repository):
    tests = """
        def noted(rank):
            from harness import changes
            changes.note("workaround", "B0 <b>")
            job(rank)
        def test_total(parity):
            parity(noted, "dp2")
        @known_bug("B2", symptom="differs")
        def test_bug():
            raise AssertionError("differs\\nTraceback")
        """
    open_pull_request(repository, tests)
    ran = gate(repository)
    assert [case["changes"] for case in ran.json["cases"]] == [["workaround: B0 <b>"], []]
    assert "ran with 1 workaround</summary>\n\n- `workaround: B0 <b>` in 1 case" in ran.comment
    assert ("1 passed, 1 known bug" in ran.comment, "test_bug" in ran.comment) == (True, False)


def test_a_wrong_patch_fails_and_still_writes_every_file(repository, monkeypatch):
    monkeypatch.setenv("GITHUB_ACTIONS", "true")
    head = {"pkg/model.py": HEAD.replace("[4:]", "[5:]"), ".coveragerc": "[run]\nbranch = true\n"}
    open_pull_request(repository, head=head)
    ran = gate(repository)
    assert (ran.status, ran.patch, outcomes(ran)) == (1, (6, 0, 0, "100.00"), {"test_total": "failed"})
    assert (ran.json["patch"]["branches"], ran.json["uncompared"]) == (2, {"pkg/model.py": [*range(4, 10)]})
    assert (
        "::error file=tests/test_model.py,line=10,title=tests/test_model.py%3A%3Atest_total::" in ran.output
    )
    assert ("differs from a single card" in ran.comment, junit_totals(repository)) == (True, (4, 2, 0, 1))
    assert read_cobertura(repository.root / ".multigpu/coverage.xml").files


def test_an_ordinary_pull_request_passes_on_its_unit_tests_report(repository):
    words = "def split(text):\n    text = text.strip()\n    return text.split()\n"
    open_pull_request(repository, head={"pkg/text/words.py": words})
    assert (ran := gate(repository)).patch == (6, 3, 0, "66.66")
    assert ran.status == 1
    assert gate(repository, "--cases-only", "--merge", ".multigpu", pytest_args=()).status == 0
    unit = repository.measure("import pkg.text.words; pkg.text.words.split('a')", "--source=pkg")
    ran = gate(repository, "--with-report", unit, "--base-report", ".multigpu/coverage.xml")
    assert (ran.status, ran.patch) == (0, (9, 0, 0, "100.00"))
    assert ran.json["uncompared"]["pkg/text/words.py"] == [1, 2, 3]


def test_without_paths_the_built_in_cases_join_the_checkout_s_own(repository):
    others = {
        "tests/test_unit.py": "def test_unit():\n    assert False\n",
        "tests/test_unmarked.py": "def test_unmarked(launch):\n    launch(lambda rank: 1, 'single')\n",
        "tools/hurry.py": "import pytest\ndef pytest_runtest_setup(item):\n"
        "    if item.nodeid.startswith('cases/'):\n        pytest.skip('too slow')\n",
    }
    addopts = "-m 'not multigpu' --cov=pkg --cov-fail-under=100"
    open_pull_request(repository, head=others, addopts=addopts, multigpu_allowed_skips="cases/*")
    repository.root /= "pkg"
    ran = gate(repository, pytest_args=("-p", "tools.hurry"))
    own = {name: outcome for name, outcome in outcomes(ran).items() if outcome != "declared skip"}
    assert (ran.status, ran.patch[3]) == (0, "100.00")
    assert own == {"test_total": "passed", "test_unmarked": "passed"}
    assert {"kto", "llama_pir_sp"} <= {case["id"].split("/")[1] for case in ran.json["cases"]}


def test_ranks_that_import_another_copy_are_refused(repository):
    copy = repository.beside / "installed"
    open_pull_request(repository, f"sys.path.insert(0, {str(copy)!r})\n{PARITY}")
    shutil.copytree(repository.root / "pkg", copy / "pkg")
    assert f"test_total imported pkg from {copy}/pkg, not from the checkout" in problems(gate(repository))


def test_a_rank_whose_data_is_missing_or_damaged_is_named(repository):
    tests = """
        from pathlib import Path
        def test_killed(launch):
            with pytest.raises(JobError):
                launch(lambda rank: os.kill(os.getpid(), 9), "single")
        def test_damaged(launch):
            launch(job, "dp2")
            for file in Path(os.environ["MULTIGPU_GATE_FOLDER"]).glob("*.1.json"):
                file.write_text(file.read_text()[:-9])
        """
    open_pull_request(repository, tests)
    said = problems(gate(repository))
    assert "test_killed: the coverage data of rank 0 of the single job is missing or damaged" in said
    assert "test_damaged: the coverage data of rank 1 of the dp2 job is missing or damaged" in said


def test_a_crash_is_a_failed_check(repository):
    open_pull_request(repository, "def test_crash(launch):\n    launch(lambda rank: os.abort(), 'single')\n")
    ran = gate(repository)
    assert (ran.status, "note: tests/test_model.py::test_crash: the coverage data" in ran.output) == (1, True)


def test_every_undeclared_skip_is_listed_and_a_fixed_bug_is_a_notice(repository):
    tests = """
        def test_skips():
            pytest.skip("no reason")
        @pytest.mark.xfail(run=False)
        def test_never_tried(): ...
        def test_allowed():
            pytest.skip("listed")
        @pytest.mark.multigpu(gpu_only="NCCL")
        def test_gpu(): ...
        @known_bug("B1", symptom="differs")
        def test_fixed(parity):
            parity(job, "dp2")
        @known_bug("B2", symptom="differs")
        def test_still_there():
            raise AssertionError("differs")
        """
    open_pull_request(repository, tests, multigpu_allowed_skips="*::test_allowed")
    ran = gate(repository)
    assert [problem.split()[0].partition("::")[2] for problem in problems(ran).split("\n")] == [
        "test_skips",
        "test_never_tried",
    ]
    assert [*outcomes(ran).values()] == [*["skipped"] * 2, *["declared skip"] * 2, "notice", "known bug"]
    assert junit_totals(repository) == (11, 0, 2, 6)
    assert gate(repository, pytest_args=("tests", "-k", "not skips and not never")).status == 0


@pytest.mark.parametrize(
    ("tests", "arguments", "message"),
    [
        (PARITY, ("-k", "misspelt"), "no case ran"),
        (PARITY, ("--collect-only",), "1 of the 1 selected cases never ran"),
        ("def test_a(): os._exit(0)", (), "pytest's process main is missing or damaged"),
        ("def test_a(): pytest.exit('enough')", (), "pytest stopped with exit status 2"),
        (
            "def test_a(): open('pkg/model.py', 'a').write('#')",
            (),
            "pkg/model.py changed while the cases ran",
        ),
    ],
    ids=["nothing-selected", "only-collected", "pytest-died", "interrupted", "source-edited"],
)
def test_a_run_that_shows_nothing_cannot_pass(repository, tests, arguments, message):
    open_pull_request(repository, tests, head={"codecov.yml": "coverage: {status: off}"})
    assert message in problems(gate(repository, pytest_args=("tests", *arguments)))


def test_bad_input_is_refused_before_any_case_and_leaves_no_earlier_report(repository):
    open_pull_request(repository)
    repository.write({".multigpu/coverage.xml": "old", ".multigpu/junit.xml": "old"})
    assert "no coverage report at absent.xml" in problems(gate(repository, "--with-report", "absent.xml"))
    assert "--source pgk is no package" in problems(gate(repository, "--source", "pgk"))
    assert not (repository.root / ".multigpu/coverage.xml").exists()
    assert junit_totals(repository) == (1, 0, 1, 0)
    assert "--source pgk is no package" in (repository.root / ".multigpu/report.html").read_text()
