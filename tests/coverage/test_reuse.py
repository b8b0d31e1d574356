"""The gate reuses a result only while all that it depended on is unchanged."""

import json
import os
import shutil
import sys
from pathlib import Path

import pytest

from tests.coverage.project import HEAD, PARITY, gate, open_pull_request, outcomes
from tests.coverage.repository import Repository

NATIVE = """\
import ctypes
def first_digit(path):
    return ctypes.CDLL(None).fgetc(ctypes.c_void_p(_open(str(path).encode(), b"r"))) - ord("0")
_open = ctypes.CDLL(None).fopen
_open.restype = ctypes.c_void_p
"""
#: For each kind of input: a module whose `value()` is 1, and an edit after which it is not.
MODULES = {
    "body": ("def value():\n    return 1\n", "return 1", "return 1 + 1"),
    "one_line": ("def value(): return 1\n", "return 1", "return 1 + 1"),
    "constant": ("N = 1\ndef value():\n    return N\n", "N = 1", "N = 22"),
    "default": ("def value(n=1):\n    return n\n", "n=1", "n=22"),
    "decorator": (
        "def same(f):\n    return f\ndef other(f):\n    return int\n@same\ndef value():\n    return 1\n",
        "@same",
        "@other",
    ),
    "base": (
        "class A:\n    n = 1\nclass Bb:\n    n = 2\nclass C(A):\n    pass\ndef value():\n    return C.n\n",
        "C(A)",
        "C(Bb)",
    ),
    "override": (
        "class A:\n    def n(self):\n        return 1\n"
        "class C(A):\n    x = 0\ndef value():\n    return C().n()\n",
        "    x = 0\n",
        "    x = 0\n    def n(self):\n        return 2\n",
    ),
    "patch_at_import": (
        "import math\ndef patch():\n    math.n = 1\npatch()\ndef value():\n    return math.n\n",
        "n = 1",
        "n = 22",
    ),
    "empty_body": (
        'def hook():\n    "Nothing."\ndef value():\n    return hook() or 1\n',
        '"Nothing."',
        '"Nothing."\n    return 2',
    ),
    "generator": (
        "def rows():\n    yield 0\ndef value():\n    return int(bool(rows()))\n",
        "yield 0",
        "return 0",
    ),
    "source_text": (
        "import inspect\ndef idle():\n    return 1\n"
        "def value():\n    return int(inspect.getsource(idle)[-2])\n",
        "return 1",
        "return 22",
    ),
    "thread": (
        "from concurrent.futures import ThreadPoolExecutor\ndef work():\n    return 1\n"
        "def value():\n    return ThreadPoolExecutor().submit(work).result()\n",
        "return 1",
        "return 22",
    ),
    "child": (
        "import os\ndef work():\n    return 1\n"
        "def value():\n    if not os.fork():\n        os._exit(work())\n    return os.wait()[1] >> 8\n",
        "return 1",
        "return 22",
    ),
}
#: And those whose input is another file: its path, and its text before and after.
FILES = {
    "data": ("int(open('data/a.txt').read())", "data/a.txt", "1", "2"),
    "missing": ("1 + os.path.exists('flag')", "flag", None, ""),
    "listing": ("len(os.listdir('shards'))", "shards/2.md", None, ""),
    "optional": ("1 + bool(importlib.util.find_spec('pkg.extra'))", "pkg/extra.py", None, ""),
    "unmeasured": ("__import__('helper').n()", "helper.py", "def n():\n    return 1\n", "n = int\n"),
    "outside": ("int(open('../outside.txt').read())", "../outside.txt", "1", "2"),
}
KINDS = [*MODULES, *FILES, "variable"]
EACH_KIND = f"""
@pytest.mark.parametrize("kind", {KINDS})
def test_kind(launch, kind):
    assert launch(lambda _: __import__(f"pkg.{{kind}}", fromlist=["value"]).value(), "single") == [1]
"""
IDLE = "def idle():\n    return 0\n\n"


def reused(ran):
    return {case["id"].partition("::")[2] for case in ran.json["cases"] if case["reused"]}


def verdict(repository, ran):
    """All that must be the same with and without reuse."""
    evidence = json.loads((repository.root / ".multigpu/evidence.json").read_text())
    same = [ran.json[key] for key in ("exit_status", "patch", "project", "files", "uncompared", "parallel")]
    return outcomes(ran), same, evidence["ran"], evidence["compared"]


def test_an_edit_of_each_kind_runs_its_case_and_no_other(repository, monkeypatch):
    def returning(expression):
        return f"import importlib.util, os\ndef value():\n    return {expression}\n"

    files = {f"pkg/{kind}.py": text for kind, (text, _, _) in MODULES.items()}
    files |= {f"pkg/{kind}.py": returning(expression) for kind, (expression, *_) in FILES.items()}
    files |= {path: before for _, path, before, _ in FILES.values() if before}
    files |= {"pkg/variable.py": returning("int(os.environ['ONE'])"), "shards/1.md": ""}
    open_pull_request(repository, PARITY + EACH_KIND, files | {"README.md": "a"})
    monkeypatch.setenv("ONE", "1")
    first = gate(repository)
    assert (set(outcomes(first).values()), reused(first)) == ({"passed"}, set()), first.output

    repository.commit({"README.md": "b", "NEWS.md": "", "docs/page.md": "", "data/unread.txt": ""})
    monkeypatch.setenv("UNRELATED", "1")
    ran = gate(repository, pytest_args=("tests", "-q", "-k", "test"))
    assert reused(ran) == outcomes(first).keys(), ran.output
    assert f"{len(KINDS) + 1} of them reused" in ran.comment
    assert "passed, reused" in (repository.root / ".multigpu/report.html").read_text()

    repository.write({f"pkg/{kind}.py": text.replace(*edit) for kind, (text, *edit) in MODULES.items()})
    repository.write({path: after for _, path, _, after in FILES.values()})
    monkeypatch.setenv("ONE", "2")
    ran = gate(repository)
    failures = {f"test_kind[{kind}]": "failed" for kind in KINDS}
    assert (outcomes(ran), reused(ran)) == ({**failures, "test_total": "passed"}, {"test_total"})


READS_NATIVELY = """
def test_found_by_the_job(launch):
    assert launch(lambda _: __import__("native").first_digit("n".upper()), "single") == [1]

def test_named_in_the_job(launch):
    assert launch(lambda _: __import__("native").first_digit("../outside/n"), "single") == [1]
"""


def test_a_file_that_only_native_code_reads_is_an_input(repository):
    open_pull_request(
        repository, PARITY + READS_NATIVELY, {"native.py": NATIVE, "N": "1", "../outside/n": "1"}
    )
    assert gate(repository).status == 0
    repository.write({"../outside/n": "2"})
    ran = gate(repository)
    assert (ran.status, reused(ran)) == (1, {"test_total", "test_found_by_the_job"})
    repository.write({"N": "2"})
    assert outcomes(gate(repository))["test_found_by_the_job"] == "failed"


@pytest.mark.parametrize("branch", [False, True])
def test_reused_coverage_follows_its_lines_in_another_clone(repository, capfd, branch):
    model = f"import os\n{IDLE}{HEAD}"
    open_pull_request(repository, head={"pkg/model.py": model, ".coveragerc": f"[run]\nbranch = {branch}\n"})
    gate(repository)
    shutil.copytree(
        repository.root, repository.beside / "clone", ignore=shutil.ignore_patterns("__pycache__")
    )
    clone = Repository(repository.beside / "clone", capfd)
    longer = model.replace("return 0", "x = 1\n    return x").replace(
        "    if rank.index", "    # Halves.\n    if rank.index"
    )
    clone.commit({"pkg/model.py": longer})
    ran = gate(clone)
    assert reused(ran) == {"test_total"}, ran.output
    with_reuse = verdict(clone, ran)
    shutil.rmtree(os.environ["XDG_CACHE_HOME"])
    whole = gate(clone)
    assert (reused(whole), verdict(clone, whole)) == (set(), with_reuse)


DOUBTFUL = """
import signal, socket, subprocess, time

def in_rank(launch, job):
    launch(lambda _: job() and None, "single")

def test_program(launch):
    in_rank(launch, lambda: subprocess.run(["true"]))

def test_network(launch):
    in_rank(launch, lambda: socket.socket(type=socket.SOCK_DGRAM).connect(("127.0.0.1", 9)))

def test_debugger(launch):
    in_rank(launch, lambda: sys.settrace(lambda *_: None))

def test_killed_child(launch):
    in_rank(launch, lambda: os.wait() if os.fork() else os.kill(os.getpid(), signal.SIGKILL))

def test_rewritten_input(launch):
    in_rank(launch, lambda: open("../count", "r+").write("1"))

def test_log(launch):
    log = os.path.abspath("log.txt")
    in_rank(launch, lambda: open(log, "a").write("1"))

@known_bug("B0", symptom="known")
def test_known_bug(launch):
    in_rank(launch, lambda: int("known"))
"""


def test_a_case_whose_inputs_cannot_be_seen_always_runs(repository):
    open_pull_request(repository, PARITY + DOUBTFUL, {"../count": "0"})
    first = gate(repository)
    assert first.status == 0, first.output
    assert "test_program will not be reused: it starts the program true" in first.output
    ran = gate(repository)
    # From 3.12 on, the tracer is no trace function.
    assert reused(ran) - {"test_debugger"} == {"test_total", "test_log", "test_known_bug"}, first.output
    assert ("test_debugger" in reused(ran)) == (sys.version_info >= (3, 12))
    assert outcomes(ran) == outcomes(first)


SHARING = """
import shared
RESULTS = {}

def made(name):
    return lambda _: getattr(__import__("pkg.makers", fromlist=[name]), name)()

@pytest.mark.parametrize("turn", [1, 2])
def test_folder(launch, tmp_path_factory, turn):
    if not shared.folders:
        shared.folders.append(tmp_path_factory.mktemp("saved"))
        file = shared.folders[0] / "n"
        launch(lambda rank: file.write_text(str(made("on_disk")(rank))), "single")
    file = shared.folders[0] / "n"
    assert launch(lambda _: file.read_text(), "single") == ["1"]

@pytest.mark.parametrize("turn", [1, 2])
def test_baseline(parity, turn):
    def one_card(rank):
        rank.record("total", 28.0 * made("in_baseline")(rank), step=0, sum_over="dp")
    parity(job, "dp2", baseline=one_card)

@pytest.mark.parametrize("turn", [1, 2])
def test_variable(launch, turn):
    if not RESULTS:
        RESULTS["n"] = launch(made("in_memory"), "single")
    assert RESULTS["n"] == [1]

@pytest.fixture(scope="module")
def once():
    return made("in_fixture")(None)

@pytest.mark.parametrize("turn", [1, 2])
def test_fixture(launch, once, turn):
    assert once == 1
"""


@pytest.mark.parametrize(
    ("test", "maker"),
    [
        ("folder", "on_disk"),
        ("baseline", "in_baseline"),
        ("variable", "in_memory"),
        ("fixture", "in_fixture"),
    ],
)
def test_a_case_depends_on_what_an_earlier_one_made_for_it(repository, test, maker):
    makers = f"def {maker}():\n    return 1\n"
    files = {"pkg/makers.py": makers, "shared.py": "folders = []\n"}
    open_pull_request(repository, PARITY + SHARING, files)
    arguments = ("tests", "-k", f"test_total or test_{test}")
    assert set(outcomes(gate(repository, pytest_args=arguments)).values()) == {"passed"}
    repository.write({"pkg/makers.py": makers.replace("1", "22")})
    ran = gate(repository, pytest_args=arguments)
    assert outcomes(ran) == {"test_total": "passed", f"test_{test}[1]": "failed", f"test_{test}[2]": "failed"}
    assert reused(ran) == {"test_total"}


BUSY = """
def test_busy(launch):
    def read_often(_):
        for _ in range(6000):
            open("rows.txt").read()
    launch(read_often, "single")
"""


def test_more_reads_than_the_kernel_queues_do_not_stop_reuse(repository):
    open_pull_request(repository, PARITY + BUSY, {"rows.txt": "1"})
    first = gate(repository, pytest_args=("tests", "-n2"))
    assert reused(gate(repository)) == {"test_total", "test_busy"}, first.output


def test_other_settings_and_new_plugins_run_everything(repository, monkeypatch):
    open_pull_request(repository)
    gate(repository, pytest_args=("tests", "-n2"))
    assert reused(gate(repository)) == {"test_total"}
    assert not reused(gate(repository, pytest_args=("tests", "--multigpu-seed=1")))
    with monkeypatch.context() as patch:
        patch.setenv("FLAGS_check_nan_inf", "1")
        assert not reused(gate(repository))
    with monkeypatch.context() as patch:
        repository.write({"../site/other-1.dist-info/METADATA": "Name: other\nVersion: 1\n"})
        patch.syspath_prepend(repository.beside / "site")
        assert not reused(gate(repository))
    repository.write({"tests/conftest.py": "def pytest_runtest_call():\n    assert False\n"})
    assert outcomes(gate(repository)) == {"test_total": "failed"}


def test_a_file_is_analysed_again_under_other_exclusions(repository):
    open_pull_request(repository)
    assert gate(repository).patch[0] == 6
    repository.write({".coveragerc": "[report]\nexclude_also = rank.index\n"})
    assert gate(repository).patch[0] == 4


def test_an_output_folder_hides_no_input(repository):
    open_pull_request(repository)
    assert gate(repository, "--output", ".").status == 0
    repository.write({"pkg/model.py": HEAD.replace("rows[4:]", "rows[:-5]")})
    assert outcomes(gate(repository, "--output", ".")) == {"test_total": "failed"}


def test_a_failure_takes_the_place_of_a_pass_on_the_same_inputs(repository):
    open_pull_request(repository, PARITY + "    assert os.umask(0o22) == 0o22\n")
    before = os.umask(0o22)
    try:
        assert gate(repository).status == 0
        os.umask(0o27)
        assert [gate(repository, *options).status for options in (["--no-reuse"], [])] == [1, 1]
    finally:
        os.umask(before)


def test_a_damaged_or_unwritable_cache_is_only_slower(repository):
    open_pull_request(repository)
    expected = verdict(repository, gate(repository))
    folder = Path(os.environ["XDG_CACHE_HOME"], "pytest-multigpu/results")
    objects = sorted(folder.glob("*/*"), key=lambda file: file.parent.name != "objects")
    contents = [file.read_bytes() for file in objects]
    for file, content in zip(objects, [b"", contents[0][:-3], *contents[1:]], strict=False):
        file.write_bytes(content)
    ran = gate(repository)
    assert (reused(ran), verdict(repository, ran)) == (set(), expected)
    assert reused(gate(repository)) == {"test_total"}
    shutil.rmtree(folder)
    folder.touch()
    ran = gate(repository)
    assert (verdict(repository, ran), "cannot be kept for reuse" in ran.output) == (expected, True)


ORDERED = """
@pytest.mark.parametrize("name", ["far", "near", "edited"])
def test_call(launch, name):
    assert launch(lambda _: getattr(__import__("pkg.calls").calls, name, int)(), "single") == [0]
"""


def test_the_cases_that_ran_the_edit_come_first_and_a_failure_shows_at_once(repository):
    calls = "N = 0\ndef near():\n    return 0\ndef edited():\n    return N\n"
    open_pull_request(repository, PARITY + ORDERED, {"pkg/calls.py": calls})
    gate(repository)
    repository.write({"pkg/calls.py": "import os\n" + calls.replace("return N", "return 1")})
    ran = gate(repository)
    assert list(outcomes(ran))[:3] == ["test_call[edited]", "test_call[near]", "test_call[far]"]
    assert ran.output.index(
        "\nthe gate will fail: tests/test_model.py::test_call[edited]"
    ) < ran.output.index("FAILURES")
    assert "3 of the cases ran again after a change to pkg/calls.py" in ran.output
