"""Options, their ini twins, and the report folder."""

import os

import pytest

from harness.parity.folders import claim_run_folder
from harness.plugin.options import read_options

GIVEN = {
    "device": ("CPU", "cpu"),
    "timeout": ("12.5", 12.5),
    "start": ("spawn", "spawn"),
    "seed": ("3", 3),
    "preload": ("json,csv", ("json", "csv")),
    "fixed_bugs": ("notice", "notice"),
}


@pytest.fixture
def settings(pytester):
    return lambda *options: read_options(pytester.parseconfig(*options))


def test_the_defaults(settings, pytester):
    assert settings() == ("auto", None, pytester.path / ".multigpu", None, 0, None, "fail", (), None)


@pytest.mark.parametrize("where", ["options", "ini", "pyproject"])
def test_each_option_has_a_twin(settings, pytester, where):
    lines = "\n".join(f"multigpu_{name} = {text}" for name, (text, _) in GIVEN.items())
    options = [f"--multigpu-{name.replace('_', '-')}={text}" for name, (text, _) in GIVEN.items()]
    if where == "ini":
        pytester.makeini(f"[pytest]\n{lines}")
    if where == "pyproject":
        lines = "\n".join(f"multigpu_{name} = '{text}'" for name, (text, _) in GIVEN.items())
        pytester.makepyprojecttoml(f"[tool.pytest.ini_options]\n{lines}")
    found = settings(*(options if where == "options" else ()))
    assert {name: getattr(found, name) for name in GIVEN} == {name: pair[1] for name, pair in GIVEN.items()}


@pytest.mark.skipif(pytest.version_tuple < (9,), reason="pytest 9 brought native TOML tables")
def test_a_native_toml_table_takes_numbers_and_lists(settings, pytester):
    pytester.makepyprojecttoml("[tool.pytest]\nmultigpu_timeout = 30\nmultigpu_preload = ['json', 'csv']")
    assert (settings().timeout, settings().preload) == (30, ("json", "csv"))


def test_an_option_wins_and_each_path_is_read_from_where_it_was_written(settings, pytester, monkeypatch):
    pytester.makeini("[pytest]\nmultigpu_seed = 3\nmultigpu_report = out\nmultigpu_preload = json")
    monkeypatch.chdir(pytester.mkdir("inner"))
    assert settings().report == pytester.path / "out"
    found = settings("--multigpu-seed=0", "--multigpu-report=out", "--multigpu-preload=")
    assert (found.seed, found.report, found.preload) == (0, pytester.path / "inner/out", ())


@pytest.mark.parametrize(
    ("option", "message"),
    [
        ("--multigpu-device=tpu", "--multigpu-device is 'tpu': choose auto or gpu or cpu"),
        ("--multigpu-timeout=0", "give a number of seconds above 0"),
        ("--multigpu-timeout=nan", "give a number of seconds above 0"),
        ("--multigpu-seed=-1", "give a whole number"),
        ("--multigpu-report=tox.ini/out", "give a folder, not a file"),
        ("-omultigpu_start=thread", "multigpu_start is 'thread': choose fork or spawn"),
    ],
)
def test_a_bad_value_is_a_usage_error(settings, pytester, option, message):
    pytester.makeini("[pytest]")
    with pytest.raises(pytest.UsageError, match=message):
        settings(option)


def test_old_runs_are_cleared_but_not_a_live_one_or_a_users_file(tmp_path):
    def finished(name):
        folder, claim = claim_run_folder(tmp_path, name)
        (folder / "job").mkdir()
        for file in ("job/workerlog.0", "job/rank0.json", "job/rank0.safetensors", ".job.returned"):
            (folder / file).touch()
        return folder, claim

    live, held = finished("live")
    with held:
        (old, first), (kept, second) = finished("old"), finished("kept")
        (kept / "job/notes.txt").touch()
        first.close()
        second.close()
        newest, claim = finished("newest")
        claim.close()
        os.utime(newest, (2**32, 2**32))
        claim_run_folder(tmp_path, "now")[1].close()
    assert not old.exists()
    assert [path.name for path in kept.rglob("*") if path.is_file()] == ["notes.txt"]
    assert (live / "job/workerlog.0").exists()
    assert (newest / "job/workerlog.0").exists()
