"""One process of the stock way: a saved job, with the CPU backend and none of the harness's caches."""

import json
import sys
import tempfile
from pathlib import Path

import wrapt

from harness.launch import serialisation
from harness.paddle.setup.cluster import ExternalRank, external_rank, launched_rank
from harness.rank import recording

saved = Path(sys.argv[1])
about = json.loads(saved.read_text())
sys.path[:] = about["path"]
for speed_up in ("rewriting", "shortcuts"):
    wrapt.register_post_import_hook(
        lambda module: setattr(module, "install", str), f"harness.paddle.compiled.{speed_up}"
    )

member = launched_rank() or ExternalRank(0, (("127.0.0.1", 0),))
with (
    tempfile.TemporaryDirectory() as folder,
    recording(Path(folder), member.index, about["layout"]) as rank,
    external_rank(member, "cpu"),
):
    serialisation.unpack_job(saved.with_suffix(".job").read_bytes())(rank)
