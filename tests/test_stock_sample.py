"""The speed benchmark's estimate of the stock way, against a population whose total is known."""

import random
import statistics

import pytest

from benchmarks.speed.sampling import estimate_total

_draw = random.Random(0)
JOBS = [(n, 2 + 1.5 * n + _draw.gauss(0, 1)) for n in _draw.choices([1, 2, 4, 8], [4, 4, 2, 1], k=600)]
RANKS, TOTAL = [ranks for ranks, _ in JOBS], sum(seconds for _, seconds in JOBS)


def test_the_standard_error_is_the_spread_of_the_estimates():
    totals, errors = zip(
        *(estimate_total(random.Random(n).sample(JOBS, 30), RANKS) for n in range(400)), strict=True
    )
    assert statistics.mean(totals) == pytest.approx(TOTAL, rel=0.005)
    assert statistics.mean(errors) == pytest.approx(statistics.stdev(totals), rel=0.15)


def test_a_sample_of_every_job_is_exact():
    assert estimate_total(JOBS, RANKS) == (TOTAL, 0)
