"""Under ``coverage run`` or ``pytest --cov``: add what the ranks ran to this process's own data.

No rank file is left beside the data file, so nothing needs combining and no later run can count one.
"""

import os
import shutil
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

from coverage import Coverage

from harness.coverage.measuring.ranks import RankOutputs, rank_file, rank_files
from harness.coverage.measuring.tracing import Scope, Traced, TraceReader, executed_by
from harness.errors import HarnessError
from harness.patching import around

_joined: WeakKeyDictionary[Coverage, RankOutputs] = WeakKeyDictionary()


def join_current_measurement() -> RankOutputs | None:
    coverage: Any = Coverage.current()
    if coverage is None:
        return None
    if coverage not in _joined:
        # coverage.py's settings are relative to its first working folder; this object has absolute paths.
        files = coverage._inorout
        scope = Scope(
            coverage.config.branch,
            folders=tuple(files.source_dirs),
            packages=tuple(files.source_pkgs),
            include=tuple(files.include),
            omit=tuple(files.omit),
            watched=tuple(name.partition(".")[0] for name in files.source_pkgs),
        )
        outputs = _joined[coverage] = RankOutputs(scope, Path(tempfile.mkdtemp(prefix="multigpu-coverage-")))
        pid = os.getpid()

        # pytest-cov reports before the session ends and `coverage run` after it. Both save first.
        @around(coverage, "save")
        def save(save_own: Any) -> None:
            if os.getpid() == pid:
                _add_rank_data(coverage, outputs)
            save_own()

    return _joined[coverage]


def _add_rank_data(coverage: Any, outputs: RankOutputs) -> None:
    traced = list(_read_and_remove(outputs))
    executed, collector = executed_by(traced), coverage._collector
    if outputs.scope.branch:
        collector.covdata.add_arcs(collector.mapped_file_dict({f: e.arcs for f, e in executed.items()}))
    else:
        collector.covdata.add_lines(collector.mapped_file_dict({f: e.numbers() for f, e in executed.items()}))
    # coverage.py lists the files that never ran only for packages that this very process imported.
    files = coverage._inorout
    for package in list(files.source_pkgs_unmatched):
        top, *rest = package.split(".")
        if places := {Path(place, *rest) for each in traced for place in each.origins.get(top, ())}:
            files.source_pkgs_unmatched.remove(package)
            files.source_dirs.extend(str(place) for place in places if place.is_dir())


def _read_and_remove(outputs: RankOutputs) -> Iterator[Traced]:
    reader = TraceReader(outputs.folder)
    while outputs.specs:
        spec = outputs.specs.pop()
        try:
            yield from map(reader.read, rank_files(rank_file(outputs.folder, spec.folder, spec.index)))
        except (HarnessError, OSError):
            # Not a Python warning: `-W error` would turn it into the loss of all the other data.
            print(
                f"multigpu: rank {spec.index} of {spec.folder} left no usable coverage data, "
                "so lines that only it ran show as missed",
                file=sys.stderr,
            )
    shutil.rmtree(outputs.folder, ignore_errors=True)
