"""The gate finds every case of a checkout, or says which it left out."""

import pytest

from harness.coverage.patch.checkout import Checkout
from harness.gate.discovery import case_files
from tests.coverage.project import cases, gate, open_pull_request, outcomes, problems

FAILS = "import pytest\n@pytest.mark.multigpu\ndef test_{}():\n    assert False\n"
#: The built-in cases are deselected, since they take minutes.
OWN_ONLY = ("--deselect", "cases/", "-n0")


def test_no_setting_of_the_checkout_hides_a_case(repository):
    places = ["outside", "tests/ignored", "tests/dist", "tests/keyword", "tests/deselected", "tests/listed"]
    names = [place.rpartition("/")[2] for place in places]
    files = {f"{place}/test_{name}.py": FAILS.format(name) for place, name in zip(places, names, strict=True)}
    files |= {
        "tests/conftest.py": "collect_ignore = ['listed']",
        "tests/test_by_name.py": "def test_by_name(request):\n    request.getfixturevalue('parity')()",
        "tests/test_unrelated.py": "import absent",
        "tools/test_script.py": "raise SystemExit(3)",
    }
    addopts = "--ignore=tests/ignored -k 'not keyword' --deselect tests/deselected"
    open_pull_request(repository, head=files, testpaths="tests", addopts=addopts)
    ran = gate(repository, pytest_args=OWN_ONLY)
    failed = {f"test_{name}": "failed" for name in (*names, "by_name")}
    assert (ran.status, outcomes(ran)) == (1, failed | {"test_total": "passed"}), ran.output

    ran = gate(repository, pytest_args=("tests", "--ignore=tests/dist", "-k", "total or dist", "-n2"))
    assert (ran.status, outcomes(ran)) == (0, {"test_total": "passed"})
    assert "the command line deselected 5 of the cases" in ran.comment


def test_a_case_that_cannot_be_run_is_named(repository):
    files = {
        "tests/test_broken.py": "import absent\ndef test_a(parity): ...",
        "tests/test_skipped.py": "import pytest\npytest.importorskip('absent')\ndef test_b(launch): ...",
        "tests/test_dropped.py": cases("def test_dropped(): ..."),
        "conftest.py": "def pytest_collection_modifyitems(items):\n"
        "    items[:] = [item for item in items if 'dropped' not in item.name]",
    }
    open_pull_request(repository, head=files)
    said = problems(ran := gate(repository))
    assert "tests/test_broken.py does not import (ModuleNotFoundError: No module named 'absent')" in said
    assert "tests/test_skipped.py was skipped (could not import 'absent'" in said
    assert "test_dropped was skipped (a conftest.py or a plugin deselected it)" in said
    assert outcomes(ran)["test_total"] == "passed"

    repository.write({"tests/conftest.py": "import missing"})
    said = problems(gate(repository))
    assert "tests/conftest.py does not import (ModuleNotFoundError: No module named 'missing'" in said


def test_a_package_named_harness_gets_a_message(repository):
    open_pull_request(repository, head={"harness/__init__.py": ""})
    assert "that name imports" in problems(ran := gate(repository))
    assert "Traceback" not in ran.output


FIXTURE = "import pytest\n@pytest.fixture\ndef check(parity): ..."


@pytest.mark.parametrize(
    "files",
    [
        {
            "t/conftest.py": FIXTURE,
            "t/u/test_a.py": "def test_a(check): ...",
            "test_no.py": "def test(check): ...",
        },
        {"plugin.py": FIXTURE.replace("fixture", "fixture(name='ok')"), "test_a.py": "def test_a(ok): ..."},
        {"fix.py": FIXTURE, "conftest.py": "from fix import *", "test_a.py": "def test_a(check): ..."},
        {"t/conftest.py": FIXTURE.replace("fixture", "fixture(autouse=True)"), "t/test_a.py": ""},
        {
            "t/conftest.py": "def pytest_itemcollected(item):\n    item.add_marker('multigpu')",
            "t/test_a.py": "",
        },
        {
            "marks.py": "import pytest\nslow = pytest.mark.multigpu",
            "test_a.py": "from marks import slow as s",
        },
        {"test_a.py": "import pytest\n@pytest.mark.usefixtures('launch')\ndef test_a(): ..."},
        {"test_a.py": "def test_a(parity:"},
        {
            "lib/base.py": "class Base:\n    def test_a(self, parity): ...",
            "lib/__init__.py": "from .base import *",
            "test_a.py": "import lib\nclass TestA(lib.Base): ...",
            "test_no.py": "class Base: ...",
        },
        {
            "check_a.py": "def test_a(launch): ...",
            "test_no.py": "# multigpu\ndef test_parity():\n    launch()",
        },
    ],
)
def test_the_files_that_may_hold_a_case(repository, files):
    repository.commit({"test_plain.py": "import absent\ndef test_plain(): ...", **files})
    found = case_files(Checkout.around(repository.root), ["check_*.py"])
    assert [file.name.partition("_")[2] for file in found] == ["a.py"]
