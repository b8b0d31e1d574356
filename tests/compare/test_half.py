"""The rules for gradients in half precision, on made-up gradients with as much noise as a small Llama's."""

import tempfile
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from harness.collectives.operations import fold
from harness.compare.calibration import calibrate
from harness.compare.judge import judge
from harness.rank import recording
from harness.trace.reader import read_trace

NOISE = {"bfloat16": 2e-2, "float16": 2.5e-3}
FAULT = {"bfloat16": 1.05, "float16": 1.01}
SHAPES = {"grad matrix": (48, 80), "grad norm": (80,), "grad kernel": (16, 3, 20)}

examples = settings(max_examples=12, deadline=None, derandomize=True)
precisions, seeds = st.sampled_from(sorted(NOISE)), st.integers(0, 2**16)


def verdict_on(precision, seed, spoil, *, clip=None, calibrated=True, **options):
    exact = {name: np.random.default_rng(seed).standard_normal(shape) for name, shape in SHAPES.items()}

    def run(folder, number, spoil=None):
        noise = np.random.default_rng([seed, 1 + number])
        gradients = {
            n: g + NOISE[precision] / 2**0.5 * noise.standard_normal(g.shape) for n, g in exact.items()
        }
        if spoil:
            spoil(gradients)
        norm = np.sqrt(sum(np.square(gradient).sum() for gradient in gradients.values()))
        with recording(folder / str(number)) as rank:
            rank.declare("precision", precision)
            for name, gradient in gradients.items():
                rank.record(name, np.float32(gradient * (clip / norm if clip else 1)))
            rank.record("grad_norm", np.float32(norm))
        return read_trace(folder / str(number))

    with tempfile.TemporaryDirectory() as folder:
        baseline, *nudged = (run(Path(folder), number) for number in range(4))
        calibration = calibrate(baseline, nudged) if calibrated else None
        return judge(baseline, run(Path(folder), 9, spoil), calibration=calibration, **options)


def scaling(name, factor, where=...):
    def spoil(gradients):
        gradients[name][where] *= factor

    return spoil


@examples
@given(precisions, seeds, st.booleans())
def test_rounding_alone_passes(precision, seed, calibrated):
    assert verdict_on(precision, seed, None, calibrated=calibrated).passed


@examples
@given(precisions, seeds, st.sampled_from(sorted(SHAPES)), st.sampled_from([None, 1.0]))
def test_one_wrong_gradient_is_named_first_though_clipping_shares_its_error_out(precision, seed, name, clip):
    failures = verdict_on(precision, seed, scaling(name, FAULT[precision]), clip=clip).failures
    assert [check.name for check in failures if check.name != "grad_norm"] == [name]


@pytest.mark.parametrize("precision", NOISE)
@pytest.mark.parametrize(("where", "named"), [(np.s_[12:24], "[12:24, :]"), (np.s_[:, 70:], "[:, 70:80]")])
def test_a_wrong_part_is_named(precision, where, named):
    [failure] = verdict_on(precision, 0, scaling("grad matrix", FAULT[precision], where)).failures
    assert f"times the baseline in {named} of (48, 80)" in failure.problem


def test_a_wrong_factor_fails_without_a_calibration_too():
    verdict = verdict_on("bfloat16", 0, scaling("grad kernel", 1.05), calibrated=False)
    assert float(verdict.first.problem.split()[1]) == pytest.approx(1.05, abs=0.003)


def test_an_error_that_has_no_direction_fails_by_its_norm():
    def drop_a_token(gradients):
        gradients["grad matrix"] += 0.08 * np.random.default_rng(1).choice([-1, 1], (48, 80))

    assert "of its norm" in verdict_on("bfloat16", 0, drop_a_token).first.problem


def test_an_override_lifts_the_finer_rules():
    assert verdict_on("bfloat16", 0, scaling("grad norm", 1.05), tolerances={"grad norm": 0.2}).passed


@pytest.mark.parametrize(
    ("one", "half_a_step"), [(np.uint16(0x3F80), np.uint16(0x3B80)), np.float16([1, 2**-11])]
)
def test_a_collective_rounds_each_partial_sum(one, half_a_step):
    assert fold([np.array([part]) for part in (one, half_a_step, half_a_step)], "sum") == one
    assert fold([np.array([part]) for part in (half_a_step, half_a_step, one)], "sum") > one
