"""Spawned ranks inherit libraries from a library server, yet get what a new interpreter would."""

import _ctypes
import importlib
import os
import py_compile
import shutil
import signal
import sys
import sysconfig
from dataclasses import dataclass

import psutil
import pytest

from harness.launch import Hook, JobError, Launcher
from harness.paddle.setup.rank_hook import PaddleHook
from tests.launch.support import PATIENCE, alive, stand_in_gpus, uuid_of, wait_for

#: What C code reads from the environment, which Python cannot watch.
GETENV = """
import ctypes
def getenv(name):
    function = ctypes.CDLL(None).getenv
    function.restype = ctypes.c_char_p
    return (function(name.encode()) or b"").decode()
"""


@dataclass(frozen=True)
class Stack(Hook):
    """A framework that must be imported in each rank, on top of a library that need not."""

    #: A variable that each rank has its own value of.
    variable: str = "FLAGS_rank"

    def libraries(self):
        return ("library", "absent_library")

    def rank_packages(self):
        return ("layers",)

    def belongs_in_rank(self, package):
        return package == "framework"

    def rank_environment(self, spec):
        return {self.variable: f"rank{spec.index}"}

    def warm(self, device):
        importlib.import_module("framework")


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Write a module into the user's site-packages, or another folder. It notes which process imports it."""
    monkeypatch.setenv("PYTHONDONTWRITEBYTECODE", "1")
    monkeypatch.setenv("PYTHONUSERBASE", str(tmp_path))
    site = sysconfig.get_path("purelib", "posix_user", {"userbase": str(tmp_path)})

    def install(name, source="", folder=site):
        (tmp_path / folder).mkdir(parents=True, exist_ok=True)
        (tmp_path / folder / f"{name}.py").write_text(
            f"import os\nPID = os.getpid()\nVALUE = None\n{source}\n"
        )
        if str(tmp_path / folder) not in sys.path:
            monkeypatch.syspath_prepend(tmp_path / folder)

    install("library")
    install("framework", "import library")
    return install


@pytest.fixture
def run(new_launcher, install):
    return new_launcher(hooks=[Stack()], start="spawn")


def library(spec):
    """The library's value, and whether the rank inherited it."""
    assert os.getpid() == sys.modules["framework"].PID
    return sys.modules["library"].VALUE, os.getpid() != sys.modules["library"].PID


def test_ranks_inherit_the_library_and_what_it_set(run, install):
    install("library", "os.environ['SET_BY_LIBRARY'] = 'yes'")
    for _ in ("spawned for the job", "spawned ahead of it"):
        assert run(lambda spec: (*library(spec), os.getenv("SET_BY_LIBRARY")), 2) == [(None, True, "yes")] * 2


def test_neighbours_have_different_hash_seeds(run, monkeypatch):
    monkeypatch.delenv("PYTHONHASHSEED", raising=False)
    for _ in range(2):
        hashes = run(lambda spec: hash("text"), 4)
        assert all(hashes[index] != hashes[index ^ bit] for index in range(4) for bit in (1, 2))


def test_the_framework_is_imported_on_the_ranks_own_cards(new_launcher, install, monkeypatch):
    stand_in_gpus(["A100"] * 3, monkeypatch.setattr)
    install("framework", f"{GETENV}\nVALUE = getenv('CUDA_VISIBLE_DEVICES'), getenv('FLAGS_rank')")
    run, cards = new_launcher("gpu", hooks=[Stack()]), f"{uuid_of(0)},{uuid_of(1)}"

    def job(spec):
        return *sys.modules["framework"].VALUE, library(spec)[1]

    for _ in range(2):
        assert run(job, 2) == [(cards, "rank0", True), (cards, "rank1", True)]
    assert run(job) == [(uuid_of(0), "rank0", True)]


@pytest.mark.parametrize(
    ("name", "getenv"), [("OMP_PLACE", "getenv"), ("LD_PLACE", "getenv"), ("CUDA_PLACE", "os.getenv")]
)
def test_a_ranks_variable_that_a_library_may_read_takes_effect(new_launcher, install, name, getenv):
    install("library", f"{GETENV}\nVALUE = {getenv}('{name}')")
    assert new_launcher(hooks=[Stack(name)], start="spawn")(library, 2) == [
        ("rank0", False),
        ("rank1", False),
    ]


@pytest.mark.parametrize(("name", "getenv"), [("OMP_MODE", "getenv"), ("LIBRARY_MODE", "os.getenv")])
def test_a_tests_variable_that_a_library_reads_takes_effect(run, install, monkeypatch, name, getenv):
    install("library", f"{GETENV}\nVALUE = {getenv}('{name}')")
    for mode in ("slow", "fast"):
        monkeypatch.setenv(name, mode)
        assert run(library) == [(mode, True)]


@pytest.mark.parametrize(("name", "getenv"), [("OMP_MODE", "getenv"), ("LIBRARY_MODE", "os.getenv")])
def test_a_variable_that_the_framework_sets_for_a_library_takes_effect(run, install, name, getenv):
    install("library", f"{GETENV}\nVALUE = {getenv}('{name}')")
    install("framework", f"os.environ['{name}'] = 'offline'\nimport library")
    for _ in range(2):
        assert run(library, 2) == [("offline", False)] * 2


def test_a_framework_that_must_be_imported_first_is(run, install):
    install("framework", "import sys\nassert 'library' not in sys.modules\nimport library")
    assert run(library, 2) == [(None, False)] * 2


def test_a_framework_that_does_not_import_is_explained(run, install):
    install("framework", "import absent_package")
    with pytest.raises(JobError, match=r"the imports that ranks need failed: .*absent_package"):
        run(library)


def test_an_edit_to_a_library_or_to_the_framework_is_seen(run, install):
    assert run(library) == [(None, True)]
    install("library", "VALUE = 2")
    assert run(library) == [(2, True)]
    install("framework", "import library\nlibrary.VALUE = 3")
    assert run(library) == [(3, True)]


def test_bytecode_is_held_unrun_until_its_file_changes(run, install, tmp_path):
    (source := tmp_path / "project/layers/__init__.py").parent.mkdir(parents=True)
    source.write_text("import os; VALUE = 1, os.getpid()")
    bytecode = py_compile.compile(source)
    install("other", folder="project")

    def job(spec):
        opened = []
        sys.addaudithook(lambda event, arguments: event == "open" and opened.append(arguments[0]))
        value, pid = importlib.import_module("layers").VALUE
        return value, pid == os.getpid(), bytecode in opened

    assert run(job) == [(1, True, False)]
    source.write_text("import os; VALUE = 22, os.getpid()")
    assert run(job) == [(22, True, True)]


def test_a_projects_module_that_shadows_a_library_is_imported_by_the_rank(run, install):
    assert run(library) == [(None, True)]
    install("library", "VALUE = 'own'", folder="project")
    assert run(library) == [("own", False)]


def test_a_library_server_never_loads_the_framework(run, install, tmp_path):
    (marks := tmp_path / "marks").mkdir()
    install("library", "try: import framework\nexcept Exception: VALUE = 'without it'")
    install(
        "framework", f"open(f'{marks}/{{PID}}-{{os.getenv(\"FLAGS_rank\")}}', 'w').close()\nimport library"
    )
    assert run(library) == [(None, False)]
    assert {mark.name.partition("-")[2] for mark in marks.iterdir()} == {"rank0"}


def test_no_rank_is_forked_from_a_process_in_which_a_hook_has_loaded_the_framework(new_launcher, install):
    class Careless(Hook):
        def __reduce__(self):
            return eval, ("__import__('framework') and __import__('harness.launch').launch.Hook()",)

    assert new_launcher(hooks=[Careless(), Stack()], start="spawn")(library) == [(None, False)]


def test_a_library_may_look_for_the_framework(run, install):
    install("library", "import importlib.util\nVALUE = bool(importlib.util.find_spec('framework'))")
    assert run(library) == [(True, True)]


def test_no_rank_is_forked_from_a_process_that_has_loaded_cuda(run, install, tmp_path):
    stand_in = shutil.copy(_ctypes.__file__, tmp_path / "libcuda.so.1")
    install("library", f"import ctypes\nctypes.CDLL('{stand_in}')")
    assert run(library) == [(None, False)]


def test_the_job_after_a_library_servers_death_runs(run):
    (pid,) = run(lambda spec: sys.modules["library"].PID)
    os.kill(pid, signal.SIGKILL)
    wait_for(lambda: not alive(pid))
    assert [run(library)[0][1] for _ in range(3)][-1] is False


@pytest.mark.parametrize("kill", [False, True], ids=["closed", "server-killed"])
def test_no_process_or_folder_is_left(install, tmp_path, kill):
    with Launcher(hooks=[Stack()], start="spawn") as launcher:
        [(server, scratch), _] = launcher.run(
            lambda spec: (os.getppid(), spec.scratch), 2, folder=tmp_path / "logs", timeout=PATIENCE
        )
        children = psutil.Process(server).children(recursive=True)
        assert len(children) == 4, "two library servers, and two standby ranks"
        if kill:
            os.kill(server, signal.SIGKILL)
    assert not any(alive(child.pid) for child in children)
    assert not scratch.parent.exists()


def test_paddles_ranks_inherit_its_libraries_and_import_what_a_new_interpreter_does(new_launcher):
    class Unshared(PaddleHook):
        def libraries(self):
            return ()

    def job(spec):
        server = psutil.Process(os.getppid())
        mapped = [" ".join(m.path for m in each.memory_maps()) for each in (server, *holders(server))]
        assert not any("libpaddle" in paths for paths in mapped)
        packages = {name.partition(".")[0] for name in sys.modules} - sys.stdlib_module_names
        return "harness.launch.libraries" in sys.modules, packages, os.getenv("HF_UPDATE_DOWNLOAD_COUNTS")

    def holders(server):
        return sorted(server.children(), key=lambda child: child.create_time())[:2] if forking else []

    forking = True
    [(forked, *imported)] = new_launcher(hooks=[PaddleHook()], start="spawn")(job)
    forking = False
    [(control, *expected)] = new_launcher(hooks=[Unshared()], start="spawn")(job)
    assert (forked, control) == (True, False)
    assert imported == expected
    assert {"paddlenlp", "pandas"} <= imported[0]
