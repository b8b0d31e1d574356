"""The ``multigpu`` command. Exit 0: passed. 1: a check failed. 2: it could not judge."""

import argparse
import importlib
import sys
from collections.abc import Sequence

from harness import log
from harness.errors import HarnessError

#: Each has a module in `harness.cli` with ``main(arguments) -> int``, imported only when it is run.
COMMANDS = {
    "run": "run the built-in cases, from any folder",
    "gate": "run the cases with coverage against a checkout, and judge both",
    "coverage": "judge patch and project coverage offline, by codecov.yml",
    "comment": "post a verdict on a pull request, in place of the last one",
    "upload": "send a coverage report to Codecov",
    "record": "run a job or a training script and write its trace",
    "compare": "judge one trace against another",
    "doctor": "check the install, the devices and a two-rank job",
}


def main(argv: Sequence[str] | None = None) -> int:
    # A file name that the locale cannot encode must not stop the verdict from being printed.
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    arguments = list(sys.argv[1:] if argv is None else argv)
    listing = "\n".join(f"  {name:<10}{purpose}" for name, purpose in COMMANDS.items())
    parser = argparse.ArgumentParser(
        prog="multigpu",
        usage="multigpu COMMAND [arguments]",
        description=f"Check that parallel jobs compute what one card computes.\n\ncommands:\n{listing}",
        epilog="exit status: 0 passed, 1 a check failed, 2 it could not judge\n\n"
        "example:\n  multigpu gate --base origin/develop --source paddlenlp",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("command", choices=COMMANDS, metavar="COMMAND", help="each has its own --help")
    command = parser.parse_args(arguments[:1]).command
    try:
        log.start()
        status: int = importlib.import_module(f"harness.cli.{command}").main(arguments[1:])
    except (HarnessError, OSError) as error:
        print(f"multigpu {command}: {error}", file=sys.stderr)
        return 2
    except Exception:
        # Python's own status for this is 1, which would read as a failed check.
        import traceback

        traceback.print_exc()
        print(f"multigpu {command}: stopped by the error above, with no verdict", file=sys.stderr)
        return 2
    return status


def command_parser(name: str, example: str) -> argparse.ArgumentParser:
    """A parser whose ``--help`` gives the command's purpose and an example."""
    purpose = COMMANDS[name]
    return argparse.ArgumentParser(
        prog=f"multigpu {name}",
        description=f"{purpose[0].upper()}{purpose[1:]}.",
        epilog="example:\n" + "\n".join(f"  {line}" for line in example.splitlines()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
