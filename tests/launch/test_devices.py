"""Finding GPUs through a stand-in NVML, pinning ranks to them, and the bound on CPU ranks."""

import os
from pathlib import Path

import pynvml
import pytest

from harness.errors import HarnessError
from harness.launch import NotEnoughDevices, devices
from harness.paddle.setup.rank_hook import PaddleHook
from tests.launch.support import stand_in_gpus, uuid_of

GIB = 2**30


@pytest.fixture
def see(monkeypatch):
    """The indices of the cards that are found under a value of CUDA_VISIBLE_DEVICES."""

    def see(visible, cards=("H100",) * 4):
        stand_in_gpus(cards, monkeypatch.setattr)
        if visible is not None:
            monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
        return [int(gpu.uuid[4]) for gpu in devices.visible_gpus()]

    return see


@pytest.mark.parametrize(
    ("visible", "expected"),
    [
        (None, [0, 1, 2, 3]),
        ("", []),
        ("-1", []),
        ("NoDevFiles", []),
        ("3,1", [3, 1]),
        (" 3, 1,", [3, 1]),
        ("0,2,-1,1", [0, 2]),
        ("1,9,2", [1]),
        ("1,1", []),
        (f"{uuid_of(2)},{uuid_of(0)}", [2, 0]),
        ("GPU-33", [3]),
        ("GPU-", []),
    ],
)
def test_only_the_visible_cards_are_found(see, visible, expected):
    assert see(visible) == expected


def test_a_fenced_card_has_no_index_and_a_broken_one_keeps_its_own(see):
    cards = [pynvml.NVMLError_NoPermission(), "H100", pynvml.NVMLError_GpuIsLost(), "H100"]
    assert see(None, cards) == [1, 3]
    assert see("0,2", cards) == [1, 3]
    assert see("1", cards) == []


def test_a_card_whose_memory_is_unknown_is_still_a_card(see, monkeypatch):
    def unsupported(_):
        raise pynvml.NVMLError_NotSupported

    see(None, ["GB10"])
    monkeypatch.setattr(pynvml, "nvmlDeviceGetMemoryInfo", unsupported)
    assert devices.visible_gpus() == [devices.Gpu(uuid_of(0), "GB10", None)]


def test_an_index_among_unlike_cards_needs_a_stated_order(see, monkeypatch):
    cards = ["T400", "H100"]
    assert see(uuid_of(1), cards) == [1]
    assert see("0,1", cards) == [0, 1]
    with pytest.raises(HarnessError, match="CUDA_DEVICE_ORDER=PCI_BUS_ID"):
        see("0", cards)
    monkeypatch.setenv("CUDA_DEVICE_ORDER", "PCI_BUS_ID")
    assert see("0", cards) == [0]


def test_mig_instances_are_refused(see):
    with pytest.raises(HarnessError, match="Name whole GPUs"):
        see("MIG-1234")


def test_no_driver_means_no_gpus_but_a_broken_driver_is_an_error(monkeypatch):
    def init():
        raise errors.pop()

    errors = [pynvml.NVMLError_LibRmVersionMismatch(), pynvml.NVMLError_LibraryNotFound()]
    monkeypatch.setattr(pynvml, "nvmlInit", init)
    assert devices.visible_gpus() == []
    with pytest.raises(HarnessError, match="nvidia-smi"):
        devices.visible_gpus()


def test_a_job_that_needs_more_cards_than_are_visible_is_refused(see, new_launcher):
    see("3,1")
    with pytest.raises(NotEnoughDevices, match=r"needs 4 GPUs, .* has 2 inside CUDA_VISIBLE_DEVICES='3,1'"):
        new_launcher("gpu")(print, 4)


def test_each_rank_starts_pinned_to_its_card_with_the_determinism_flags(see, new_launcher):
    def at_start(spec):
        return dict(entry.split("=", 1) for entry in Path("/proc/self/environ").read_text()[:-1].split("\0"))

    run = new_launcher("gpu", hooks=[PaddleHook(preload=())])
    see("3,1,2")
    for _ in ("spawned for the job", "spawned ahead of it"):
        for index, environment in enumerate(run(at_start, 2)):
            assert environment["CUDA_VISIBLE_DEVICES"] == f"{uuid_of(3)},{uuid_of(1)}"
            assert environment["FLAGS_selected_gpus"] == str(index)
            assert environment["FLAGS_cudnn_deterministic"] == "1"
            assert environment["FLAGS_embedding_deterministic"] == "1"
            assert environment["NVIDIA_TF32_OVERRIDE"] == "0"
            assert "PADDLE_DISTRI_BACKEND" not in environment
    assert run(at_start)[0]["CUDA_VISIBLE_DEVICES"] == uuid_of(3)


@pytest.mark.parametrize(
    ("cores", "groups", "files", "expected"),
    [
        (2, "0::/", {}, 10),
        (16, "0::/ci/job", {"ci/job/cpu.max": "max 100000", "ci/job/memory.max": "max"}, 38),
        (16, "0::/ci/job", {"ci/cpu.max": "150000 100000"}, 9),
        (16, "0::/ci/job", {"ci/job/memory.max": 2 * GIB}, 4),
        (16, "2:cpu:/", {"cpu/cpu.cfs_quota_us": 400000, "cpu/cpu.cfs_period_us": 100000}, 14),
        (16, "2:cpu:/", {"cpu/cpu.cfs_quota_us": -1, "cpu/cpu.cfs_period_us": 100000}, 38),
        (16, "3:memory:/", {"memory/memory.limit_in_bytes": GIB // 4}, 1),
        (256, "0::/", {}, 128),
    ],
)
def test_cpu_ranks_are_bounded_by_cores_and_memory(monkeypatch, tmp_path, cores, groups, files, expected):
    for name, content in {**files, "own": groups}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{content}\n")
    monkeypatch.setattr(devices, "_CGROUPS", tmp_path)
    monkeypatch.setattr(devices, "_OWN_CGROUPS", tmp_path / "own")
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(cores)))
    monkeypatch.setattr(os, "sysconf", {"SC_PHYS_PAGES": 512, "SC_PAGE_SIZE": GIB}.get)
    assert len(set(devices.cpu_slots())) == expected
