"""The gate with a warm cache against the whole gate, on a copy of the installed PaddleNLP.

python -m benchmarks.reuse FOLDER [--mutants RESULTS ...] [-- pytest arguments]

It times the whole gate, a patch to the docs and a patch to Bloom, and checks that each reuses the same
outcomes. Then it makes edits that must not be reused, and asks the cache about each without running a case.
RESULTS are the files of benchmarks.mutants.
"""

import argparse
import functools
import json
import os
import subprocess
import sys
import time
from collections import Counter
from contextlib import contextmanager
from pathlib import Path

from benchmarks.compared_statements import PACKAGE, copy_package
from benchmarks.mutants.__main__ import read_results
from benchmarks.mutants.operators import as_edit
from harness.cli.delivery import split_passed_on
from harness.gate.pytest_settings import PytestSettings
from harness.gate.reuse.cache import ResultCache
from harness.gate.reuse.store import Store
from harness.gate.target import Target

BLOOM = f"{PACKAGE}/transformers/bloom/modeling.py"
LOGITS = "    if is_fleet_init and world_size > 1:"
#: Each of these can change what an import does, so no case that loaded the file may be reused.
AT_IMPORT = {
    "a constant": (BLOOM, '"BloomModel",', '"BloomMLP",'),
    "a default argument": (BLOOM, "parallel_output=True)", "parallel_output=False)"),
    "a decorator": (BLOOM, "    @staticmethod\n", "    @classmethod\n"),
    "a base class": (BLOOM, "class BloomMLP(nn.Layer)", "class BloomMLP(nn.Sequential)"),
    "an import-time patch": (BLOOM, "\n__all__ = [", "\npaddle.tanh = paddle.sin\n__all__ = ["),
}


@contextmanager
def written(root, path, text):
    before = (root / path).read_bytes() if (root / path).exists() else None
    (root / path).write_text(text)
    try:
        yield
    finally:
        (root / path).unlink() if before is None else (root / path).write_bytes(before)


def edited(root, path, old, new):
    text = (root / path).read_text()
    assert old in text, f"{path} does not have {old!r}"
    return written(root, path, text.replace(old, new, 1))


def gate(root, arguments, *options):
    """Its seconds, those until it announced a failure, and its verdict."""
    command = [sys.executable, "-m", "harness", "gate", "--base=HEAD", f"--source={PACKAGE}", *options]
    started, red = time.perf_counter(), None
    with subprocess.Popen(
        [*command, "--", *arguments], cwd=root, stdout=subprocess.PIPE, text=True
    ) as process:
        for line in process.stdout:
            red = red or (time.perf_counter() - started if line.startswith("the gate will fail") else None)
    return time.perf_counter() - started, red, json.loads((root / ".multigpu/verdict.json").read_text())


def outcomes(verdict):
    return {case["id"]: case["outcome"] for case in verdict["cases"]}


def time_patches(root, arguments):
    whole, _, expected = gate(root, arguments, "--no-reuse")
    print(f"the whole gate: {whole:.1f} s, {dict(Counter(outcomes(expected).values()))}")
    print(*expected["problems"], *expected["notes"], sep="\n", flush=True)
    patches = {
        "the docs": lambda: written(root, "README.md", "New words.\n"),
        "a function of Bloom": lambda: edited(
            root, BLOOM, LOGITS, "    if world_size > 1 and is_fleet_init:"
        ),
        "a fault in Bloom": lambda: edited(root, BLOOM, LOGITS, f"    x = x * world_size\n{LOGITS}"),
    }
    for name, patch in patches.items():
        with patch():
            seconds, red, verdict = gate(root, arguments)
        ran = sum(not case["reused"] for case in verdict["cases"])
        differ = len(outcomes(verdict).items() - outcomes(expected).items())
        print(
            f"{name}: {seconds:.1f} s, {whole / seconds:.1f}x; {ran} cases ran, {differ} outcomes differ",
            end="",
        )
        print(f"; exit {verdict['exit_status']}" + (f", red after {red:.1f} s" if red else ""), flush=True)


def check_edits(checkout, arguments, results):
    os.chdir(root := checkout.root)
    Store.load = functools.cache(lambda self, *what, load=Store.load: load(self, *what))
    target, settings = (
        Target.of(checkout, [PACKAGE], None, ()),
        PytestSettings.read(checkout, "HEAD", arguments),
    )

    def reusable():
        return set(ResultCache(target, settings, arguments, (), (), reuse=True).hits)

    known = reusable()
    for name, edit in AT_IMPORT.items():
        with edited(root, *edit):
            print(f"{name}: {len(reusable())} of {len(known)} cases would be reused", flush=True)
    stale, checked, shares = [], 0, []
    for result in results:
        with written(root, *as_edit(result.mutant, root)):
            hits = reusable()
        reaching = known.intersection([result.case, *result.green])
        stale += [f"{result.mutant}: {case}" for case in reaching & hits]
        checked += bool(reaching)
        shares.append(len(hits) / len(known))
    if results:
        print(
            f"{checked} of {len(results)} mutants ran in a case that the cache holds; "
            f"{len(stale)} such cases would be reused"
        )
        print(
            f"the median mutant reuses {sorted(shares)[len(shares) // 2]:.0%} of the cases", *stale, sep="\n"
        )


def main():
    own, arguments = split_passed_on(sys.argv[1:])
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=lambda text: Path(text).resolve())
    parser.add_argument("--mutants", type=Path, nargs="+", default=[], metavar="RESULTS")
    parser.add_argument(
        "--edits-only", action="store_true", help="use the cache that an earlier run left in FOLDER"
    )
    options = parser.parse_args(own)
    results = [result for file in options.mutants for result in read_results(file)]
    os.environ["XDG_CACHE_HOME"] = str(options.folder / "cache")
    checkout = copy_package(options.folder / "checkout")
    if not options.edits_only:
        time_patches(checkout.root, arguments)
    check_edits(checkout, arguments, results)


if __name__ == "__main__":
    main()
