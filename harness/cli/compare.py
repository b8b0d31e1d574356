"""``multigpu compare``: judge one stored trace against another."""

import argparse
from pathlib import Path

from harness import stored
from harness.cli import command_parser

_EXAMPLE = """multigpu compare traces/single traces/tp2
multigpu compare before after --tolerance 'grad *norm*=1e-4' --json verdict.json"""


def _override(text: str) -> tuple[str, list[float]]:
    pattern, _, numbers = text.rpartition("=")
    try:
        if pattern:
            return pattern, [float(number) for number in numbers.split(",", 1)]
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"{text!r} is not PATTERN=RTOL or PATTERN=RTOL,ATOL")


def main(arguments: list[str]) -> int:
    parser = command_parser("compare", _EXAMPLE)
    parser.add_argument("baseline", type=Path, help="the folder of the trace that is taken as right")
    parser.add_argument("other", type=Path, help="the folder of the trace to judge, of any layout")
    parser.add_argument(
        "--tolerance",
        action="append",
        type=_override,
        default=[],
        metavar="PATTERN=RTOL[,ATOL]",
        help="the allowance of the names that match; may be repeated",
    )
    parser.add_argument("--json", type=Path, metavar="FILE", help="write the verdict here too")
    options = parser.parse_args(arguments)

    from harness.compare.calibration import read_calibration
    from harness.compare.explanation import describe
    from harness.compare.stages.whole_run import judge_run
    from harness.compare.tolerances import Tolerance
    from harness.trace.reader import read_trace

    if options.json:
        # An earlier verdict must not outlive a comparison that reaches none.
        options.json.parent.mkdir(parents=True, exist_ok=True)
        options.json.unlink(missing_ok=True)
    overrides = {pattern: Tolerance(*numbers) for pattern, numbers in options.tolerance}
    baseline, other = (read_trace(folder, verify=True) for folder in (options.baseline, options.other))
    if baseline.folder.samefile(other.folder):
        parser.error(f"both traces are {baseline.folder}, and a trace always matches itself")
    if baseline.facts.get("stock_gradients") != other.facts.get("stock_gradients"):
        parser.error("only one trace is from `multigpu record`, and the other applied different gradients")
    calibration = read_calibration(baseline, other.followed)
    verdict = judge_run(baseline, other, calibration, overrides)
    for role, trace in (("baseline:", baseline), ("other:", other)):
        print(
            f"{role:10}{trace.folder} ({trace.layout} on {trace.ranks[0].device}, seed {trace.ranks[0].seed})"
        )
    print(describe(verdict))
    if options.json:
        document = {"format": "multigpu-verdict", "version": 1, "passed": verdict.passed, **vars(verdict)}
        stored.write_text(options.json, stored.dumps(document) + "\n")
    if verdict.passed:
        return 0
    return 1 if any(not check.too_noisy for check in verdict.failures) else 2
