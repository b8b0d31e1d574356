"""What ``--against-base`` needs: the base's files, and the changes of results that the patch declares.

A trailer accepts the results of its own commit. Once anything has changed after that commit, the tests that
it names are compared with that commit instead of the base, so it cannot cover a later change.
"""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager

from harness.coverage.patch.base_settings import exported
from harness.gate.target import Target
from harness.parity.base_commit import TRAILER, BaseCommit


@contextmanager
def base_commits(target: Target, accepted: Sequence[str]) -> Iterator[tuple[BaseCommit, ...]]:
    """The merge base, then each earlier commit that accepts tests, newest first."""
    checkout, fork = target.checkout, target.stamp.against
    if fork is None:
        yield ()
        return
    patterns = {fork: list(accepted)}
    for commit, pattern in checkout.trailers(fork, TRAILER):
        changed = checkout.differing(commit) or any(path.endswith(".py") for path in checkout.untracked())
        patterns.setdefault(commit if changed else fork, []).append(pattern)
    with ExitStack() as stack:
        folders = {c: stack.enter_context(exported(checkout, c, checkout.files_at(c))) for c in patterns}
        root = str(checkout.root.resolve())
        yield tuple(BaseCommit(c, root, str(folder), tuple(patterns[c])) for c, folder in folders.items())
