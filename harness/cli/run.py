"""``multigpu run``: the built-in cases."""

from importlib.util import find_spec

from harness.cli import command_parser
from harness.errors import HarnessError

_EXAMPLE = """multigpu run
multigpu run kto -k tp2 --multigpu-device=cpu"""


def main(arguments: list[str]) -> int:
    if {"-h", "--help"} & set(arguments):
        parser = command_parser("run", _EXAMPLE)
        parser.add_argument(
            "pytest_args", nargs="*", help="for pytest; paths are read from the cases' folder"
        )
        parser.parse_args(["--help"])
    for package in ("paddle", "paddlenlp"):
        if find_spec(package) is None and find_spec("paddleformers") is None:
            raise HarnessError(f"the cases need {package}: install it, or pip install 'pytest-multigpu[cpu]'")

    import pytest

    from harness.builtin import pytest_arguments

    class Watcher:
        judged = False

        def pytest_sessionstart(self, session: pytest.Session) -> None:
            self.judged = session.config.option.collectonly

        def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
            self.judged |= report.when == "call" and (not report.skipped or hasattr(report, "wasxfail"))

    status = pytest.main(pytest_arguments(arguments), plugins=[watcher := Watcher()])
    if status == pytest.ExitCode.OK and not watcher.judged:
        raise HarnessError("no case ran, so nothing was checked")
    return min(int(status), 2)
