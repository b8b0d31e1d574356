"""A run that is saved in each of the Trainer's formats goes on as one unbroken card does."""

import fnmatch
from dataclasses import replace

import pytest

from harness import known_bug

from ..recipe import MASTER_GRADIENTS
from ..remote import Jobs
from .settings import AUTO, Resume

pytestmark = pytest.mark.multigpu
jobs, formats = (Jobs(__package__, module) for module in ("jobs", "formats"))

MASTERS = replace(AUTO, precision="bfloat16", arguments=MASTER_GRADIENTS)

SHARDED = {"save_sharded_model": True, "load_sharded_model": True}
SPLIT = {"sharding_parallel_config": "split_param"}
CONVERTED = {"auto_parallel_resume_form_hybrid_parallel": True}
ORDERED = {"ordered_save_group_size": 1}
META, MASTER_FILES = "model_meta.json", "master_weights-*-of-*"


def unified(*options):
    return {"unified_checkpoint": True, "unified_checkpoint_config": " ".join(options)}


UNMERGED = unified("ignore_merge_optimizer")
ROWS = {
    "sharded-into_split_param": Resume("sharding2", "sharding2", MASTERS, META, SHARDED, then=SPLIT),
    "sharded-from_split_param": Resume("sharding2", "sharding2", MASTERS, META, SHARDED, first=SPLIT),
    "sharded-split_param": Resume("sharding2", "sharding2", MASTERS, META, SHARDED | SPLIT),
    "sharded-pipeline": Resume(
        "pp2-sharding2",
        "pp2-sharding2",
        AUTO,
        META,
        SHARDED,
        then={"force_reshard_pp": True, "hybrid_parallel_topo_order": "sharding_first"},
    ),
    "unified-split_param": Resume("sharding2", "sharding2", MASTERS, MASTER_FILES, unified() | SPLIT),
    "unified-unmerged": Resume("tp2", "tp2", MASTERS, "optimizer.tp01.safetensors", UNMERGED),
    "unified-unmerged-split_param": Resume(
        "sharding2", "sharding2", MASTERS, "optimizer.shard01.safetensors", UNMERGED | SPLIT
    ),
    "unified-async-masters_only": Resume(
        "tp2", "sharding2", MASTERS, ".model_weight.done.1", unified("async_save", "skip_save_model_weight")
    ),
    "unified-async": Resume("dp2", "tp2", AUTO, ".optimizer_weight.done.1", unified("async_save")),
    "unified-machines": Resume("sharding2", "tp2", MASTERS, MASTER_FILES, unified(), machines=True),
    "converted-tp": Resume("tp2", "dp2", AUTO, "optimizer.tp01.pdopt", first=ORDERED, then=CONVERTED),
    "converted-stage3": Resume("sharding2-stage3", "dp2", AUTO, "optimizer.shard01.pdopt", then=CONVERTED),
    "converted-sharding": Resume("sharding2", "dp2", MASTERS, "optimizer.shard01.pdopt", then=CONVERTED),
    "converted-split_param": Resume("sharding2", "dp2", MASTERS, META, first=SHARDED | SPLIT, then=CONVERTED),
}


def check(parity, row, workarounds):
    options = {"resume_under": row.resumed_under, "workarounds": workarounds}
    result = parity(formats.train(row), row.layout, baseline=jobs.plain(row.recipe), **options)
    assert fnmatch.filter(result.results[0], row.file), result.results[0]


@pytest.mark.parametrize("name", ROWS)
def test_format(parity, name):
    check(parity, ROWS[name], "B101, B111, B120, B121")


@known_bug("B120", symptom=r"_ordered_save\(\) takes 3 positional arguments but 4")
def test_ordered_save(parity):
    check(parity, ROWS["converted-tp"], "B111")


@known_bug("B121", symptom=r"(?s)resuming .*assert len\(old_names\) == len\(partitioned_shard\)")
def test_converting_sharding_in_float32(parity):
    check(parity, replace(ROWS["converted-sharding"], recipe=AUTO), "B111")


@known_bug("B121", symptom=r"resuming .*'numpy.ndarray' object has no attribute 'numel'")
def test_converting_stage3(parity):
    check(parity, ROWS["converted-stage3"], "B101, B111")
