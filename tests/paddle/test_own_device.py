"""A rank is on the device that its report names. Paddle's CPU build plays a CUDA build here."""

import os
import uuid
from dataclasses import dataclass

import pytest

from cases.recipe import Recipe
from cases.remote import Jobs
from harness.launch import Hook, JobError, Launcher, NotEnoughDevices
from harness.launch.leases import POOL_VARIABLE
from harness.paddle.setup.rank_hook import PaddleHook
from harness.parity import Case, Runner, check_parity
from tests.launch.support import PATIENCE, stand_in_gpus


@dataclass(frozen=True)
class CudaBuild(Hook):
    """Says that Paddle was built with CUDA. A real one starts CUDA at import if it can see a card."""

    def warm(self, device):
        import paddle

        paddle.cards_at_import = os.environ.get("CUDA_VISIBLE_DEVICES")
        paddle.base.core.is_compiled_with_cuda = lambda: True


def on_card(card, capability=(8, 0)):
    """Make Paddle say that it is on a card, or on the CPU for None."""
    import paddle

    paddle.device.get_device = lambda: "cpu" if card is None else f"gpu:{card}"
    paddle.device.cuda.get_device_capability = lambda: capability
    paddle.device.cuda.get_device_name = lambda: "V100"
    return paddle


class StartsOnItsCard(Hook):
    def warm(self, device):
        on_card(None if "CUDA_IS_BROKEN" in os.environ else os.environ["FLAGS_selected_gpus"])  # noqa: SIM112


@pytest.fixture
def on_gpus(monkeypatch, tmp_path):
    stand_in_gpus(["V100"] * 2, monkeypatch.setattr)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setenv(POOL_VARIABLE, uuid.uuid4().hex)
    with Launcher("gpu", [StartsOnItsCard(), PaddleHook(preload=())]) as launcher:
        yield lambda job, ranks=1: launcher.run(job, ranks, folder=tmp_path, timeout=PATIENCE)


def test_a_rank_that_fell_back_to_the_cpu_does_not_start(on_gpus, monkeypatch, tmp_path):
    monkeypatch.setenv("CUDA_IS_BROKEN", "1")
    with pytest.raises(JobError, match="must run on gpu:0, but Paddle chose cpu"):
        on_gpus(lambda spec: (tmp_path / "started").touch())
    assert not (tmp_path / "started").exists()


def test_a_job_that_puts_every_rank_on_one_card_fails(on_gpus):
    with pytest.raises(JobError, match=r"rank 1 of 2 raised .* moved Paddle from gpu:1 to gpu:0"):
        on_gpus(lambda spec: on_card(0) and None, 2)


def test_bfloat16_on_an_old_card_is_a_shortage_and_so_a_skip(on_gpus, tmp_path):
    def job(spec):
        paddle = on_card(0, (8, 0))
        with paddle.amp.auto_cast(dtype="bfloat16"):
            on_card(0, (7, 0))
        with paddle.amp.auto_cast(dtype="float16"), paddle.amp.auto_cast(False, dtype="bfloat16"):
            (spec.folder / "accepted").touch()
        with pytest.raises(NotEnoughDevices):
            paddle.set_default_dtype(paddle.bfloat16)
        with paddle.amp.auto_cast(dtype="bfloat16"):
            pass

    with pytest.raises(NotEnoughDevices, match=r"^needs bfloat16, .* 8\.0, but V100 has 7\.0$"):
        on_gpus(job)
    assert (tmp_path / "accepted").exists()


def test_a_cuda_build_trains_on_cpu_ranks_and_never_sees_a_card(monkeypatch, tmp_path):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0,1")
    train = Jobs("cases.fused", "jobs").train("Llama", Recipe(layers=1, steps=1))

    def job(rank):
        import paddle
        from paddlenlp.utils.tools import get_env_device

        train(rank)
        return paddle.cards_at_import, get_env_device()

    runner = Runner(tmp_path, device="cpu", hooks=[CudaBuild()])
    try:
        assert check_parity(Case(runner, "cpu"), job, "tp2").results == [("", "cpu")] * 2
    finally:
        runner.close()
