"""The Paddle helpers on a user's own models: what passes, what is refused, and what a failure says."""

import pytest

from harness import JobError, ParityError


def fleet_job(parts=2, **options):
    def job(rank):
        from harness.paddle import Split

        from .models import train_fleet

        return train_fleet(rank, {"gate_up.*": Split(-1, parts)} if parts else None, **options)

    return job


def mesh_job(**options):
    def job(rank):
        from .models import train_on_mesh

        train_on_mesh(rank, **options)

    return job


def failure(parity, job, layout):
    with pytest.raises(ParityError) as raised:
        parity(job, layout)
    return raised.value.verdict, str(raised.value)


@pytest.mark.parametrize("layout", ["tp2", "dp2-tp2", "sharding2"])
def test_fleet_layers_match_one_card(parity, layout):
    result = parity(fleet_job(clip=0.1), layout)
    assert result.tensor("grad_norm", step=1) > 0.1
    assert result.tensor("grad gate_up.weight").shape == (12, 40)
    assert ("down.weight" in result.results[0]) == ("tp2" in layout)


def test_fleets_guard_on_a_small_clipping_norm_is_no_alarm(parity):
    def job(rank):
        from harness.paddle import Split

        from . import models

        loss_of = models.loss_of
        models.loss_of = lambda *arguments: 1e-3 * loss_of(*arguments)
        models.train_fleet(rank, {"gate_up.*": Split(-1, 2)}, clip=1e-4)

    assert 1e-4 < parity(job, "tp2").tensor("grad_norm") < 1e-2


@pytest.mark.parametrize("layout", ["pp2", "dp2-pp2", "pp4-vpp2"])
def test_pipeline_stages_and_tied_weights_get_single_card_names(parity, layout):
    def job(rank):
        from .models import train_pipeline

        train_pipeline(rank)

    names = {check.name for check in parity(job, layout).verdict.checks if check.name.startswith("grad")}
    assert names == {"grad 0.weight"} | {
        f"grad {i}.{kind}" for i in range(1, 9) for kind in ("weight", "bias")
    }


@pytest.mark.parametrize("layout", ["dp2-tp2", "dp2-tp2-pir"])
def test_auto_parallel_matches_one_card(parity, layout):
    assert len(parity(mesh_job(), layout).verdict.checks) == 2 * (1 + 7 + 7)


def test_an_ambiguous_split_is_asked_for(parity):
    with pytest.raises(JobError, match=r"gate_up.weight looks fused.*Split\(axis=-1, parts=N\)"):
        parity(fleet_job(parts=None), "tp2")


def test_a_wrongly_stated_split_is_red(parity):
    _, text = failure(parity, fleet_job(parts=1), "tp2")
    assert "first wrong layer: the model (what it hands to down," in text


def test_the_arithmetic_is_compared_without_dropout(parity):
    parity(fleet_job(dropout=0.1), "tp2", baseline=fleet_job())


def test_different_data_is_named(parity):
    def data(rank):
        from .models import batches

        return batches(rank)[:: 1 if rank.world_size == 1 else -1]

    assert "the runs read different data" in failure(parity, fleet_job(data=data), "dp2")[1]


def test_degrees_that_are_not_the_layouts_are_refused(launch):
    def job(rank):
        import paddle
        from paddle.distributed import fleet

        from harness.paddle import watch

        fleet.init(is_collective=True)
        model = paddle.nn.Linear(2, 3)
        watch(rank, model, paddle.optimizer.SGD(parameters=model.parameters()))

    with pytest.raises(JobError, match="with dp degree 2, where tp2 needs 1"):
        launch(job, "tp2")


@pytest.mark.parametrize(
    ("layout", "cause"), [("dp2", "did not set Paddle up for dp2"), ("single", "its optimisers, not a list")]
)
def test_watch_without_set_up_or_optimiser_is_refused(launch, layout, cause):
    def job(rank):
        import paddle

        from harness.paddle import watch

        model = paddle.nn.Linear(2, 3)
        watch(rank, model, model.parameters())

    with pytest.raises(JobError, match=cause):
        launch(job, layout)


def test_one_gradient_slightly_wrong_names_the_tensor_step_and_ranks(parity):
    def spoil(model):
        import paddle

        factors = iter([1.0, 1.001 if paddle.distributed.get_rank() == 1 else 1.0])
        model.down.weight.register_hook(lambda gradient: gradient * next(factors))

    verdict, text = failure(parity, fleet_job(spoil=spoil), "tp2")
    assert [(check.name, check.step, check.ranks) for check in verdict.failures] == [
        ("grad down.weight", 1, (1,))
    ]
    assert "every layer's output and its gradient match" in text


def test_a_weight_that_gets_no_gradient_is_red(parity):
    def spoil(model):
        model.norm.register_forward_post_hook(lambda layer, inputs, output: output.detach())

    verdict, _ = failure(parity, fleet_job(spoil=spoil), "tp2")
    assert {"grad norm.weight", "grad norm.bias"} <= {
        check.name for check in verdict.failures if check.problem
    }


@pytest.mark.parametrize("layout", ["dp2-tp2", "dp2-tp2-pir"])
@pytest.mark.parametrize(("factor", "where"), [("forward", "its output"), ("backward", "its backward pass")])
def test_the_first_wrong_layer_is_named(parity, layout, factor, where):
    job = mesh_job(spoil=lambda model: setattr(model.down, f"{factor}_factor", 1.01))
    assert f"first wrong layer: down ({where}" in failure(parity, job, layout)[1]
