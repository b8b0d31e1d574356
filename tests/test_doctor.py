"""``multigpu doctor``, in this environment and in broken ones."""

import importlib.metadata
import os
import subprocess
import sys
import sysconfig
import venv
from importlib.util import find_spec
from pathlib import Path

import pytest

from harness.cli import main
from harness.paddle.setup.requirements import problems
from tests.launch.support import stand_in_gpus, uuid_of

GOOD = {
    "paddlepaddle": "3.3.1",
    "paddlenlp": "3.0.0b4",
    "aistudio-sdk": "0.2.6",
    "datasets": "3.6.0",
    "numpy": "1.26.4",
    "pyarrow": "20.0.0",
    "pip": "25.0",
    "setuptools": "80.0",
}
needs_paddle = pytest.mark.skipif(not find_spec("paddle"), reason="needs Paddle")


def diagnose(changes):
    versions = {name: version for name, version in (GOOD | changes).items() if version}
    return [problem for problem in problems(versions) if "bytecode" not in problem.what]


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"paddlepaddle": "0.0.0"},
        {"paddlepaddle": None, "paddlepaddle-gpu": "3.3.0"},
        {"paddlenlp": None, "paddleformers": "1.2.0", "numpy": "2.2.0"},
    ],
)
def test_a_good_install_has_no_problem(changes):
    assert diagnose(changes) == []


@pytest.mark.parametrize(
    ("changes", "remedy", "fatal"),
    [
        ({"paddlepaddle-gpu": "3.3.0"}, "pip uninstall paddlepaddle paddlepaddle-gpu", True),
        ({"paddlepaddle": None}, "pytest-multigpu[cpu]", False),
        ({"paddlepaddle": "3.1.0"}, "pip install 'paddlepaddle<3.4,>=3.3'", True),
        ({"paddlepaddle": None, "paddlepaddle-gpu": "2.6.2"}, "Paddle's own index", True),
        ({"paddlepaddle": None, "paddlepaddle-gpu": "3.2.0"}, "Paddle's own index", False),
        ({"paddleformers": "1.2.0"}, "an environment of its own", True),
        ({"aistudio-sdk": "0.3.8"}, "pip install 'aistudio-sdk==0.2.6'", True),
        ({"pyarrow": "21.0.0"}, "pip install 'pyarrow<21'", True),
        ({"datasets": "4.0.0"}, "pip install 'datasets<4,>=2.21'", True),
        ({"datasets": "2.14.4"}, "pip install 'datasets<4,>=2.21'", True),
        ({"numpy": "2.0.0"}, "pip install 'numpy<2'", True),
        ({"numpy": "2.0.0", "paddlenlp": "3.0.0b4.post20250825"}, "pip install 'numpy<2'", False),
        ({"pip": None}, "ensurepip", True),
        ({"setuptools": None}, "pip install 'setuptools'", True),
    ],
)
def test_each_bad_install_has_its_remedy(changes, remedy, fatal):
    (problem,) = diagnose(changes)
    assert remedy in problem.remedy
    assert problem.fatal == fatal


def test_python_3_13_is_named(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(sys, "version_info", (3, 13, 0))
        (problem,) = diagnose({})
    assert problem.fatal
    assert "3.12" in problem.remedy


@needs_paddle
def test_this_environment_passes_with_a_real_all_reduce(capsys):
    assert main(["doctor", "--device=cpu"]) == 0
    output = capsys.readouterr().out
    assert f"numpy {importlib.metadata.version('numpy')}\n" in output
    assert "backend   CPU ranks" in output
    assert "ok        a matrix product on one rank" in output
    assert "ok        paddlenlp loads a JSON data set" in output
    assert "ok        an all-reduce on two ranks\nresult    passed" in output


@needs_paddle
def test_a_wrong_sum_fails(capsys, monkeypatch):
    monkeypatch.setattr("harness.cli.doctor.all_reduce", lambda rank: rank.index + 1)
    monkeypatch.setattr("harness.cli.doctor.find_spec", lambda name: name == "paddle" or None)
    assert main(["doctor", "--device=cpu"]) == 1
    assert "gave [1, 2], not [3, 3]" in capsys.readouterr().out


@needs_paddle
def test_a_loader_that_imports_but_cannot_read_json_fails(capsys, monkeypatch, tmp_path):
    (tmp_path / "sitecustomize.py").write_text(
        "import wrapt\n"
        "@wrapt.when_imported('datasets.packaged_modules.json.json')\n"
        "def take_no_options(module):\n"
        "    module.JsonConfig.__init__ = lambda self: None\n"
    )
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    assert main(["doctor", "--device=cpu"]) == 1
    output = capsys.readouterr().out
    assert "ok        import paddlenlp.trainer" in output
    assert "PROBLEM   paddlenlp loads a JSON data set: rank 0 of 1 raised TypeError" in output


def test_one_gpu_is_listed_but_cannot_judge_two_ranks(capsys, monkeypatch):
    stand_in_gpus(["H100"], monkeypatch.setattr)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr("harness.cli.doctor.find_spec", lambda name: None)
    monkeypatch.setattr("harness.paddle.environment.choose_device", lambda requested: "gpu")
    assert main(["doctor"]) == 2
    output, errors = capsys.readouterr()
    assert f"{uuid_of(0)}: H100, 80 GiB\nbackend   GPU ranks, with NCCL" in output
    assert "the two-rank job needs 2 GPUs, and this machine has 1" in errors


@pytest.fixture
def site(tmp_path):
    """The packages of a new environment: all of this one's but Paddle's."""
    venv.create(tmp_path, symlinks=True)
    (site,) = tmp_path.glob("lib/python*/site-packages")
    for package in Path(sysconfig.get_path("purelib")).iterdir():
        if not package.name.startswith("paddle"):
            (site / package.name).symlink_to(package)
    return site


def doctor(site, name=None, source=None):
    if name:
        (info := site / f"{name.replace('-', '_')}-3.3.1.dist-info").mkdir()
        (info / "METADATA").write_text(f"Name: {name}\nVersion: 3.3.1\n")
        (site / "paddle").mkdir()
        (site / "paddle/__init__.py").write_text(source)
    command = [site.parents[2] / "bin/python", "-m", "harness", "doctor"]
    environment = {**os.environ, "CUDA_VISIBLE_DEVICES": ""}
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=300, check=False)
    return done.returncode, done.stdout + done.stderr


def test_without_paddle_the_launcher_alone_is_tried(site):
    status, output = doctor(site)
    assert "warning   Paddle is not installed" in output
    assert "ok        two ranks without Paddle" in output
    assert status == 0


def test_a_cuda_build_with_no_gpu_fails(site):
    status, output = doctor(site, "paddlepaddle-gpu", "")
    assert "PROBLEM   the installed Paddle is a CUDA build, but no GPU is visible" in output
    assert status == 1


def test_a_paddle_that_does_not_import_fails_with_its_error(site):
    status, output = doctor(site, "paddlepaddle", "raise ImportError('libgomp.so.1: cannot open')")
    assert "the imports that ranks need failed: ImportError: libgomp.so.1" in output
    assert f"-m compileall -q -j0 {site}/paddle" in output
    assert status == 1


def test_help_has_an_example(capsys):
    with pytest.raises(SystemExit, match="0"):
        main(["doctor", "--help"])
    assert "example:\n  multigpu doctor" in capsys.readouterr().out
