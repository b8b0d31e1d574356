"""A cause is named when it explains the whole error, and not when it only nearly does."""

import numpy as np
import pytest

from harness.compare.judge import judge
from harness.trace import placement
from tests.compare.jobs import compare, faulty, is_parallel, record, training, values

NOISE = values(6, 8, seed=999)


def tp(rank):
    return rank.coordinates["tp"]


def in_region(rank, value):
    value[1:3, 4:7] += 1
    return value


CAUSES = {
    "sum": (
        "grad norm",
        lambda rank, g: (NOISE, g - NOISE)[tp(rank)],
        "the copies on tp ranks 0 and 1 disagree, and their sum matches: an all-reduce over tp is missing",
    ),
    "mean": (
        "grad head",
        lambda rank, g: g + NOISE * (rank.coordinates["dp"] - 1),
        "the copies on dp ranks 0, 1 and 2 disagree, and their mean matches: an all-reduce over dp",
    ),
    "degree": ("grad norm", lambda _, g: g * 3, "it is 3 times the baseline, and 3 is the dp degree"),
    "divided": ("grad head", lambda _, g: g / 2, "it is 1/2 of the baseline, and 2 is the tp degree"),
    "product": ("grad norm", lambda _, g: g * 6, "6 is the dp x tp degree"),
    "accumulation": (
        "grad norm",
        lambda rank, g: rank.declare("accumulation", 5) or g * 5,
        "5 is the accumulation count",
    ),
    "factor": ("grad norm", lambda _, g: g * 1.25, "it is 1.25 times the baseline"),
    "zeros": ("grad norm", lambda _, g: g * 0, "it is all zeros"),
    "swapped": (
        "grad head",
        lambda _, g: np.roll(g, 4, 1),
        "slices are swapped: rank 0 holds the slice of rank 1",
    ),
    "repeated": (
        "grad head",
        lambda _, g: np.tile(g[:, :4], 2),
        "slices are repeated: rank 1 holds the slice of rank 0",
    ),
    "rank": ("grad norm", lambda rank, g: g + NOISE * (rank.index == 4), "only rank 4 is wrong"),
    "region": ("grad norm", in_region, "only the region [1:3, 4:7] of (6, 8) is wrong"),
}


@pytest.mark.parametrize("cause", CAUSES)
def test_the_cause_is_named(cause):
    name, change, message = CAUSES[cause]
    [line] = compare(faulty(name, change), "dp3-tp2").diagnosis
    assert message in line


@pytest.mark.parametrize("cause", CAUSES)
def test_no_cause_is_named_that_leaves_an_error_unexplained(cause):
    name, change, _ = CAUSES[cause]
    verdict = compare(faulty(name, lambda rank, g: change(rank, g) + values(6, 8, seed=7) / 100), "dp3-tp2")
    assert verdict.first.name == name
    assert [line for line in verdict.diagnosis if not line.endswith("disagree with each other")] == []


def test_one_number_is_no_multiple_of_another_unless_the_factor_tells():
    assert compare(faulty("loss", lambda _, loss: loss * 1.25), "tp2").diagnosis == ()
    assert "2 is the tp degree" in compare(faulty("loss", lambda _, loss: loss * 2), "tp2").diagnosis[0]


def test_different_data_is_the_cause_of_all_that_follows():
    def wrong(rank, name, step, value):
        return value * 2 if step else value

    assert compare(lambda rank: training(rank, wrong), "tp2").diagnosis == (
        "the two runs read different data: input ids differs, so nothing after it can match",
    )


def test_different_seeds_are_named(tmp_path):
    traces = [
        record(tmp_path / str(n), lambda r: r.record("w", values(4, seed=r.seed)), seed=n) for n in (0, 1)
    ]
    assert "different seeds, 0 and 1" in judge(*traces).diagnosis[0]


def test_a_wrong_update_is_told_from_a_wrong_gradient_and_from_drift():
    def lines(name, step):
        return compare(faulty(name, lambda _, value: value + NOISE, step=step), "tp2").diagnosis

    assert lines("grad norm", 0) == ()
    [update] = lines("weight norm", 1)
    assert "the fault is in the optimiser's update" in update
    [drift] = lines("grad norm", 2)
    assert drift.startswith("all before step 2 matches, so it drifts only after an update")


def clipped(change, norm_factor=1.0, limit=1.0):
    """Each rank clips by the norm of its own gradients, which is about 15 where none is changed."""

    def job(rank):
        gradients = {name: values(6, 8, seed=at) for at, name in enumerate("abcde")}
        if is_parallel(rank):
            gradients = {name: change(rank, name, gradient) for name, gradient in gradients.items()}
        norm = np.linalg.norm(list(gradients.values())) * (norm_factor if is_parallel(rank) else 1)
        for name, gradient in gradients.items():
            rank.record(f"grad {name}", gradient * np.float32(limit / max(norm, limit)))
        rank.record("grad_norm", np.float32(norm))

    return job


def times(factor, names):
    return lambda _, name, gradient: gradient * (factor if name in names else 1)


def unreduced(names):
    return lambda rank, name, g: (3 * NOISE, g - 3 * NOISE)[tp(rank)] if name in names else g


@pytest.mark.parametrize("limit", [1, 15, 18, 1000], ids=["both", "barely", "the faulty run", "neither"])
@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (times(2, "d"), "it is 2 times the baseline, and 2 is the tp degree"),
        (times(0.5, "d"), "it is 1/2 of the baseline"),
        (unreduced("d"), "an all-reduce over tp is missing"),
    ],
)
def test_the_culprit_comes_first_whichever_run_clips(change, cause, limit):
    verdict = compare(clipped(change, limit=limit), "tp2")
    assert [check.name for check in verdict.failures[:2]] == ["grad d", "grad_norm"]
    assert cause in verdict.diagnosis[0]
    assert ("4 other gradients were right until clipped" in verdict.diagnosis[-1]) == (
        len(verdict.failures) > 2
    )


def test_clipping_is_undone_when_every_gradient_is_wrong():
    [line] = compare(clipped(unreduced("abcde")), "tp2").diagnosis
    assert "an all-reduce over tp is missing" in line


def test_a_wrong_clipping_norm_comes_before_the_gradients_that_it_scales():
    verdict = compare(clipped(times(1, ""), norm_factor=2**0.5), "tp2")
    assert (verdict.first.name, len(verdict.failures)) == ("grad_norm", 6)
    [line] = verdict.diagnosis
    assert line.startswith("grad_norm is 1.41421 times the baseline")
    assert line.endswith("the norm is wrong")


def test_a_factor_that_every_gradient_shares_is_named():
    [line] = compare(clipped(times(2, "abcde"), limit=1000), "tp2").diagnosis
    assert line.startswith("every gradient is 2 times the baseline, and 2 is the tp degree")


def test_a_scale_that_clipping_hides_shows_in_the_norm():
    verdict = compare(clipped(times(2, "abcde")), "tp2")
    assert [check.name for check in verdict.failures] == ["grad_norm"]
    assert "2 is the tp degree" in verdict.diagnosis[0]


@pytest.mark.parametrize("cause", CAUSES)
def test_the_cause_is_the_same_when_a_tensor_is_read_in_many_windows(cause, monkeypatch):
    job = faulty(*CAUSES[cause][:2])
    at_once = compare(job, "dp3-tp2")
    monkeypatch.setattr(placement, "WINDOW", 5)
    assert compare(job, "dp3-tp2") == at_once
