"""What ``--against-base`` needs: the base's files, and the changes of results that the patch declares."""

import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from harness.gate.target import Target
from harness.parity.base_commit import TRAILER, BaseCommit


@contextmanager
def base_commit(target: Target, accepted: Sequence[str]) -> Iterator[BaseCommit | None]:
    checkout, commit = target.checkout, target.stamp.against
    if commit is None:
        yield None
        return
    with tempfile.TemporaryDirectory(prefix="multigpu-base-") as folder:
        checkout.export(commit, checkout.files_at(commit), Path(folder))
        patterns = (*accepted, *checkout.trailers(commit, TRAILER))
        yield BaseCommit(commit, str(checkout.root.resolve()), folder, patterns)
