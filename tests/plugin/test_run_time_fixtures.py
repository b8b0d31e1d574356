"""A test that asks for one of our fixtures while it runs is a case from collection on."""

TESTS = """
import pytest

NAME = "launch"

def fetch(req, name):
    return req.getfixturevalue(name)

@pytest.fixture
def indirect(request):
    return request.getfixturevalue("parity")

@pytest.fixture
def wrapper(launch): ...

def test_direct(request): request.getfixturevalue("parity")
def test_constant(request): request.getfixturevalue(NAME)
def test_helper(request): fetch(request, "parity")
def test_fixture(indirect): ...
def test_wrapper(request): request.getfixturevalue("wrapper")
def test_plain(request): assert request.node.name != "parity"

@pytest.mark.parametrize("name", ["parity", "tmp_path"])
def test_parameter(request, name): request.getfixturevalue(name)

class TestOwn:
    @pytest.fixture
    def parity(self): ...
    def test_own(self, request): request.getfixturevalue("parity")
"""


def test_the_marker_selects_them(pytester):
    pytester.makepyfile(TESTS)
    result = pytester.runpytest("--collect-only", "-q", "-m", "multigpu")
    selected = [line.partition("::test_")[2] for line in result.outlines if "::" in line]
    assert selected == ["direct", "constant", "helper", "fixture", "wrapper", "parameter[parity]"]
