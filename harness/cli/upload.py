"""``multigpu upload``: send a coverage report to Codecov."""

from pathlib import Path

from harness.cli import command_parser
from harness.cli.delivery import split_passed_on
from harness.errors import HarnessError


def main(arguments: list[str]) -> int:
    parser = command_parser(
        "upload", "CODECOV_TOKEN=... multigpu upload --report coverage.xml -- --flag multigpu"
    )
    add = parser.add_argument
    add("--report", type=Path, metavar="FILE", help="Cobertura XML (default: the gate's, else coverage.xml)")
    add("--sha", help="the commit that was measured (default: the one that the report names, else HEAD)")
    add("--slug", metavar="OWNER/NAME", help="the repository (default: the CI's, or the git remote's)")
    add("--url", help="a self-hosted Codecov")
    add("--timeout", type=float, default=120, metavar="SECONDS", help="default: 120")
    own, for_client = split_passed_on(arguments)
    options = parser.parse_args(own)

    from harness.coverage.patch.checkout import Checkout
    from harness.coverage.patch.cobertura import read_cobertura
    from harness.coverage.patch.codecov_client import Upload, send

    gates = Path(".multigpu", "coverage.xml")
    file = options.report or (gates if gates.is_file() else Path("coverage.xml"))
    report = read_cobertura(file)
    if not report.files:
        raise HarnessError(f"{file} covers no file: check the `source` with which it was measured")
    checkout = Checkout.around(Path.cwd())
    measured = report.header.get("commit")
    if measured and options.sha and measured != options.sha:
        raise HarnessError(
            f"{file} was measured on {measured}, not on {options.sha}: run the gate on that commit"
        )
    commit = options.sha or measured or checkout.head
    print(send(Upload(file, commit, options.slug, options.url, for_client), checkout.root, options.timeout))
    print(f"uploaded {file} for {commit}")
    return 0
