"""A rank's share of a fused weight, against a distributed checkpoint."""

import numpy as np
import pytest

from harness.recording.regions import Region
from harness.recording.saved_weights import SavedTensor, what_is_lost

WHOLE = np.arange(16.0).reshape(2, 8)
#: Each of two ranks holds half of the gate's columns, and half of up's.
COLUMNS = [np.array([0, 1, 4, 5]), np.array([2, 3, 6, 7])]


@pytest.mark.parametrize("tp", [0, 1])
@pytest.mark.parametrize(
    ("stored", "whole"),
    [
        (WHOLE, True),
        (WHOLE[:, np.concatenate(COLUMNS)], True),
        (WHOLE[:, np.concatenate(COLUMNS[::-1])], False),
    ],
    ids=["as one card has it", "side by side", "ranks swapped"],
)
def test_fused_shares(tp, stored, whole):
    region = Region(WHOLE.shape, (slice(None), COLUMNS[tp]))
    saved = [SavedTensor("0_0.distcp", stored, offset=(0, 0))]
    assert (what_is_lost(region.of(WHOLE), region, tp, saved) is None) == whole
