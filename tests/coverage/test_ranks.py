"""What the ranks ran reaches ``coverage run`` and ``pytest --cov``."""

import pytest
from coverage import CoverageData

from harness.coverage.measuring.tracing import TraceReader, executed_by

MODEL = """\
import os, time
def step(index):
    if index == 0:
        return "first"
    return "other"
def fail(index, flag):
    if index == 0:
        while not flag.exists():
            time.sleep(0.01)
        raise ValueError
    flag.touch()
    time.sleep(300)
def leave():
    os._exit(3)
def in_child():
    return 1
def never():
    return 0
"""
TESTS = """
import multiprocessing, os, pytest
from harness import JobError

def model():
    import pkg.sub.model
    return pkg.sub.model

def test_ranks(launch, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    assert launch(lambda rank: model().step(rank.index), "dp2") == ["first", "other"]

def test_one_raises_and_one_is_ended(launch, tmp_path):
    with pytest.raises(JobError, match="ValueError"):
        launch(lambda rank: model().fail(rank.index, tmp_path / "flag"), "dp2")

def test_exit(launch):
    with pytest.raises(JobError):
        launch(lambda rank: model().leave(), "single")

def test_child(launch):
    def job(rank):
        child = multiprocessing.get_context("fork").Process(target=model().in_child)
        child.start()
        child.join()
    launch(job, "single")
"""
# Line 9 runs only if rank 0 comes first.
RAN = set(range(1, 18)) - {9}
PYTEST = ("-m", "pytest", "-p", "no:hypothesispytest", "--multigpu-preload=pkg.early")


@pytest.fixture
def project(repository):
    repository.write(
        {
            "pkg/__init__.py": "",
            "pkg/early.py": "a = 1\nimport pkg.omitted\n",
            "pkg/omitted.py": "a = 1\n",
            ".coveragerc": "[run]\nomit = pkg/omitted.py\n",
            "pkg/sub/__init__.py": "",
            "pkg/sub/model.py": MODEL,
            "pkg/sub/unused.py": "a = 1\n",
            "test_it.py": TESTS,
        }
    )
    return repository


def measured(project, *arguments):
    done = project.python(*arguments)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "CoverageWarning" not in done.stdout + done.stderr
    data = CoverageData(project.root / ".coverage")
    data.read()
    return data, {
        name.removeprefix(f"{project.root}/"): set(data.lines(name)) - {0, 9}
        for name in data.measured_files()
    }


@pytest.mark.parametrize(
    "command",
    [
        ("-m", "coverage", "run", "--source=pkg", *PYTEST),
        ("-m", "coverage", "run", "--source=pkg", "--branch", *PYTEST, "--multigpu-start=spawn"),
        (*PYTEST, "--cov=pkg", "--cov-branch", "-n2"),
    ],
    ids=["coverage-fork-lines", "coverage-spawn-branches", "pytest-cov-xdist-branches"],
)
def test_every_rank_counts(project, command):
    data, lines = measured(project, *command)
    assert (lines["pkg/sub/model.py"], lines["pkg/early.py"], lines["pkg/sub/unused.py"]) == (
        RAN,
        {1, 2},
        set(),
    )
    assert "pkg/omitted.py" not in lines
    assert not list(project.root.glob(".coverage.*"))
    if data.has_arcs():
        assert {(3, 4), (3, 5)} <= set(data.arcs(f"{project.root}/pkg/sub/model.py"))


def test_a_measured_library_is_imported_by_spawned_ranks_themselves(project):
    project.write({"test_it.py": "def test_it(launch):\n    launch(lambda rank: None, 'single')\n"})
    pytest_options = ("--multigpu-preload=paddle", "--multigpu-start=spawn")
    _, lines = measured(project, *PYTEST, *pytest_options, "--cov=opt_einsum", "--cov-report=")
    assert all(ran for name, ran in lines.items() if name.endswith("opt_einsum/contract.py"))
    assert any(name.endswith("opt_einsum/contract.py") for name in lines)


def test_a_package_that_only_ranks_import_with_relative_files_and_patches(project):
    settings = "source_pkgs = pkg.sub\nrelative_files = true\npatch = subprocess, fork, _exit\nomit = */_*"
    project.write({".coveragerc": f"[run]\n{settings}\n"})
    _, lines = measured(project, *PYTEST, "--cov")
    assert lines == {"pkg/sub/model.py": RAN, "pkg/sub/unused.py": set()}


def test_a_rank_that_left_no_data_is_named(project):
    job = "lambda rank: rank.index and os.kill(os.getpid(), 9)"
    project.write({"test_it.py": f"import os\ndef test_killed(launch):\n    launch({job}, 'dp2')\n"})
    errors = project.python("-m", "coverage", "run", "--source=pkg", *PYTEST).stderr
    assert ("rank 1 of" in errors, "test_killed left no usable coverage" in errors) == (True, True)


IMPORTS = """
import pathlib, site, sys
from harness.coverage.measuring.untraced_imports import skip_library_imports
from harness.coverage.measuring.tracing import Scope, Tracer
site.getsitepackages = lambda: [sys.argv[1]]
sys.path.append(sys.argv[1])
tracer = Tracer(scope := Scope(branch=True, packages=("pkg",)))
tracer.start()
skip_library_imports(scope)
import pkg.outer
assert not pkg.outer.library.traced
tracer.save(pathlib.Path("traced.json"), pathlib.Path())
"""


def test_a_library_s_import_is_not_traced_and_no_arc_around_it_is_lost(project):
    project.write(
        {
            "pkg/outer.py": "a = 1\nimport library\nif a:\n    b = 2\n",
            "installed/library.py": "import sys, pkg.early\ntraced = sys.gettrace()\n",
        }
    )
    done = project.python("-c", IMPORTS, project.root / "installed")
    assert done.returncode == 0, done.stderr
    ran = executed_by([TraceReader(project.root).read(project.root / "traced.json")])
    assert ran[f"{project.root}/pkg/outer.py"].arcs == {(-1, 1), (1, 2), (2, 3), (3, 4), (4, -1)}
    assert ran[f"{project.root}/pkg/early.py"].numbers() == {1, 2}
