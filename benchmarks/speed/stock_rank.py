"""One process of the stock way: a saved job, with the CPU backend and none of the harness's caches."""

import json
import sys
from pathlib import Path

import wrapt

from harness.launch import serialisation
from harness.paddle.setup.cluster import ExternalRank, external_rank, launched_rank
from harness.rank import Probe, recording

saved, scratch = map(Path, sys.argv[1:])
about = json.loads(saved.read_text())
sys.path[:] = about["path"]
for speed_up in ("rewriting", "shortcuts"):
    wrapt.register_post_import_hook(
        lambda module: setattr(module, "install", str), f"harness.paddle.compiled.{speed_up}"
    )

member = launched_rank() or ExternalRank(0, (("127.0.0.1", 0),))
probe = Probe(
    save_to=scratch / "saved" if about["saves"] else None,
    resume_from=Path(about["checkpoint"]) if "checkpoint" in about else None,
)
with (
    external_rank(member, "cpu"),
    recording(scratch / "trace", member.index, about["layout"], probe=probe, scratch=scratch) as rank,
):
    serialisation.unpack_job(saved.with_suffix(".job").read_bytes())(rank)
