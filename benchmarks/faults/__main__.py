"""Plants each fault, and reports whether its case catches and locates it, and whether a final loss would.

python -m benchmarks.faults [--table reported|own|fresh|half|stages|later] [-k TEXT] [-v]
"""

from __future__ import annotations

import argparse
import functools
import sys
import tempfile
from contextlib import closing
from fnmatch import fnmatchcase
from pathlib import Path

from benchmarks.comparisons import comparison
from benchmarks.faults import fresh, half, own, reported, stages
from benchmarks.faults.planting import PlantingError
from benchmarks.faults.trial import Fault, final_loss, is_caught, judged, place, stopping_error
from harness import JobError
from harness.compare.explanation import describe
from harness.parity import Runner

TABLES = {
    "reported": reported.FAULTS,
    "own": own.FAULTS,
    "fresh": fresh.FAULTS,
    "half": half.FAULTS,
    "stages": stages.FAULTS,
    "later": stages.LATER,
}
#: How far the final loss may move in the check that this is measured against.
LOSS_TOLERANCE = 1e-5

healthy_loss = functools.cache(final_loss)


def score(runner: Runner, fault: Fault, verbose: bool) -> tuple[bool, bool, bool]:
    """Print a row, and return whether the fault is caught, is located, and moves the final loss."""
    if fault.stops:
        error = stopping_error(runner, fault)
        caught, located = fault.cause in error, fnmatchcase(error, fault.where)
        words = ("yes" if caught else "NO", error, "yes" if located else "NO", "not measured")
        print(f"| {fault.name} | {comparison(fault.case).layout} | {' | '.join(words)} |", flush=True)
        return caught, located, False
    try:
        # This comes first, since it raises unless the faulty code runs.
        shift = abs(final_loss(runner, fault.case, fault.edit) - healthy_loss(runner, fault.case))
        verdict = judged(runner, fault)
    except (JobError, PlantingError) as error:
        print(f"| {fault.name} | NO VERDICT | | | | |\n{str(error)[-1500:]}", flush=True)
        return False, False, False
    caught, located, moved = is_caught(verdict), fault.is_located_by(verdict), not shift <= LOSS_TOLERANCE
    cells = (
        fault.name,
        verdict.layout,
        "yes" if caught else "NO",
        f"`{place(verdict)}`",
        "yes" if located else f"NO, it is `{fault.where.replace('|', '` or `')}`",
        f"{'yes' if moved else 'no'} ({shift:.0e})",
    )
    print(f"| {' | '.join(cells)} |", flush=True)
    if verbose:
        print(describe(verdict), flush=True)
    return caught, located, moved


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--table", choices=TABLES, action="append", help="by default, all")
    parser.add_argument("-k", action="append", metavar="TEXT", help="only the faults whose name holds this")
    parser.add_argument("-v", action="store_true", help="print each failure's message")
    options = parser.parse_args()
    faults = [fault for table in options.table or TABLES for fault in TABLES[table]]
    faults = [fault for fault in faults if any(text in fault.name for text in options.k or [""])]
    if not faults:
        parser.error("no fault has such a name")
    print("| Fault | Layout | Caught | Points at | Located | Final loss catches it (shift) |")
    print("|---|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as folder, closing(Runner(Path(folder))) as runner:
        scores = [score(runner, fault, options.v) for fault in faults]
    caught, located, moved = map(sum, zip(*scores, strict=True))
    print(f"\n{len(faults)} faults: {caught} caught, {located} located, {moved} caught by the final loss")
    return 0 if caught == len(faults) and located >= 0.9 * len(faults) else 1


if __name__ == "__main__":
    sys.exit(main())
