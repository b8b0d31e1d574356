import pytest
from hypothesis import given
from hypothesis import strategies as st

from harness.errors import LayoutError
from harness.layout import GRID, Layout
from harness.rank import recording
from harness.trace.grid import Grid

degrees = st.integers(1, 3)


@st.composite
def layouts(draw):
    ep, tp, pp, sharding = (draw(degrees) for _ in range(4))
    return Layout(
        dp=ep * draw(st.integers(1, 2)),
        tp=tp,
        pp=pp,
        vpp=draw(degrees) if pp > 1 else 1,
        sharding=sharding,
        stage=draw(degrees) if sharding > 1 else 1,
        ep=ep,
        sp=tp > 1 and draw(st.booleans()),
        pir=draw(st.booleans()),
    )


@given(layouts(), st.randoms())
def test_words_may_come_in_any_order_and_case(layout, random):
    words = [random.choice([word, word.upper()]) for word in str(layout).split("-")]
    random.shuffle(words)
    assert Layout.parse("-".join(words)) == layout


@pytest.mark.parametrize(
    ("text", "canonical", "ranks"),
    [
        ("single", "single", 1),
        (" PIR-sp-MP2-dp2\n", "dp2-tp2-sp-pir", 4),
        ("sharding2-pp2-vpp2", "pp2-vpp2-sharding2-stage1", 4),
        ("ep2-dp4", "dp4-ep2", 4),
    ],
)
def test_canonical_spelling(text, canonical, ranks):
    layout = Layout.parse(text)
    assert (str(layout), layout.world_size) == (canonical, ranks)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("tp0", "tp must be 1 or more"),
        ("dp2-sp", "needs tp2 or more"),
        ("tp2-turbo", "unknown word 'turbo'"),
        ("", "unknown word ''"),
        ("single-tp2", "write single alone"),
        ("tp", "needs a number"),
        ("tp2-sp2", "takes no number"),
        ("tp2-mp2", "tp is given twice"),
        ("vpp2", "needs pp2"),
        ("stage1", "needs sharding2"),
        ("sharding2-stage4", "stages 1, 2 and 3"),
        ("dp3-ep2", "multiple"),
        ("dp100000", "the limit is 4096"),
        (2, "a layout is text"),
    ],
)
def test_a_bad_layout_gets_one_line_with_the_cause(text, cause):
    with pytest.raises(LayoutError, match=cause) as caught:
        Layout.parse(text)
    assert "\n" not in str(caught.value)


def group_of(layout, rank, dimension):
    return Grid(layout, list(map(layout.coordinates, range(layout.world_size)))).groups((dimension,))[rank]


@given(layouts(), st.sampled_from([*GRID, "ep"]), st.data())
def test_a_group_walks_one_dimension_in_order(layout, dimension, data):
    rank = data.draw(st.integers(0, layout.world_size - 1))
    group = group_of(layout, rank, dimension)
    assert rank in group
    walked = [layout.coordinates(member)[dimension] for member in group]
    assert walked == list(range(getattr(layout, dimension)))


def test_tp_ranks_are_neighbours_and_share_a_batch(tmp_path):
    def batch_shard(index):
        with recording(tmp_path, index, layout) as rank:
            return rank.batch_shard

    layout = Layout.parse("dp2-tp2-sharding2")
    assert group_of(layout, 5, "tp") == (4, 5)
    assert [batch_shard(rank) for rank in range(8)] == [0, 0, 1, 1, 2, 2, 3, 3]
