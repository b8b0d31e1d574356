"""Whole pytest runs: verdicts, the summary, markers and reports."""

import os
import re
import shlex
import sys
import textwrap

import pytest

import harness
from harness.report.terminal import summary
from harness.results import CaseResult, JobResult, Results

MIXED = """
@pytest.mark.parametrize("layout", ["tp2", "dp2-tp3"])
def test_right(parity, layout):
    assert parity(train, layout).tensor("grad w").tolist() == list(range(1, 13))

def test_wrong(parity):
    parity(wrong, "tp2")

def test_launch(launch):
    assert launch(lambda rank: (rank.index, rank.seed), "dp2", timeout=60) == [(0, 7), (1, 7)]

def test_leaves(parity):
    parity(lambda rank: train(rank) or (rank.index and os._exit(0)), "tp2")
"""


def verdicts(result):
    return {
        name: (case.outcome, [job.verdict for job in case.own_jobs]) for name, case in result.cases.items()
    }


def test_a_run_reports_each_case_and_xdist_gives_the_same_verdicts(run, pytester):
    alone = run(MIXED, "--multigpu-seed=7")
    alone.assert_outcomes(passed=3, failed=2)
    alone.stdout.re_match_lines(
        [
            r"E +harness.ParityError: tp2 differs from a single card at step 0: 1 of 2 tensors",
            r"E +first:  grad w   error 1.2e-02, allowed 6.0e-04, on rank 1",
            r"=+ multigpu: 3 passed, 2 failed on cpu =+",
            r"case +layout +device +tensors +worst error / allowed +time",
            r"test_wrong +tp2 +cpu +2 +1.2e-02 / 6.0e-04 +\d+\.\ds +failed",
            r"test_right\[dp2-tp3\] +dp2-tp3 +cpu +2 +0.0e\+00 / 6.0e-04 +\d+\.\ds +passed",
            r"report: .multigpu/report.html",
        ]
    )
    assert "JobError: rank 1" in alone.cases["test_leaves"].message
    log = re.search(r"logs: +(\S+)", alone.cases["test_wrong"].message)[1]
    assert "from 0" in (pytester.path / log).read_text()
    assert "hello from 1" in (pytester.path / ".multigpu/report.html").read_text()

    spread = run(None, "--multigpu-seed=7", "-n", "2")
    assert verdicts(spread) == verdicts(alone)
    assert spread.stdout.str().count("multigpu: 3 passed, 2 failed on cpu") == 1
    for result in (alone, spread):
        jobs = [job for name, case in result.cases.items() if "right" in name for job in case.jobs]
        assert sorted(job.shared for job in jobs if job.kind == "baseline") == [False, True]

    command = alone.cases["test_wrong"].reproduce
    assert f"reproduce: {command}" in alone.outlines
    assert "--multigpu-seed=7" in command
    again = pytester.run(sys.executable, "-m", *shlex.split(command), timeout=240)
    again.assert_outcomes(failed=1)
    again.stdout.fnmatch_lines(["*first:  grad w   error 1.2e-02*"])
    assert len(list(pytester.path.glob(".multigpu/run-*"))) == 2


def test_bad_arguments_are_refused_in_one_line_before_any_process_starts(run, pytester):
    refusals = {
        "train, 'tp0'": "bad layout 'tp0': tp must be 1 or more",
        "train, 'dp2-sp'": "sp splits the sequence over the tp ranks, so it needs tp2 or more",
        "train, 'tp2-fast'": "unknown word 'fast'",
        "train, 'dp256'": "dp256 has 256 ranks, and the limit is 128",
        "None, 'tp2'": "a job is a function that takes a rank",
        "train, 'tp2', baseline='single'": "'single' is not callable",
        "train, 'tp2', timeout=0": "timeout is a number of seconds above 0",
        "train, 'tp2', tolerances={'loss': -1}": "a tolerance is a finite number",
    }
    tests = [f"def test_{at}(parity): parity({arguments})" for at, arguments in enumerate(refusals)]
    childless = "def test_childless(): import psutil; assert not psutil.Process().children()"
    result = run("\n".join([*tests, childless]))
    result.assert_outcomes(failed=len(refusals), passed=1)
    for at, message in enumerate(refusals.values()):
        [line] = result.cases[f"test_{at}"].message.splitlines()
        assert message in line
    assert not list(pytester.path.glob(".multigpu/*/*/workerlog.*"))


KNOWN_BUGS = """
bug = harness.known_bug("B1", symptom="first: +grad w")

@bug
def test_shows(parity):
    parity(wrong, "tp2")

@bug
def test_shows_otherwise(parity):
    parity(lambda rank: 1 / 0, "tp2")

@harness.known_bug("B2", symptom="overflow")
def test_overflow_is_only_in_its_name(parity):
    parity(wrong, "tp2")

@bug
def test_fixed(parity):
    parity(train, "tp2")
"""


def test_a_known_bug_is_pinned_to_its_symptom(run):
    cases = run(KNOWN_BUGS).cases
    assert [case.outcome for case in cases.values()] == ["xfailed", "failed", "failed", "failed"]
    assert cases["test_shows"].known_bug == "B1"
    assert "this is not known bug B1" in cases["test_shows_otherwise"].message
    assert "the single-card baseline failed" in cases["test_shows_otherwise"].message
    assert "known bug B1 no longer shows" in cases["test_fixed"].message

    lenient = run(None, "--multigpu-fixed-bugs=notice", "-k", "fixed or otherwise")
    lenient.assert_outcomes(passed=1, failed=1)
    lenient.stdout.fnmatch_lines(["notice: test_job.py::test_fixed: known bug B1 no longer shows*"])


def test_a_symptom_that_matches_anything_is_refused():
    with pytest.raises(ValueError, match="would match any failure"):
        harness.known_bug("B1", symptom="NaN|")


def test_every_skip_and_error_is_listed_and_only_some_skips_are_declared(run, pytester):
    pytester.makeini("[pytest]\nmultigpu_allowed_skips = *::test_allowed")
    pytester.makepyfile(
        test_absent="import pytest\npytest.importorskip('absent')\nmark = pytest.mark.multigpu"
    )
    result = run("""
        @pytest.mark.multigpu(gpu_only="flash attention")
        def test_gpu_only(): assert False

        @pytest.mark.multigpu(gpu_olny="a typo")
        def test_misspelt(): pass

        @pytest.mark.skip(reason="later")
        def test_allowed(): pass

        def test_skipped_by_a_rank(launch):
            launch(lambda rank: pytest.skip("no data"), "dp2")

        @pytest.fixture
        def leaky():
            yield
            raise OSError("in teardown")

        def test_teardown(leaky): pass
    """)
    assert {name: (case.outcome, case.declared_skip) for name, case in result.cases.items()} == {
        "test_absent.py": ("skipped", False),
        "test_gpu_only": ("skipped", True),
        "test_misspelt": ("error", False),
        "test_allowed": ("skipped", True),
        "test_skipped_by_a_rank": ("skipped", False),
        "test_teardown": ("error", False),
    }
    result.stdout.fnmatch_lines(
        ["skipped as declared: *test_gpu_only: needs GPUs: flash attention", "skipped: *by_a_rank: no data"]
    )


def test_a_long_job_writes_plain_lines_to_a_log(run):
    result = run("""
        import pathlib, time
        from harness.report import progress

        def test_long(launch, monkeypatch):
            monkeypatch.setattr(progress, "LOG_PERIOD", 0.02)
            log = pathlib.Path("stderr").absolute()

            def until_shown(rank):
                while "running dp2" not in log.read_text():
                    time.sleep(0.02)

            launch(until_shown, "dp2", timeout=60)
    """)
    result.assert_outcomes(passed=1)
    result.stderr.re_match_lines([r"multigpu: test_long: running dp2, \d+s$"])
    assert "\x1b" not in result.stderr.str()


def test_a_terminal_gets_one_line_that_redraws_and_is_cleared(monkeypatch):
    from harness.report import progress

    monkeypatch.setattr(progress, "TERMINAL_PERIOD", 0.01)
    reader, writer = os.pipe()
    with progress.progress(writer, "test_long", lambda: "running tp2", in_place=True):
        shown = os.read(reader, 1)
    os.close(writer)
    with os.fdopen(reader, "rb") as rest:
        shown += rest.read()
    assert b"running tp2" in shown
    assert b"\n" not in shown
    assert shown.endswith(b"\x1b[K")


def test_an_unrelated_run_imports_next_to_nothing_and_leaves_nothing(run, pytester):
    pytester.makepyfile("""
        import sys, pytest

        @pytest.fixture
        def launch():
            return lambda: "a rocket"

        def test_first(launch):
            pass

        def test_imports():
            ours = {name for name in sys.modules if name.startswith("harness")}
            assert ours == set()
            assert not {"numpy", "paddle", "jinja2", "cloudpickle", "psutil"} & set(sys.modules)
    """)
    result = run(None, "-p", "no:xdist")
    result.assert_outcomes(passed=2)
    result.stdout.no_fnmatch_line("*multigpu: *")
    assert not (pytester.path / ".multigpu").exists()


def test_a_named_report_folder_never_keeps_an_earlier_runs_report(run):
    assert run("def test_one(): pass").cases
    assert not run(None, "--multigpu-report=.multigpu", "-k", "absent").cases


@pytest.mark.parametrize("home", ["harness/__init__.py", "tests/harness.py"])
def test_a_project_may_have_its_own_package_named_harness(pytester, home):
    for name, text in {
        home: "ANSWER = 42",
        "tests/test_own.py": """
            import harness, pytest

            def test_unrelated():
                assert harness.ANSWER == 42

            def test_case(parity):
                pass
        """,
    }.items():
        (pytester.path / name).parent.mkdir(exist_ok=True)
        (pytester.path / name).write_text(textwrap.dedent(text))
    result = pytester.runpytest_subprocess()
    result.assert_outcomes(passed=1, errors=1)
    result.stdout.fnmatch_lines([f"*is named `harness`, and here that name imports */{home}: rename*"])


def test_the_marker_selects_every_test_that_reaches_our_fixtures(run):
    result = run(
        """
        del pytestmark

        @pytest.fixture
        def indirect(parity): pass

        def test_direct(launch): pass
        def test_indirect(indirect): pass
        def test_unrelated(): pass

        class TestWrapped:
            @pytest.fixture
            def launch(self, launch): pass
            def test_wrapped(self, launch): pass

        class TestHidden:
            @pytest.fixture
            def launch(self): pass
            def test_hidden(self, launch): pass
        """,
        "-m",
        "multigpu",
    )
    result.assert_outcomes(passed=3, deselected=2)
    assert set(result.cases) == {"test_direct", "test_indirect", "test_wrapped"}


@pytest.mark.parametrize("columns", [60, 80, 200])
def test_the_summary_fits_the_terminal_and_lists_failures_first(columns):
    job = JobResult("layout", "dp2-tp2-pp2-vpp2-sharding2-stage2-sp", "cpu", 16, "logs")
    cases = [
        CaseResult(f"a.py::test_{'long' * 60}[{word}]", word, jobs=(job,)) for word in ("passed", "failed")
    ]
    _, first, second, _ = summary(Results(tuple(cases)), columns)
    assert max(len(first), len(second)) == columns
    assert re.fullmatch(r"test_long.*\.\.\..*\[failed\] .* failed", first)


def test_the_debug_log_has_every_process(run, pytester):
    run("def test_one(launch): launch(train, 'tp2')", "--multigpu-debug=debug.log").assert_outcomes(passed=1)
    log = (pytester.path / "debug.log").read_text()
    assert re.search("preloading: .* modules imported(.|\n)*rank 1 of test_one: Finished", log)
    assert len({line.split()[2] for line in log.splitlines()}) > 1


def test_what_was_changed_is_listed_with_each_case_even_from_a_shared_baseline(run, pytester):
    result = run("""
        def changed(rank):
            from harness import changes

            changes.note("override", "<b>steps=2</b>")
            changes.note("workaround", "B0" if rank.world_size > 1 else "B9")
            train(rank)

        @pytest.mark.parametrize("layout", ["tp2", "dp2"])
        def test_changed(parity, layout):
            parity(changed, layout)
    """)
    listed = ("override: <b>steps=2</b>", "workaround: B0", "workaround: B9, in the baseline")
    assert [case.changes for case in result.cases.values()] == [listed] * 2
    result.stdout.re_match_lines([r"test_changed\[dp2\] .* passed \[1-3\]", r"\[2\] workaround: B0"])
    assert "<li>override: &lt;b&gt;steps=2" in (pytester.path / ".multigpu" / "report.html").read_text()


@pytest.mark.parametrize("options", [[], ["-n2"]])
def test_a_report_folder_that_cannot_be_written_gets_a_message(run, options):
    result = run("def test_one(launch): launch(train, 'tp2')", "--multigpu-report=/proc/report", *options)
    assert result.ret == 2
    result.stdout.fnmatch_lines(
        ["multigpu wrote no report: the report folder /proc/report cannot be written*"]
    )
    assert "Traceback" not in result.stderr.str() + result.stdout.str()
