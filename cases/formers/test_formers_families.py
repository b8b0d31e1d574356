"""PaddleFormers' families load one card's checkpoint, and train under their layouts as one card does."""

import pytest

from ..families.checks import check_run, missing_runs
from ..families.family import cases
from ..families.paddleformers_table import FAMILIES, LEFT_OUT

pytestmark = pytest.mark.multigpu


@pytest.mark.parametrize(("model", "run"), cases("paddleformers", FAMILIES))
def test_family(parity, launch, tmp_path_factory, model, run):
    check_run(parity, launch, tmp_path_factory, model, run)


def test_the_table_has_every_parallel_model(launch):
    assert missing_runs(launch, "paddleformers", FAMILIES).keys() == LEFT_OUT.keys()
