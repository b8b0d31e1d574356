"""This process's transport, which lasts as long as its job. Importable without Paddle."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from harness.collectives.operations import Collectives
from harness.collectives.transport import Address, Transport
from harness.errors import HarnessError

_transport: Transport | None = None


@contextmanager
def joined(index: int, world_size: int, folder: Path) -> Iterator[None]:
    global _transport
    if world_size > 1:
        _transport = Transport(index, [str(folder / f"cpu.{r}") for r in range(world_size)])
    yield
    drain(finish=True)


@contextmanager
def joined_over_tcp(index: int, addresses: Sequence[Address], secret: bytes) -> Iterator[None]:
    """For ranks that another launcher started. They wait for each other before they exit."""
    global _transport
    _transport = Transport(index, addresses, secret)
    yield
    drain()
    # A rank exits only after it has ended all its calls, so losing a peer in this barrier is no error.
    with suppress(ConnectionError):
        Collectives(_transport, tuple(range(len(addresses))), "end", "the end of the job").barrier().wait()


def transport() -> Transport:
    if _transport is None:
        raise HarnessError("the CPU backend serves only the ranks of a job with several ranks")
    return _transport


def drain(finish: bool = False) -> None:
    """Wait for every call that is under way."""
    if _transport is not None:
        _transport.finish() if finish else _transport.drain()


def recent_calls() -> str:
    calls = list(_transport.recent) if _transport else []
    return "\n".join(["recent collectives, oldest first:", *(f"  {call}" for call in calls)]) if calls else ""
