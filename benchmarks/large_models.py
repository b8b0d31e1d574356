"""What a check of a large model costs beside training it, and how that grows with the model.

    python -m benchmarks.large_models [WIDTHxDEPTH ...] [--layout tp2]

Training is the example script in float32 with nothing recorded, once on one card and once under the layout,
on ranks as warm as the check's. Both sides build the model, take two steps, and save it with a checkpoint.
"""

import argparse
import os
import tempfile
import threading
import time
from contextlib import closing, suppress
from dataclasses import astuple, dataclass
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import psutil

from benchmarks.interfaces import SCRIPT, sizes
from harness import Script
from harness.parity import Case, Runner, check_parity


@dataclass(frozen=True)
class Cost:
    seconds: float
    cpu_seconds: float
    #: The peaks, over what was in use at the start.
    memory: int
    traces: int


def measured(work, folder):
    done, memory, traces = threading.Event(), [resident()], [written(folder)]

    def sample():
        while not done.wait(0.5):
            memory.append(resident())
            traces.append(written(folder))

    sampler = threading.Thread(target=sample, daemon=True)
    started, cpu = time.perf_counter(), cpu_seconds()
    sampler.start()
    work()
    took = time.perf_counter() - started
    done.set()
    sampler.join()
    return Cost(took, cpu_seconds() - cpu, max(memory) - memory[0], max(traces) - traces[0])


def _of_each_process(read):
    total, own = 0, psutil.Process()
    for process in (own, *own.children(recursive=True)):
        with suppress(psutil.Error):
            total += read(process)
    return total


def cpu_seconds():
    return _of_each_process(lambda process: sum(process.cpu_times()[:4]))


def resident():
    """Without mapped files, which the kernel can drop. Each rank counts the pages that it shares."""
    return _of_each_process(lambda process: (held := process.memory_info()).rss - held.shared)


def written(folder):
    total = 0
    for path in folder.glob("*/*"):
        with suppress(OSError):
            total += path.stat().st_size
    return total


def unrecorded(script, rank):
    from harness.paddle.trainers import scripts

    scripts.watch_trainer = lambda *_: SimpleNamespace(
        train=lambda train, *given, **named: train(*given, **named)
    )
    script(rank)


def train(case, script, layout):
    for each in ("single", layout):
        case.launch(partial(unrecorded, script), each)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("models", nargs="*", default=["512x8", "1280x13"], metavar="WIDTHxDEPTH")
    parser.add_argument("--layout", default="tp2")
    options = parser.parse_args()
    print(f"{len(os.sched_getaffinity(0))} cores, load {os.getloadavg()[0]:.1f}")
    first = None
    for model in options.models:
        width, depth = map(int, model.split("x"))
        script = Script(*SCRIPT, *sizes(width, depth), "--bf16", 0)
        weights = 13 * width * width * depth + 2 * 256 * width
        with tempfile.TemporaryDirectory() as folder, closing(Runner(Path(folder), timeout=1800)) as runner:
            case = Case(runner, "job")
            case.launch(repr, "single")
            plain = measured(partial(train, case, script, options.layout), runner.folder)
            check = measured(partial(check_parity, case, script, options.layout), runner.folder)
        print(f"{width} wide and {depth} deep, {weights / 1e6:.0f} million weights")
        for name, cost in (("training", plain), ("check", check)):
            print(f"  {name:<10}{cost.seconds:7.1f} s {cost.cpu_seconds:7.1f} s of CPU", end="")
            print(f"{cost.memory >> 20:7} MB of memory {cost.traces >> 20:7} MB of traces")
        ratios = check.seconds / plain.seconds, check.cpu_seconds / plain.cpu_seconds
        print(f"  {'ratio':<10}{ratios[0]:7.2f} x {ratios[1]:7.2f} x")
        first = first or (weights, *astuple(check))
        if weights != first[0]:
            names, figures = ("weights", "time", "CPU", "memory", "traces"), (weights, *astuple(check))
            growth = zip(names, figures, first, strict=True)
            print("  growth: " + ", ".join(f"{now / then:.1f}x the {name}" for name, now, then in growth))


if __name__ == "__main__":
    main()
