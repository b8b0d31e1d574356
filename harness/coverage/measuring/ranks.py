"""Measuring coverage in ranks.

The hook starts a tracer in the warm server, before the slow imports, and each forked rank inherits it. A rank
saves what it ran to a file of its own when its job ends, when it exits early, or just before it is killed.
"""

from __future__ import annotations

import hashlib
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from harness.coverage.measuring.untraced_imports import may_measure, skip_library_imports
from harness.launch.hooks import Hook, RankSpec
from harness.layout import Device
from harness.patching import around

if TYPE_CHECKING:
    from harness.coverage.measuring.tracing import Scope, Tracer

_FILE_VARIABLE = "MULTIGPU_COVERAGE_FILE"


@dataclass
class RankOutputs:
    """Where the ranks that a process starts leave their coverage."""

    scope: Scope
    folder: Path
    #: The ranks that were told to save a file there.
    specs: list[RankSpec] = field(default_factory=list)


def rank_file(folder: Path, job_folder: Path, rank: int) -> Path:
    job = hashlib.sha256(os.fsencode(job_folder.resolve())).hexdigest()[:16]
    return folder / f"{job}.{rank}.json"


def rank_files(file: Path) -> list[Path]:
    """A rank's own file, then those of the processes that it forked."""
    return [file, *file.with_suffix("").glob("*.json")]


def is_measured(kind: str) -> bool:
    """A calibration run only repeats its baseline, and the base commit's code is not the checkout's."""
    return kind not in ("calibration", "base")


class RankCoverage(Hook):
    """Traces from before the slow imports, so a rank has their lines whether it was forked or spawned."""

    _tracer: Tracer
    _save: Callable[[], None] | None = None

    def __init__(self, scope: Scope, outputs: RankOutputs | None = None) -> None:
        self._scope = scope
        self._outputs = outputs

    def __reduce__(self) -> tuple[Any, ...]:
        # The folder is left out: each xdist worker has its own, and workers share a server only if
        # their hooks pickle to the same bytes.
        return RankCoverage, (self._scope,)

    def rank_environment(self, spec: RankSpec) -> dict[str, str]:
        if self._outputs is None or not is_measured(spec.kind):
            return {}
        self._outputs.specs.append(spec)
        self._outputs.folder.mkdir(mode=0o700, exist_ok=True)
        return {_FILE_VARIABLE: str(rank_file(self._outputs.folder, spec.folder, spec.index))}

    def belongs_in_rank(self, package: str) -> bool:
        return may_measure(self._scope, package)

    def warm(self, device: Device) -> None:
        from harness.coverage.measuring.tracing import Tracer

        self._tracer = Tracer(self._scope)
        self._tracer.start()
        self._trace_all_imports = skip_library_imports(self._scope)

    @contextmanager
    def around(self, spec: RankSpec) -> Iterator[None]:
        # A job's own imports are few and can call measured code, so they are all traced.
        self._trace_all_imports()
        if _FILE_VARIABLE not in os.environ:
            self._tracer.stop()
            yield
            return
        file, pid = Path(os.environ.pop(_FILE_VARIABLE)), os.getpid()
        self._tracer.cut()  # Spawned ranks then share the batch of their imports, as forked ones do.
        self._tracer.note("temporary", str(spec.scratch))

        def save() -> None:
            if os.getpid() == pid:
                self._tracer.save(file, file.parent)
            else:
                file.with_suffix("").mkdir(exist_ok=True)
                self._tracer.save(file.with_suffix("") / f"{os.getpid()}.json", file.parent)

        # A data loader's workers also end with os._exit.
        @around(os, "_exit")
        def save_and_exit(real_exit: Callable[[int], None], status: int) -> None:
            with suppress(Exception):
                save()
            real_exit(status)

        self._save = save
        try:
            yield
        finally:
            self._tracer.check_still_tracing()
            self._tracer.stop()
            save()

    def diagnostics(self) -> str:
        # The rank is about to be killed, and its main thread may be stuck where no signal handler runs.
        if self._save:
            self._save()
        return ""
