"""Slices to whole: any way of cutting a tensor gives it back, and one wrong element never hides."""

import math
import tempfile
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from harness import HarnessError, Layout
from harness.compare.judge import judge
from harness.trace import arrays, placement
from harness.trace.assembly import read_tensor
from tests.compare.jobs import compare, is_parallel, record, values

DIMENSIONS = ("dp", "tp", "pp", "sharding")
layouts = st.sampled_from(["tp2", "tp3", "dp2-tp2", "dp3-pp2", "tp2-sharding2", "dp2-tp2-pp2"]).map(
    Layout.parse
)
shapes = st.lists(st.integers(1, 5), min_size=1, max_size=3).map(tuple)
many = settings(max_examples=150)


def cut(data, length, parts):
    """Uneven runs, some of them empty."""
    inner = data.draw(st.lists(st.integers(0, length), min_size=parts - 1, max_size=parts - 1))
    edges = [0, *sorted(inner), length]
    return [slice(*edges[at : at + 2]) for at in range(parts)]


def counting(shape):
    return np.arange(1, math.prod(shape) + 1, dtype="float32").reshape(shape)


def check_round_trip(data, layout, whole, piece_of):
    """``piece_of(coordinates)`` gives a rank's values and the options to record them with."""
    order = data.draw(st.permutations(range(layout.world_size)))
    places = [{name: layout.coordinates(at)[name] for name in DIMENSIONS} for at in order]
    pieces = [piece_of(place) for place in places]
    culprit = data.draw(st.sampled_from([at for at, (held, _) in enumerate(pieces) if held.size]))
    element = data.draw(st.integers(0, pieces[culprit][0].size - 1))

    def job(rank):
        held, options = pieces[rank.index]
        rank.place(**places[rank.index])
        rank.record("right", held, **options)
        spoiled = np.array(held)
        if rank.index == culprit:
            spoiled.flat[element] += 8
        rank.record("wrong", spoiled, **options)

    with (
        tempfile.TemporaryDirectory() as folder,
        mock.patch.object(placement, "WINDOW", data.draw(st.sampled_from([7, 24, 1000]))),
        mock.patch.object(arrays, "_MAPPED_FROM", data.draw(st.sampled_from([1, 1000]))),
    ):
        baseline = record(Path(folder, "a"), lambda rank: [rank.record(n, whole) for n in ("right", "wrong")])
        trace = record(Path(folder, "b"), job, layout)
        np.testing.assert_array_equal(read_tensor(trace, ("right", 0), whole.shape), whole)
        right, wrong = judge(baseline, trace).checks
    assert (right.passed, right.error) == (True, 0)
    assert wrong.differs
    assert culprit in wrong.ranks


@many
@given(st.data(), layouts, shapes)
def test_uneven_nested_and_partial_slices_make_the_whole(data, layout, shape):
    whole = counting(shape)
    roles = st.sampled_from([*range(len(shape)), "sum_over", "mean_over", "copy"])
    role = {name: data.draw(roles) for name in data.draw(st.permutations(DIMENSIONS))}
    split = {name: axis for name, axis in role.items() if isinstance(axis, int)}
    over = {kind: [name for name in role if role[name] == kind] for kind in ("sum_over", "mean_over")}
    nested = {axis: [name for name in split if split[name] == axis] for axis in range(len(shape))}
    degrees = {axis: [getattr(layout, name) for name in names] for axis, names in nested.items()}
    runs = {axis: cut(data, shape[axis], math.prod(degrees[axis])) for axis in nested}

    def piece_of(place):
        index = []
        for axis, names in nested.items():
            nth = np.ravel_multi_index([place[name] for name in names], degrees[axis]) if names else 0
            index.append(runs[axis][nth])
        held = whole[tuple(index)]
        for name in over["sum_over"]:
            held = held + 1 - getattr(layout, name) if place[name] == 0 else np.ones_like(held)
        for name in over["mean_over"]:
            held = held + (1 - getattr(layout, name) if place[name] == 0 else 1)
        return held, {"split": split, **over}

    check_round_trip(data, layout, whole, piece_of)


@many
@given(st.data(), layouts, shapes, st.sampled_from(["take", "cross", "mask", "points", "stride", "flat"]))
def test_indexed_pieces_make_the_whole(data, layout, shape, form):
    whole, axis = counting(shape), data.draw(st.integers(0, len(shape) - 1))
    shuffled = np.random.default_rng(data.draw(st.integers(0, 99))).permutation
    along, elements = shuffled(shape[axis]), shuffled(whole.size)
    rows, runs = cut(data, shape[axis], layout.tp), cut(data, whole.size, layout.tp)
    stated = {"shape": shape} if data.draw(st.booleans()) else {}

    def piece_of(place):
        nth, before = place["tp"], (slice(None),) * axis
        if form == "flat":
            return whole.ravel()[runs[nth]], {"index": runs[nth], "flat": True, **stated}
        index = {
            "take": (*before, along[rows[nth]] - shape[axis]),
            "cross": np.ix_(
                *(along[rows[nth]] if at == axis else np.arange(n) for at, n in enumerate(shape))
            ),
            "mask": np.isin(whole - 1, elements[runs[nth]]),
            "points": np.unravel_index(elements[runs[nth]], shape),
            "stride": (*before, slice(nth, None, layout.tp)),
        }[form]
        return whole[index], {"index": index, **stated}

    check_round_trip(data, layout, whole, piece_of)


@pytest.mark.parametrize(("outer", "inner"), [("dp", "tp"), ("tp", "dp")])
def test_two_dimensions_on_one_axis_nest_in_the_order_given(outer, inner):
    def job(rank, split):
        held = counting((12,))
        for name in (outer, inner):
            held = np.split(held, getattr(rank.layout, name))[rank.coordinates[name]]
        rank.record("w", held, split=split)

    assert compare(lambda rank: job(rank, {outer: 0, inner: 0}), "dp2-tp3").passed
    assert not compare(lambda rank: job(rank, {inner: 0, outer: 0}), "dp2-tp3").passed


def test_experts_are_split_over_ep_and_copied_over_the_rest_of_dp():
    experts = values(4, 3)

    def job(rank, wrong=None):
        held = np.split(experts, rank.layout.ep)[rank.coordinates["ep"]]
        rank.record("experts", held + (rank.index == wrong), split={"ep": 0})

    assert compare(job, "dp4-ep2").passed
    assert compare(lambda rank: job(rank, wrong=3), "dp4-ep2").first.ranks == (3,)


def test_a_stage_records_only_its_own_names():
    def job(rank):
        for layer in range(2):
            if not is_parallel(rank) or layer == rank.coordinates["pp"]:
                rank.record(f"layer {layer}", values(3, seed=layer))

    verdict = compare(job, "tp2-pp2")
    assert verdict.passed
    assert len(verdict.checks) == 2


def test_the_stated_coordinates_decide_where_a_slice_goes():
    whole = values(4, 6)

    def job(rank, stated=True):
        dp, tp = (rank.index % 2, rank.index // 2)
        if stated:
            rank.place(dp=dp, tp=tp)
            assert rank.batch_shard == dp
        rank.record("w", np.split(whole, rank.layout.tp)[tp], split={"tp": 0})

    assert compare(job, "dp2-tp2").passed
    assert not compare(lambda rank: job(rank, stated=False), "dp2-tp2").passed


@pytest.mark.parametrize(
    ("coordinates", "message"),
    [
        ({"tp": 0}, "ranks 0 and 1 of tp2 both sit at tp=0"),
        ({"tp": 2}, "tp2 has tp positions 0 to 1, not 2"),
        ({"ep": 0}, "rank.place takes dp, pp, sharding, sep, cp, tp, not ep"),
    ],
)
def test_coordinates_that_do_not_fill_the_grid_are_refused(tmp_path, coordinates, message):
    with pytest.raises(HarnessError, match=message):
        record(tmp_path, lambda rank: rank.place(**coordinates), "tp2")
