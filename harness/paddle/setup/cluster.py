"""Being a rank that ``paddle.distributed.launch`` started, on one of any number of machines.

That launcher owns the process. This module only sets the variables and patches that the harness's own ranks
get, and connects CPU ranks over TCP for the length of the job.
"""

import fcntl
import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass

import psutil

from harness.collectives import world
from harness.launch.devices import NO_GPUS
from harness.layout import Device
from harness.paddle.environment import cache_folder, endpoints
from harness.paddle.setup import rank_hook

SECRET_VARIABLE = "MULTIGPU_SECRET"


@dataclass(frozen=True)
class ExternalRank:
    index: int
    #: Each rank's host and port.
    endpoints: tuple[tuple[str, int], ...]


def launched_rank() -> ExternalRank | None:
    """This process's place in a launched job, or None if it was started by hand."""
    if "PADDLE_TRAINER_ID" not in os.environ or "PADDLE_TRAINER_ENDPOINTS" not in os.environ:
        return None
    return ExternalRank(int(os.environ["PADDLE_TRAINER_ID"]), endpoints())


@contextmanager
def external_rank(member: ExternalRank, device: Device) -> Iterator[None]:
    """Make this process what the harness's own ranks are. Paddle must not have been imported yet."""
    defaults = rank_hook.PaddleHook().import_environment(device)
    if device == "cpu":
        defaults["GLOO_SOCKET_IFNAME"] = _interface(member.endpoints[member.index][0])
    if master := os.environ.get("PADDLE_MASTER"):
        defaults["MASTER_ADDR"], _, defaults["MASTER_PORT"] = master.rpartition(":")
    os.environ.update(defaults | os.environ | (NO_GPUS if device == "cpu" else {}))
    several = device == "cpu" and len(member.endpoints) > 1
    with (
        rank_hook.running_on(device),
        world.joined_over_tcp(member.index, member.endpoints, _secret()) if several else nullcontext(),
    ):
        yield


def _interface(host: str) -> str:
    interfaces = psutil.net_if_addrs().items()
    return next((name for name, addresses in interfaces if any(a.address == host for a in addresses)), "lo")


def _secret() -> bytes:
    """The key with which CPU ranks authenticate. Machines that share no home folder need the variable."""
    if given := os.environ.get(SECRET_VARIABLE):
        return os.fsencode(given)
    folder = cache_folder()
    folder.mkdir(parents=True, exist_ok=True)
    with open(os.open(folder / "secret", os.O_RDWR | os.O_CREAT, 0o600), "r+b") as file:  # noqa: PTH123
        fcntl.flock(file, fcntl.LOCK_EX)
        if not (secret := file.read()):
            file.write(secret := secrets.token_bytes())
    return secret
