"""The same jobs both ways in one run: ``paddle.distributed.launch`` for each, and ``pytest -m multigpu``.

    python -m benchmarks.speed [suite] [own-model] [spawn] [memory] [coverage] [--sample N] [--seed N]

Our time is one whole pytest run with an empty rewriting cache: start-up, calibration and comparison included.
The stock way starts a launcher for each job and a new process for each distinct baseline. It neither
calibrates nor compares, and it has our CPU backend, without which it could not run most layouts. Of more
than --sample jobs it runs a random sample, and their total is an estimate.
"""

import argparse
import json
import os
import random
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import psutil

from benchmarks.speed.sampling import estimate_total

ROOT = Path(__file__).parents[2]
LLAMA = "cases/llama_pir_sp/test_llama.py::test_llama"
#: As in `make multigpu`.
WORKERS = ["-nauto", "--maxprocesses=8", "--dist=worksteal"]


@dataclass
class Cost:
    seconds: float = 0.0
    peak_bytes: int = 0


def timed(command, folder, variables, *, cwd=ROOT, weigh=False):
    """Run a command. With `weigh`, also sample the proportional set size of its whole process tree."""
    with (folder / "log").open("ab") as log:
        started, peak = time.perf_counter(), 0
        process = psutil.Popen(command, cwd=cwd, env=variables, stdout=log, stderr=log)
        while weigh and process.poll() is None:
            peak = max(peak, sum(map(proportional_size, [process, *process.children(recursive=True)])))
            time.sleep(0.1)
        status = process.wait()
    return Cost(time.perf_counter() - started, peak), status


def proportional_size(process):
    try:
        return process.memory_full_info().pss
    except psutil.Error:
        return 0


def ours(arguments, folder, *, weigh=False):
    command = [sys.executable, "-m", "pytest", "-qm", "multigpu", f"--multigpu-report={folder}/report"]
    variables = os.environ | {"XDG_CACHE_HOME": tempfile.mkdtemp(dir=folder)}
    cost, status = timed([*command, *arguments], folder, variables, weigh=weigh)
    if status:
        sys.exit((folder / "log").read_text()[-4000:])
    return cost


def ours_saving_jobs(arguments, folder, *, weigh=False):
    """The cost, and each job that the stock way must run, by its file. The tests' temporary files stay."""
    saved = Path(tempfile.mkdtemp(dir=folder))
    saving = ["-p", "benchmarks.speed.capture", f"--save-jobs={saved}", f"--basetemp={saved}/temporary"]
    cost = ours([*arguments, *saving], folder, weigh=weigh)
    return cost, {file: json.loads(file.read_text()) for file in sorted(saved.glob("*.json"))}


def stock(file, about, folder, *, weigh=False):
    """Run one saved job the stock way. It must end as it did under pytest, or its time would mean nothing."""
    scratch = tempfile.mkdtemp(dir=folder)
    command = [str(Path(__file__).with_name("stock_rank.py")), str(file), scratch]
    if about["ranks"] > 1:
        launch = ["--host", "127.0.0.1", "--nproc_per_node", str(about["ranks"])]
        command = ["-m", "paddle.distributed.launch", *launch, "--log_dir", f"{scratch}/logs", *command]
    cost, status = timed(
        [sys.executable, *command], folder, about["variables"], cwd=about["cwd"], weigh=weigh
    )
    if bool(status) != about["fails"]:
        print(f"  {about['name']} exits {status} the stock way, unlike under pytest", flush=True)
    return cost


def race(title, arguments, folder, options):
    fast, jobs = ours_saving_jobs(arguments, folder)
    print(f"{title}: {len(jobs)} jobs, ours {fast.seconds:.1f} s", flush=True)
    chosen = random.Random(options.seed).sample(list(jobs), min(options.sample, len(jobs)))
    sample = [(jobs[file]["ranks"], stock(file, jobs[file], folder).seconds) for file in chosen]
    slow, error = estimate_total(sample, [about["ranks"] for about in jobs.values()])
    if len(chosen) < len(jobs):
        print(f"  stock {slow:.0f} ± {error:.0f} s (one standard error), ", end="")
        print(f"estimated from a sample of {len(chosen)} jobs with seed {options.seed}")
        print(f"  ours is {slow / fast.seconds:.1f} ± {error / fast.seconds:.1f} times as fast")
    else:
        print(f"  stock {slow:.1f} s, with every job run\n  ours is {slow / fast.seconds:.1f} times as fast")
    stepping = sum(about["stepping"] for about in jobs.values())
    print(f"  our steps alone, one job after another: {stepping:.1f} s, {slow / stepping:.1f}x", flush=True)


def spawn(folder, options):
    """Layouts that share a baseline, then the worst case: each check has its own, and calibrates it."""
    spawning = "--multigpu-start=spawn"
    race("spawned, four Llama layouts", [LLAMA, "-k", "not tp4 and not pp2", spawning], folder, options)
    race("spawned, four GPTs", [OWN_MODEL, "-k", "24", spawning], folder, options)


def memory(folder, _):
    fast, jobs = ours_saving_jobs([f"{LLAMA}[dp2-tp2-pp2-sp-pir]"], folder, weigh=True)
    slow = max(stock(*job, folder, weigh=True).peak_bytes for job in jobs.items())
    sizes = f"stock {slow >> 20} MB, ours {fast.peak_bytes >> 20} MB"
    print(f"8 ranks, peak proportional set size: {sizes}, {fast.peak_bytes / slow:.2f} of it")


def coverage(folder, _):
    """With all of PaddleNLP measured. The time to write a report from the data is not counted."""
    os.environ["COVERAGE_FILE"] = str(folder / "coverage")
    plain, measured = (
        ours(["cases", *WORKERS, *more], folder) for more in ([], ["--cov=paddlenlp", "--cov-report="])
    )
    print(f"coverage: {plain.seconds:.1f} s, {measured.seconds:.1f} s with it, ", end="")
    print(f"{measured.seconds / plain.seconds - 1:+.0%}")


OWN_MODEL = str(Path(__file__).with_name("own_model.py"))
PARTS = {
    "suite": partial(race, "built-in suite", ["cases", *WORKERS]),
    "own-model": partial(race, "a dozen tp2 checks of a GPT", [OWN_MODEL, *WORKERS]),
    "spawn": spawn,
    "memory": memory,
    "coverage": coverage,
}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("parts", nargs="*", help=f"of {', '.join(PARTS)} (default: all)")
    parser.add_argument("--sample", type=int, default=30, help="the most stock jobs to run (default: 30)")
    parser.add_argument("--seed", type=int, default=0, help="chooses the sample")
    options = parser.parse_args()
    if options.sample < 3:
        parser.error("a standard error needs a sample of 3 jobs or more")
    parts = options.parts or list(PARTS)
    if unknown := set(parts) - PARTS.keys():
        parser.error(f"no such part: {', '.join(unknown)}")
    subprocess.run([sys.executable, "-m", "compileall", "-q", "harness", "cases"], cwd=ROOT, check=True)
    print(f"{len(os.sched_getaffinity(0))} cores, load {os.getloadavg()[0]:.1f}")
    for part in parts:
        with tempfile.TemporaryDirectory() as folder:
            PARTS[part](Path(folder), options)


main()
