"""Counts the false alarms of the Llama and KTO layouts, over many seeds or on a larger model.

    python -m benchmarks.false_alarms --seeds 20
    python -m benchmarks.false_alarms --seeds 1 --wider 8 --deeper 4
    python -m benchmarks.false_alarms --seeds 10 --precision bfloat16

Nothing is planted, so every failure is a false alarm, and so is a tensor that is too noisy to judge.
In half precision it also finds, from the same traces, the smallest error of one gradient that always fails.
"""

from __future__ import annotations

import argparse
import functools
import sys
import tempfile
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import Any

from benchmarks import half_precision
from benchmarks.comparisons import comparison
from cases.kto.settings import Setup
from cases.recipe import Recipe
from harness.compare.explanation import describe
from harness.compare.precision import HALF
from harness.compare.verdict import Check
from harness.parity import ParityResult, Runner
from harness.trace.names import kind_of

LLAMA = ("tp2-sp-pir", "tp4-sp-pir", "dp2-tp2-sp-pir", "dp2-tp2-pp2-sp-pir", "tp2-sp", "dp2-tp2-sp")
AUTO_TRAINER = ("tp2-sp-pir-stored", "dp2-tp2-sp-pir-recompute", "tp2-pp2-sp-pir-recompute")
KTO = ("dp2-dense", "tp2-dense-gathered", "tp2-sp-dense", "dp2-tp2-dense")
CASES = (
    *(f"llama_pir_sp/test_llama.py::test_llama[{row}]" for row in LLAMA),
    *(f"llama_pir_sp/test_llama.py::test_auto_trainer[{row}]" for row in AUTO_TRAINER),
    *(f"kto/test_trainer.py::test_kto[{row}]" for row in KTO),
)


def enlarged(value: Any, wider: int, deeper: int) -> Any:
    """A job, or one of its arguments, with each recipe in it made larger."""
    again = functools.partial(enlarged, wider=wider, deeper=deeper)
    match value:
        case Recipe(hidden=hidden, intermediate=intermediate, layers=layers):
            return replace(
                value, hidden=hidden * wider, intermediate=intermediate * wider, layers=layers * deeper
            )
        case Setup(recipe=recipe):
            return replace(value, recipe=again(recipe))
        case functools.partial(func=function, args=arguments, keywords=keywords):
            return functools.partial(function, *again(arguments), **keywords)
        case tuple():
            return tuple(map(again, value))
    return value


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--seeds", type=int, default=20, help="how many seeds")
    parser.add_argument("--first-seed", type=int, default=1)
    parser.add_argument("--wider", type=int, default=1)
    parser.add_argument("--deeper", type=int, default=1)
    parser.add_argument("--precision", choices=HALF, help="run the cases in this precision instead")
    parser.add_argument("-k", default="", metavar="TEXT", help="only the cases whose id holds this")
    options = parser.parse_args()
    resized = functools.partial(enlarged, wider=options.wider, deeper=options.deeper)
    if options.precision:
        asked = {k: v for k, v in half_precision.comparisons(options.precision).items() if options.k in k}
    else:
        asked = {case.partition("::")[2]: comparison(case) for case in CASES if options.k in case}
    alarms, runs, checks = 0, 0, []
    caught: list[tuple[float, str]] = []

    def try_errors(result: ParityResult) -> None:
        least = half_precision.smallest_caught(result) if options.precision else {}
        caught.extend((error, f"{name}, {label}") for name, error in least.items())

    with tempfile.TemporaryDirectory() as folder, closing(Runner(Path(folder), timeout=1200)) as runner:
        for runner.seed in range(options.first_seed, options.first_seed + options.seeds):
            for name, plain in asked.items():
                label = f"seed {runner.seed} {name}"
                sized = replace(plain, job=resized(plain.job), baseline=resized(plain.baseline))
                verdict = sized.verdict(runner, look=try_errors)
                print(label, _share(verdict.worst) if verdict.passed else describe(verdict), flush=True)
                alarms, runs = alarms + (not verdict.passed), runs + 1
                checks += [(check, label) for check in verdict.checks]
    print(f"\n{alarms} false alarms in {runs} comparisons of {len(checks)} tensors")
    for kind in dict.fromkeys(kind_of(check.name) for check, _ in checks if check.allowed):
        check, label = max((c for c in checks if kind_of(c[0].name) == kind), key=lambda c: c[0].ratio)
        print(f"worst {kind}: {_share(check)}, {label}")
    if caught:
        print(
            f"the median of {len(caught)} gradients fails from {sorted(caught)[len(caught) // 2][0]:.2%} off"
        )
        print(
            *(f"fails only from {error:.2%} off: {where}" for error, where in sorted(caught)[-5:]), sep="\n"
        )
    return 1 if alarms or not runs else 0


def _share(check: Check) -> str:
    return f"{check.ratio:.0%} of its allowance ({check.name}, step {check.step})"


if __name__ == "__main__":
    sys.exit(main())
