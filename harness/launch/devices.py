"""What this process may use: its GPUs, and how many CPU ranks its cores and memory can carry."""

import math
import os
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from harness.errors import HarnessError

#: What CPU ranks start with. They hold no lease on a card, and CUDA must not start before they are forked.
NO_GPUS = {"CUDA_VISIBLE_DEVICES": ""}

#: Ranks spend about half of their time waiting for each other.
_RANKS_PER_CORE = 2
#: With these, two cores take an 8-rank layout beside its two calibration jobs. If they took turns, a core
#: would idle while the big job waited for the last small one, and again while a small one ran alone.
_EXTRA_RANKS = 6
_RANK_MEMORY = 512 * 2**20
_MAX_CPU_SLOTS = 128  # Each is an open socket.
_CGROUPS = Path("/sys/fs/cgroup")
_OWN_CGROUPS = Path("/proc/self/cgroup")


class NotEnoughDevices(HarnessError):
    """A job needs more GPUs than this process can see, or newer ones."""


@dataclass(frozen=True)
class Gpu:
    uuid: str
    name: str
    #: In bytes. NVML reports none for a card that shares the host's memory.
    memory: int | None


def visible_gpus() -> list[Gpu]:
    """The GPUs inside ``CUDA_VISIBLE_DEVICES``, in its order. Empty where there is no NVIDIA driver."""
    import pynvml

    try:
        pynvml.nvmlInit()  # Unlike CUDA's own start, this leaves the process free to fork.
    except (pynvml.NVMLError_LibraryNotFound, pynvml.NVMLError_DriverNotLoaded):
        return []
    except pynvml.NVMLError as error:
        raise HarnessError(f"NVML cannot start: {error}. Check the driver with nvidia-smi.") from None
    try:
        cards: list[Gpu | None] = []
        for index in range(pynvml.nvmlDeviceGetCount()):
            try:
                handle = pynvml.nvmlDeviceGetHandleByIndex(index)
                memory = None
                with suppress(
                    pynvml.NVMLError_NotSupported,
                    pynvml.NVMLError_NoPermission,
                    pynvml.NVMLError_FunctionNotFound,
                ):
                    memory = pynvml.nvmlDeviceGetMemoryInfo(handle).total
                cards.append(Gpu(pynvml.nvmlDeviceGetUUID(handle), pynvml.nvmlDeviceGetName(handle), memory))
            except pynvml.NVMLError_NoPermission:
                pass  # A scheduler has fenced it off, and CUDA does not count it either.
            except pynvml.NVMLError:
                cards.append(None)
    finally:
        pynvml.nvmlShutdown()
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    chosen = select_gpus(cards, visible)
    # NVML counts cards by bus and CUDA by speed, so among unlike cards an index may mean two of them.
    unlike = len({card.name for card in cards if card}) > 1
    by_index = any(entry.strip().isdecimal() for entry in (visible or "").split(","))
    by_bus = os.environ.get("CUDA_DEVICE_ORDER") == "PCI_BUS_ID"
    if unlike and by_index and not by_bus and 0 < len(chosen) < len(cards):
        raise HarnessError(
            f"CUDA_VISIBLE_DEVICES={visible!r} is ambiguous, as this machine has GPUs of several models. "
            "Set CUDA_DEVICE_ORDER=PCI_BUS_ID to count them as nvidia-smi does, or name them by UUID."
        )
    return chosen


def select_gpus(cards: list[Gpu | None], visible: str | None) -> list[Gpu]:
    """Read the variable as CUDA does: it ends at the first entry that names no card. None is a broken one."""
    if visible is None:
        return [card for card in cards if card]
    chosen: list[Gpu] = []
    for entry in (each.strip() for each in visible.split(",")):
        if entry.startswith("MIG-"):
            raise HarnessError(
                f"CUDA_VISIBLE_DEVICES names the MIG instance {entry}, and NCCL cannot join MIG instances. "
                "Name whole GPUs."
            )
        if entry.isdecimal():
            named = cards[int(entry) : int(entry) + 1]
        else:
            named = [
                card for card in cards if card and entry.startswith("GPU-") and card.uuid.startswith(entry)
            ]
        if len(named) != 1 or named[0] is None:
            break
        if named[0] in chosen:
            return []  # CUDA refuses the whole list.
        chosen.append(named[0])
    return chosen


def cpu_slots() -> list[str]:
    """A name for each CPU rank that may run at once. Runs that are pinned to other cores get other names."""
    cores = sorted(os.sched_getaffinity(0))
    count = math.ceil(min([len(cores), *_cpu_quotas()]) * _RANKS_PER_CORE) + _EXTRA_RANKS
    count = min(count, ranks_that_fit_memory(), _MAX_CPU_SLOTS)
    return [f"{cores[slot % len(cores)]}.{slot // len(cores)}" for slot in range(count)]


def ranks_that_fit_memory() -> int:
    return max(total_memory() // _RANK_MEMORY, 1)


def total_memory() -> int:
    """In bytes, within the limits of this process's cgroups."""
    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    for folder in _cgroup_folders("memory"):
        for name in ("memory.max", "memory.limit_in_bytes"):
            limits += _numbers(folder / name)
    return min(limits)


def _cpu_quotas() -> Iterator[float]:
    for folder in _cgroup_folders("cpu"):
        numbers = _numbers(folder / "cpu.max") or [
            *_numbers(folder / "cpu.cfs_quota_us"),
            *_numbers(folder / "cpu.cfs_period_us"),
        ]
        if len(numbers) == 2:  # "max" and -1 mean no limit.
            yield numbers[0] / numbers[1]


def _cgroup_folders(controller: str) -> Iterator[Path]:
    """This process's cgroup and those above it, in either version of the hierarchy."""
    with suppress(OSError):
        for line in _OWN_CGROUPS.read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if not controllers or controller in controllers.split(","):
                group = Path(path.lstrip("/"))
                yield from (_CGROUPS / controllers / each for each in (group, *group.parents))


def _numbers(file: Path) -> list[int]:
    try:
        return [int(word) for word in file.read_text().split() if word.isdecimal()]
    except OSError:
        return []
