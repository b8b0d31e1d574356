"""Green means checked: each way of showing nothing fails, and the message names the cause."""

import numpy as np
import pytest

from harness import HarnessError
from harness.compare.explanation import describe
from tests.compare.jobs import compare, faulty, is_parallel, record, training, values

W = values(4, 6)


def whole(rank):
    rank.record("w", W)


def test_the_same_training_passes():
    verdict = compare(training, "dp2-tp2")
    assert verdict.passed
    assert describe(verdict).startswith("dp2-tp2 matches a single card: 27 tensors")


def nothing(rank):
    pass


@pytest.mark.parametrize(
    ("job", "baseline", "message"),
    [
        (nothing, nothing, "nothing was recorded by either run"),
        (nothing, whole, "nothing was recorded by tp2"),
        (whole, nothing, "nothing was recorded by the baseline"),
        (lambda r: r.record("w", W[:0]), None, "checks nothing: every recorded tensor is empty"),
        (lambda r: [r.record("loss", 1.0), r.record("grad w", 0 * W)], None, "every gradient is zero"),
        (lambda r: r.record("w.grad", 0 * W), None, "every gradient is zero"),
        (lambda r: [whole(r), r.record("x", 1)], whole, "x was recorded by tp2 only"),
        (whole, lambda r: [whole(r), r.record("x", 1)], "x was recorded by the baseline only"),
        (whole, lambda r: [whole(r), r.record("w", W, step=1)], "only, as was all of step 1"),
        (
            lambda r: r.record("w", [1.0]),
            lambda r: r.record("w", 1.0),
            "shape (1,), and the baseline's is ()",
        ),
        (lambda r: r.record("w", W.T), whole, "has shape (6, 4), and the baseline's is (4, 6)"),
        (lambda r: r.record("w", W[:2]), whole, "if each rank holds a slice, pass split= or index="),
        (lambda r: r.record("w", W[: r.index + 1]), whole, "(1, 6) by rank 0, and (2, 6) by rank 1"),
        (lambda r: r.record("w", np.nan), None, "NaN or infinity in the baseline and on ranks 0 and 1"),
        (lambda r: r.record("w", np.inf), None, "NaN or infinity in the baseline and on ranks 0 and 1"),
        (lambda r: r.record("w", -np.inf), None, "NaN or infinity in the baseline and on ranks 0 and 1"),
        (lambda r: r.record("w", [0.0, np.nan][r.index]), None, "w holds NaN or infinity on rank 1"),
        (lambda r: r.record("w", W + r.index), None, "only rank 1 is wrong"),
        (lambda r: r.index or whole(r), None, "w is missing a copy: rank 1 did not record it"),
        (lambda r: r.index or r.record("w", W, split={"tp": 0}), None, "missing a slice: rank 1 did not"),
        (lambda r: r.record("w", W[:3], index=slice(3)), whole, "no rank holds element [3, 0] of (4, 6)"),
        (lambda r: r.record("w", W[:1], index=slice(4)), whole, "where its index selects (4, 6)"),
        (lambda r: r.record("w", W[:1], index=[9]), whole, "index on rank 0 that does not fit shape (4, 6)"),
        (lambda r: r.record("w", W[[0, 0]], index=[0, 0]), whole, "names one position twice"),
        (lambda r: r.record("w", W, split={"tp": r.index}), whole, "is split as {'tp': 0}"),
        (lambda r: r.record("w", W, sum_over=["tp"][r.index :]), whole, "has another sum_over or mean_over"),
        (lambda r: [whole(r), whole(r)], whole, "w was recorded twice in one step by rank 0"),
        (whole, lambda r: [whole(r), whole(r)], "w in the baseline was recorded twice"),
    ],
)
def test_it_fails_and_names_the_cause(job, baseline, message):
    verdict = compare(job, "tp2", baseline=baseline)
    assert not verdict.passed
    assert message in describe(verdict)


def test_a_mean_needs_every_part():
    verdict = compare(lambda rank: rank.index or rank.record("loss", 1.0, mean_over="sharding"), "sharding2")
    assert verdict.first.problem == "is a mean that is missing a part: rank 1 did not record it"


def test_copies_that_each_pass_still_fail_when_they_part_from_each_other():
    def job(rank):
        rank.record("w", np.float32(1 + is_parallel(rank) * (-4e-5, 4e-5)[rank.index]))

    verdict = compare(job, "tp2")
    assert verdict.first.ranks == (0, 1)


@pytest.mark.parametrize(
    ("lacking", "where"),
    [({1}, "the baseline"), ({2}, "tp2"), ({1, 2}, "the baseline or in tp2: make the loss depend on it")],
)
def test_a_trainable_weight_needs_a_gradient_on_both_sides(lacking, where):
    def job(rank):
        for step in range(2):
            rank.record("grad used", W, step=step)
            if step == 0 or rank.world_size not in lacking:
                rank.record("grad idle", W, step=step)
            rank.record("weight used", W, step=step)
            rank.record("weight idle", W, step=step)

    [failure] = compare(job, "tp2", tolerances={"*": 0.5}).failures
    assert (failure.name, failure.step) == ("grad idle", 1)
    assert f"the trainable weight got no gradient in {where}" in failure.problem


def test_a_gradient_may_be_named_with_a_suffix():
    assert compare(lambda rank: [rank.record(name, W) for name in ("weight w", "w.grad")], "tp2").passed


def test_a_value_is_copied_as_it_is_recorded():
    def job(rank):
        held = W.copy()
        rank.record("w", held)
        held += rank.world_size

    assert compare(job, "tp2").passed


def test_the_first_failure_is_the_first_in_execution_order():
    def job(rank):
        for step in (1, 0):
            for name in ("weight w", "grad w", "loss"):
                rank.record(name, W * rank.world_size, step=step)

    order = [(check.step, check.name) for check in compare(job, "tp2").failures]
    assert order == [(step, name) for step in (0, 1) for name in ("loss", "grad w", "weight w")]


def test_a_gradient_wrong_by_a_thousandth_is_named_with_its_step_and_ranks():
    job = faulty("grad head", lambda rank, g: g * np.float32(1 + 1e-3 * rank.coordinates["tp"]), step=1)
    lines = describe(compare(job, "dp2-tp2")).splitlines()
    assert lines[0] == "dp2-tp2 differs from a single card at step 1: 1 of 27 tensors"
    assert lines[1].startswith("  first:  grad head   error")
    assert lines[1].endswith("on ranks 1 and 3")


@pytest.mark.parametrize(
    ("arguments", "options", "message"),
    [
        ((W, "w"), {}, "the name must be text, and comes before the value"),
        (("w", None), {}, "the value is None"),
        (("w", "text"), {}, "a value holds real numbers"),
        (("w", 1j), {}, "holds complex128"),
        (("w", W), {"step": 0.5}, "cannot be interpreted as an integer"),
        (("w", W), {"split": 1}, "split maps dimensions to axes"),
        (("w", W), {"split": {"tp": 2}}, r"axis 2, and the value has shape \(4, 6\)"),
        (("w", W), {"sum_over": "data"}, "'data' is not a dimension"),
        (("w", W), {"split": {"tp": 0}, "sum_over": "mp"}, "a dimension may appear only once"),
        (("w", W), {"split": {"tp": 0}, "index": 0}, "give split or index, not both"),
        (("w", W), {"flat": True}, "so it needs one"),
        (("w", W), {"index": [0.5]}, "not floats"),
        (("w", W), {"shape": [-1]}, "negative length"),
        (("w", W), {"dtype": "int8"}, "dtype is one of float64"),
    ],
)
def test_a_bad_record_is_refused_at_once(tmp_path, arguments, options, message):
    with pytest.raises(HarnessError, match=f"(?s)cannot record .*{message}"):
        record(tmp_path, lambda rank: rank.record(*arguments, **options))
