"""Faults that exist only in half precision."""

from benchmarks.faults import sites
from benchmarks.faults.planting import Edit
from benchmarks.faults.trial import Fault

_FLEET = "paddle.distributed.fleet"
_MASTER_GRADIENTS = "half/test_half.py::test_master_gradients"

FAULTS = (
    Fault(
        "an overflow stays on its rank",
        "half/test_half.py::test_overflow_on_one_rank[tp2]",
        "*skipped on rank 1, but not on rank 0*",
        Edit(
            f"{_FLEET}.scaler:distributed_scaler",
            "paddle.distributed.all_reduce(",
            "False and {}",
        ),
        "found_inf is not all-reduced",
        stops=True,
    ),
    Fault(
        "sharding hands out no updated 16-bit weights",
        f"{_MASTER_GRADIENTS}[sharding2-stage1-bfloat16]",
        "weight *",
        Edit(f"{sites.SHARDING}.step", "self._sharding_sync_parameters()", "pass"),
    ),
)
