"""The cache of rewritten functions never fails a job, and stays small."""

import os

from hypothesis import given
from hypothesis import strategies as st

from harness.paddle.compiled import cache


def build():
    return "x = 1", compile("x = 1", "<test>", "exec")


def never():
    raise AssertionError("it was built again")


@given(at=st.integers(0, 500), damage=st.binary(max_size=3), rest=st.booleans())
def test_a_damaged_entry_is_built_again(tmp_path_factory, at, damage, rest):
    entry = tmp_path_factory.mktemp("cache") / "entry"
    cache.cached(entry, build)
    whole = entry.read_bytes()
    entry.write_bytes(whole[:at] + damage + whole[at + 1 :] * rest)
    assert cache.cached(entry, build) == build()
    assert cache.cached(entry, never) == build()


def test_the_entries_that_were_used_longest_ago_are_pruned(tmp_path, monkeypatch):
    monkeypatch.setattr(cache, "MAX_ENTRIES", 4)
    for age, name in enumerate("abcd"):
        cache.cached(tmp_path / name, build)
        os.utime(tmp_path / name, (age, age))
    cache.cached(tmp_path / "a", never)
    cache.cached(tmp_path / "e", build)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["a", "e"]


def test_a_job_compiles_without_a_cache_that_cannot_be_written(launch):
    def job(rank):
        import paddle

        os.environ["XDG_CACHE_HOME"] = "/proc/nowhere"
        return float(paddle.jit.to_static(double, full_graph=True)(paddle.ones([])))

    assert launch(job, "single") == [2]


def double(x):
    def inner(y):
        return y + y

    return inner(x)
