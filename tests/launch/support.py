"""What the launcher's tests share: waiting on conditions, and a stand-in for NVML."""

import time
from contextlib import suppress
from pathlib import Path
from types import SimpleNamespace

import psutil

#: Only a test that is failing anyway waits this long.
PATIENCE = 120


def wait_for(condition):
    deadline = time.monotonic() + PATIENCE
    while not (value := condition()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.01)
    return value


def hang():
    time.sleep(10 * PATIENCE)


def alive(pid):
    with suppress(psutil.NoSuchProcess):
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    return False


def publish(file, text=""):
    """Write a file so that nobody sees it half written."""
    draft = Path(f"{file}~")
    draft.write_text(str(text))
    draft.rename(file)


def barrier(spec):
    (spec.scratch / f"here.{spec.index}").touch()
    wait_for(lambda: len(list(spec.scratch.glob("here.*"))) == spec.world_size)


def is_queued(pid):
    """Whether a job of this process holds a ticket for devices."""
    lines = Path("/proc/net/unix").read_text(encoding="latin-1").splitlines()
    return any("@multigpu/" in line and line.endswith(f".{pid}") for line in lines)


def uuid_of(index):
    return f"GPU-{index}{index}{index}{index}abcd-0000-1111-2222-333333333333"


def stand_in_gpus(names, patch=setattr):
    """Make NVML report a card for each name, or raise for it if it is an error."""
    import pynvml

    def handle(index):
        if isinstance(names[index], Exception):
            raise names[index]
        return index

    patch(pynvml, "nvmlInit", lambda: None)
    patch(pynvml, "nvmlShutdown", lambda: None)
    patch(pynvml, "nvmlDeviceGetCount", lambda: len(names))
    patch(pynvml, "nvmlDeviceGetHandleByIndex", handle)
    patch(pynvml, "nvmlDeviceGetUUID", uuid_of)
    patch(pynvml, "nvmlDeviceGetName", names.__getitem__)
    patch(pynvml, "nvmlDeviceGetMemoryInfo", lambda _: SimpleNamespace(total=80 * 2**30))
