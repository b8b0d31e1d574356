"""Soak the launcher: hundreds of Paddle jobs under ``pytest -n 4``, with faults, beside a second pytest run.

    python benchmarks/soak.py [--jobs 500] [--start fork|spawn]

The second run has its warm server killed, is itself ended by a signal, and starts again, over and over.
This file is also the test file and the plugin of both runs. It exits 1 unless every count is 0.
"""

import argparse
import ctypes
import itertools
import json
import os
import random
import re
import signal
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

from harness.launch.devices import cpu_slots
from harness.launch.leases import POOL_VARIABLE, pool_prefix
from harness.parity import Case, Runner

_HERE = Path(__file__).resolve()


def stall():
    time.sleep(1000)


def deny():
    assert os.getpid() == 0


#: What the guilty rank does, and what pytest must then say. `{}` stands for "rank R of N".
FAULTS = {
    "none": (lambda: None, "passed"),
    "raise": (lambda: 1 / 0, "{} raised ZeroDivisionError"),
    "assert": (deny, "{} raised AssertionError"),
    "skip": (lambda: pytest.skip("injected"), "skipped"),
    "exit0": (lambda: os._exit(0), "{} exited with status 0"),
    "segfault": (lambda: ctypes.string_at(0), "{} was killed by SIGSEGV"),
    "kill": (lambda: os.kill(os.getpid(), signal.SIGKILL), "{} was killed by SIGKILL"),
    "hang": (stall, "in stall"),
    "gil": (lambda: ctypes.PyDLL(None).sleep(1000), "ctypes.PyDLL(None).sleep"),
    "server": (lambda: (os.kill(os.getppid(), signal.SIGKILL), stall()), "the warm server died"),
    "pytest": (lambda: (Path("kill-me").touch(), stall()), "no verdict"),
}
HANGS = ("hang", "gil")
WEIGHTS = {"none": 60, "raise": 6, "assert": 4, "skip": 4, "exit0": 6, "segfault": 6, "kill": 8}
WEIGHTS |= dict.fromkeys(HANGS, 3)


def plan(run, count):
    """The jobs of a pytest run, each as "number-ranks-guilty rank-fault"."""
    chance = random.Random(run)
    faults = chance.choices(list(WEIGHTS), list(WEIGHTS.values()), k=count)
    if run != "main":
        faults[count // 2], faults[-1] = "server", "pytest"
    sizes = chance.choices([2, 4, 8], [16, 3, 1], k=count)
    return [f"{n}-{sizes[n]}-{chance.randrange(sizes[n])}-{faults[n]}" for n in range(count)]


@pytest.mark.parametrize(
    "spec", plan(os.environ.get("SOAK_RUN", "main"), int(os.environ.get("SOAK_JOBS", 0)))
)
def test_job(launch, spec, record_property):
    _, size, guilty, fault = spec.split("-")
    token, clock = random.SystemRandom().randrange(2**40), Path(f"clock.{os.getpid()}")

    def job(rank):
        import paddle
        import paddle.distributed as dist

        Path(f"ranks/{os.getpid()}").touch()
        subprocess.run("setsid sleep 1000 &", shell=True, check=True)
        Path(f"/dev/shm/soak_{os.getpid()}_{Path.cwd().name}").touch()
        if fault in HANGS:  # Alone, or the CPU backend might explain it before the timeout does.
            return FAULTS[fault][0]() if rank.index == int(guilty) else None
        host, port = os.environ["PADDLE_CURRENT_ENDPOINT"].split(":")
        with socket.create_server((host, int(port))):
            dist.init_parallel_env()
            total = paddle.to_tensor([token])
            dist.all_reduce(total)
            if rank.index == int(guilty):
                clock.write_text(str(time.monotonic()))
                FAULTS[fault][0]()
            dist.barrier()
        return int(total)

    try:
        totals = launch(job, f"dp{size}", timeout=4 if fault in HANGS else 120)
    finally:
        if clock.exists():
            record_property("seconds", time.monotonic() - float(clock.read_text()))
            clock.unlink()
    assert totals == [token * int(size)] * int(size), "crossed wires"


def pytest_runtest_logreport(report):
    if "PYTEST_XDIST_WORKER" not in os.environ and (report.when == "call" or report.failed):
        said = report.longreprtext if report.failed else report.outcome
        verdict = {"spec": report.nodeid.split("[")[1][:-1], "said": said, **dict(report.user_properties)}
        with Path(f"{os.environ['SOAK_RUN']}.jsonl").open("a") as file:
            print(json.dumps(verdict), file=file)


def start_pytest(folder, run, count, *arguments):
    path = os.pathsep.join(filter(None, [str(_HERE.parent), os.environ.get("PYTHONPATH")]))
    ours = {"SOAK_RUN": run, "SOAK_JOBS": count, POOL_VARIABLE: folder, "TMPDIR": folder / "tmp"}
    with (folder / f"{run}.log").open("w") as log:
        return subprocess.Popen(
            [sys.executable, "-m", "pytest", _HERE, "-psoak", "-pno:cacheprovider", *arguments],
            cwd=folder,
            env={**os.environ, "PYTHONPATH": path, **{name: str(value) for name, value in ours.items()}},
            stdout=log,
            stderr=log,
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
        )


def processes(folder):
    """Whatever either run has started, however it has detached itself."""
    found = psutil.process_iter(["environ"])
    return [each for each in found if (each.info["environ"] or {}).get("TMPDIR") == str(folder / "tmp")]


def living_ranks(folder):
    """All were listed before any was found alive, so those that are counted did run at the same time."""
    for mark in list((folder / "ranks").iterdir()):
        if psutil.pid_exists(int(mark.name)):
            yield mark
        else:
            mark.unlink()


def footprint(main):
    """The resident MB and open files of the main run's pytest processes, and of its server and supervisor."""
    top = psutil.Process(main.pid)
    workers = top.children()
    keepers = [supervisor for worker in workers for supervisor in worker.children()]
    servers = [server for supervisor in keepers for server in supervisor.children()]
    groups = {"pytest": [top, *workers], "server": keepers + servers} if servers else {}
    return {
        name: (sum(each.memory_info().rss for each in group) >> 20, sum(each.num_fds() for each in group))
        for name, group in groups.items()
    }


def soak(folder, jobs, options):
    """Returns the number of jobs in each run, the most ranks seen at once, and the footprints over time."""
    main = start_pytest(folder, "main", jobs, "-n4", "--basetemp=xdist", *options)
    runs, most, footprints, second = {"main": jobs}, 0, [], None
    signals = itertools.cycle([signal.SIGKILL, signal.SIGTERM, signal.SIGINT])
    while main.poll() is None or (second and second.poll() is None):
        if main.poll() is None and (second is None or second.poll() is not None):
            runs[name := f"second{len(runs)}"] = 12
            second = start_pytest(folder, name, runs[name], *options)
        if (folder / "kill-me").exists():
            (folder / "kill-me").unlink()
            second.send_signal(next(signals))
        most = max(most, len(list(living_ranks(folder))))
        with suppress(psutil.NoSuchProcess):
            footprints += filter(None, [footprint(main)])
        time.sleep(0.5)
    return runs, most, footprints


def judge(folder, runs):
    """Yields each job's fault, whether its verdict was right, and the verdict."""
    for run, count in runs.items():
        file = folder / f"{run}.jsonl"
        lines = file.read_text().splitlines() if file.exists() else []
        verdicts = {verdict["spec"]: verdict for verdict in map(json.loads, lines)}
        for spec in plan(run, count):
            _, size, guilty, fault = spec.split("-")
            verdict = verdicts.get(spec, {"spec": spec, "said": "no verdict"})
            expected, said = FAULTS[fault][1].format(f"rank {guilty} of {size}"), verdict["said"]
            yield fault, said == expected if fault in ("none", "skip") else expected in said, verdict


def time_empty_job(folder, start):
    runner = Runner(folder / "empty", device="cpu", start=start)
    seconds = []
    for _ in range(51 if start == "fork" else 6):
        began = time.perf_counter()
        Case(runner, "empty").launch(lambda rank: None, "dp2")
        seconds.append(time.perf_counter() - began)
    runner.close()
    cold, warm = seconds[0], statistics.median(seconds[1:])
    print(f"empty two-rank job: {cold:.1f} s cold, {warm * 1000:.0f} ms warm (median), {cold / warm:.0f}x")


def report(folder, runs, most, footprints):
    judged = list(judge(folder, runs))
    faults = ", ".join(f"{count} {fault}" for fault, count in Counter(f for f, _, _ in judged).most_common())
    print(f"{runs['main']} jobs under -n 4, {len(judged) - runs['main']} in {len(runs) - 1} other runs")
    print(f"faults: {faults}")
    ends = [v["seconds"] for fault, _, v in judged if fault != "none" and "seconds" in v]
    print(f"from a fault to the job's end: median {statistics.median(ends):.2f} s, worst {max(ends):.2f} s")
    print(f"most ranks at once: {most}, in {len(cpu_slots())} slots")
    for name in ("pytest", "server"):
        fifths = [footprints[len(footprints) * n // 5 : len(footprints) * (n + 1) // 5 + 1] for n in range(5)]
        for column, unit in enumerate(("MB", "open files")):
            medians = (statistics.median_low(each[name][column] for each in fifth) for fifth in fifths)
            print(f"{name}, {unit} in each fifth of the run:", *medians)

    sockets = Path("/proc/net/unix").read_text("latin-1").splitlines()
    clashes = [v for _, _, v in judged if re.search("already in use|Error: crossed wires", v["said"])]
    problems = {
        "wrong verdicts": [verdict for _, right, verdict in judged if not right],
        "clashes": clashes + ["too many ranks"] * (most > max(len(cpu_slots()), 8)),
        "leftover processes": processes(folder),
        "leftover files": [*(folder / "tmp").iterdir(), *Path("/dev/shm").glob(f"*{folder.name}")],
        "leftover leases": [line for line in sockets if pool_prefix(str(folder)) in line],
    }
    for name, found in problems.items():
        print(f"{name}: {len(found)}", *found[:5], sep="\n  ")
    return any(problems.values())


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--jobs", type=int, default=500, help="how many the main run has")
    parser.add_argument("--start", choices=["fork", "spawn"], default="fork")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory(prefix="soak-") as name:
        folder = Path(name)
        for part in ("tmp", "ranks"):
            (folder / part).mkdir()
        time_empty_job(folder, arguments.start)
        began = time.monotonic()
        options = ["--multigpu-device=cpu", f"--multigpu-start={arguments.start}", "--tb=short"]
        observed = soak(folder, arguments.jobs, options)
        print(f"soaked for {time.monotonic() - began:.0f} s")
        psutil.wait_procs(processes(folder), timeout=10)  # A killed pytest cannot wait for its clean-up.
        return int(report(folder, *observed))


if __name__ == "__main__":
    sys.exit(main())
