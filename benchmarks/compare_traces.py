"""The memory that comparing large traces takes, and how the time grows with the number of tensors.

python benchmarks/compare_traces.py [--gigabytes 2] [--folder DIR]
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from harness import Layout
from harness.compare.explanation import describe
from harness.compare.judge import judge
from harness.rank import recording
from harness.report.html import write_html
from harness.results import CaseResult, JobResult, Results, write_results
from harness.trace.reader import read_trace

LAYOUT = Layout.parse("dp2-tp2")
MEMORY_LIMIT_MB = 500


def record(folder, layout, shape, count, *, wrong=False):
    """`count` gradients, split over tp along either axis. With `wrong`, the first is off on one rank."""
    whole = np.random.default_rng(0).standard_normal(shape, np.float32)
    for index in range(layout.world_size):
        with recording(folder, index, layout) as rank:
            halves = [np.split(whole, layout.tp, axis)[rank.coordinates["tp"]] for axis in (0, 1)]
            for nth in range(count):
                held = halves[nth % 2] * 1.001 if wrong and (nth, index) == (0, 1) else halves[nth % 2]
                rank.record(f"grad layers.{nth // 5}.weight", held, step=nth % 5, split={"tp": nth % 2})


def timed(work, *arguments, **options):
    started = time.perf_counter()
    return work(*arguments, **options), time.perf_counter() - started


def run_python(*arguments):
    """The exit status, and the most megabytes that the process held."""
    process = subprocess.Popen([sys.executable, *map(str, arguments)], stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    process.returncode = os.waitstatus_to_exitcode(status)
    return process.returncode, usage.ru_maxrss / 1024


def read_files(folder):
    for path in folder.glob("*/*.safetensors"):
        with path.open("rb") as file:
            while file.read(1 << 20):
                pass


def memory(folder, gigabytes):
    """Two tensors make up each trace, so one that was read whole would show."""
    # One card holds each value once and dp2-tp2 twice: three copies of two float32 tensors.
    shape = (2 * round(gigabytes * 1e9 / (3 * 2 * 4 * 8192 * 2)), 8192)
    print(f"{'traces':>8} {'verdict':>8} {'peak MB':>8} {'seconds':>8} {'x reading the files':>20}")
    peaks = []
    for wrong in (False, True):
        # In another process, since a child's peak starts at its parent's size.
        if run_python(__file__, "--write", folder, shape[0], int(wrong))[0]:
            sys.exit("the traces could not be written")
        size = sum(path.stat().st_size for path in folder.glob("*/*"))
        _, reading = timed(read_files, folder)
        (status, peak), seconds = timed(run_python, "-m", "harness", "compare", folder / "a", folder / "b")
        if status != wrong:
            sys.exit(f"multigpu compare exited {status}, not {int(wrong)}")
        verdict = "differs" if wrong else "matches"
        print(f"{size / 1e9:5.2f} GB {verdict:>8} {peak:8.0f} {seconds:8.1f} {seconds / reading:20.1f}")
        peaks.append(peak)
    return max(peaks)


def report(folder, verdict):
    job = JobResult("layout", str(LAYOUT), "cpu", LAYOUT.world_size, "b", verdict=verdict)
    results = Results((CaseResult("test", "failed", describe(verdict), jobs=(job,)),))
    write_results(folder / "report.json", results)
    write_html(folder / "report.html", results)


def growth(folder):
    print("\n tensors  record s  compare s  report s  ms a tensor  x at 100")
    rows = {}
    # The first round pays for imports and for compiling the template, and the second replaces it.
    for count in (10, 10, 100, 1_000, 10_000):
        _, first = timed(record, folder / "a", Layout(), (32, 48), count)
        _, second = timed(record, folder / "b", LAYOUT, (32, 48), count, wrong=True)
        verdict, comparing = timed(lambda: judge(read_trace(folder / "a"), read_trace(folder / "b")))
        if (len(verdict.checks), len(verdict.failures)) != (count, 1):
            sys.exit(f"the verdict is wrong: {describe(verdict)}")
        rows[count] = (first + second, comparing, timed(report, folder, verdict)[1])
    for count, (writing, comparing, reporting) in rows.items():
        each = sum(rows[count]) / count
        relative = each / (sum(rows[100]) / 100)
        print(
            f"{count:8} {writing:9.3f} {comparing:10.3f} {reporting:9.3f} {each * 1e3:12.3f} {relative:9.2f}"
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--gigabytes", type=float, default=2, help="the size of both traces together")
    parser.add_argument("--folder", type=Path, help="where to write them; they are deleted afterwards")
    parser.add_argument("--write", nargs=3, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.write:
        folder, rows, wrong = options.write
        record(Path(folder, "a"), Layout(), (int(rows), 8192), 2)
        record(Path(folder, "b"), LAYOUT, (int(rows), 8192), 2, wrong=wrong == "1")
        return
    with tempfile.TemporaryDirectory(dir=options.folder) as folder:
        peak = memory(Path(folder), options.gigabytes)
        growth(Path(folder))
    if peak >= MEMORY_LIMIT_MB:
        sys.exit(f"comparing took {peak:.0f} MB, and the limit is {MEMORY_LIMIT_MB}")


if __name__ == "__main__":
    main()
