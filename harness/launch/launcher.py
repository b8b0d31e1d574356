"""Running one job on a set of new processes.

The launcher lives in the calling process. For each job it leases devices and ports, reserves a server from
the pool, and monitors the ranks that the server starts. When the job ends, the server kills the ranks and
the lease is released. Closing the launcher ends its running jobs and disconnects it from its servers.
"""

from __future__ import annotations

import logging
import os
import pickle
import threading
import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any, TypeVar

from harness.errors import HarnessError, JobError
from harness.launch import channel, devices, leases, monitor, serialisation
from harness.launch.hooks import Hook, RankSpec
from harness.launch.messages import (
    Assignment,
    Context,
    HoldLease,
    ServerConfig,
    Start,
)
from harness.launch.pool import Pool
from harness.layout import Device

T = TypeVar("T")

MAX_JOB_RANKS = 128
_log = logging.getLogger(__name__)


class Launcher:
    """Runs jobs, from any number of threads. Nothing starts before the first, and nothing outlives `close`.

    `start` defaults to "fork" on CPU and "spawn" on GPUs. Launchers with the same `share` key and equal
    hooks use the same warm servers, in whichever process they are.
    """

    def __init__(
        self,
        device: Device = "cpu",
        hooks: Sequence[Hook] = (),
        start: Start | None = None,
        share: str | None = None,
    ) -> None:
        if device not in ("cpu", "gpu"):
            raise HarnessError(f"unknown device {device!r}: use 'cpu' or 'gpu'")
        if start not in (None, "fork", "spawn"):
            raise HarnessError(f"unknown way to start ranks {start!r}: use 'fork' or 'spawn'")
        if (device, start) == ("gpu", "fork"):
            raise HarnessError("ranks on GPUs cannot be forked, as CUDA does not survive a fork: use 'spawn'")
        self.device: Device = device
        self.start: Start = start or ("fork" if device == "cpu" else "spawn")
        self._hooks = list(hooks)
        self._closed, self._closer = channel.pair()
        self._pool = Pool(share or uuid.uuid4().hex, self._closed)
        self._idle = threading.Condition()
        self._running = 0

    def __enter__(self) -> Launcher:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """End the jobs that are in flight, and the servers that no other launcher uses."""
        with self._idle:
            self._closer.close()
            self._idle.wait_for(lambda: not self._running)
            self._pool.close()
            self._closed.close()

    def run(
        self,
        job: Callable[[RankSpec], T],
        world_size: int,
        *,
        folder: Path,
        timeout: float,
        import_path: tuple[str, ...] | None = None,
        kind: str = "",
        on_wait: Callable[[str | None], object] = lambda _: None,
    ) -> list[T]:
        """Call `job` in `world_size` new processes and return their results by rank, or raise `JobError`.

        The timeout starts once the job has its devices and its ranks have done the hooks' imports.
        `import_path` is the ranks' ``sys.path``, by default this process's. `kind` labels the job for the
        hooks. `on_wait` is told what the job is waiting for, and None once it has its devices.
        """
        if not 1 <= world_size <= MAX_JOB_RANKS:
            raise HarnessError(f"a job has 1 to {MAX_JOB_RANKS} ranks, not {world_size}")
        if not timeout > 0:
            raise HarnessError(f"a job's timeout is a positive number of seconds, not {timeout}")
        folder, packed = Path(folder).absolute(), _pack(job)
        context = Context.here(_merge([hook.import_environment(self.device) for hook in self._hooks]))
        hidden = devices.NO_GPUS if self.device == "cpu" else {}
        context = replace(context, environment=context.environment | hidden, path=import_path or context.path)
        candidates = self._candidates(world_size)
        pool = context.environment.get(leases.POOL_VARIABLE, "")
        count = min(world_size, len(candidates))  # On CPU, a job too big for the machine gets all of it.
        # The server is chosen last, as it may die or go out of date while the job waits for devices.
        with (
            _passing_on_shortage(),
            self._in_flight() as config,
            leases.lease(candidates, count, pool, self._closed, on_wait) as lease,
            leases.hold_ports(1 + world_size) as ports,
            self._pool.reserve(config, context) as reservation,
        ):
            _log.debug("%s starts on %s, with ports %s", folder, ", ".join(lease), ports)
            channel.send(reservation.connection, HoldLease(), list(lease.values()))
            common = {leases.POOL_VARIABLE: str(reservation.scratch)}
            if self.device == "gpu":
                common["CUDA_VISIBLE_DEVICES"] = ",".join(lease)
            first = RankSpec(0, world_size, self.device, folder, reservation.scratch, ports, kind)
            assignments = [
                Assignment(spec, context, _merge([common, *(h.rank_environment(spec) for h in self._hooks)]))
                for spec in (replace(first, index=index) for index in range(world_size))
            ]
            results = monitor.execute(packed, reservation, assignments, timeout, self._closed)
        return [_unpack(index, result) for index, result in enumerate(results)]

    @contextmanager
    def _in_flight(self) -> Iterator[ServerConfig]:
        """Count a job while it runs, so that `close` waits for it."""
        with self._idle:
            if self._closer.fileno() < 0:
                raise HarnessError("the launcher is closed")
            config = self._config
            self._running += 1
        try:
            yield config
        finally:
            with self._idle:
                self._running -= 1
                self._idle.notify_all()

    @cached_property
    def _config(self) -> ServerConfig:
        libraries = [name for hook in self._hooks for name in hook.libraries() if self.start == "spawn"]
        return ServerConfig(self.device, self.start, serialisation.pack(self._hooks), tuple(libraries))

    def _candidates(self, world_size: int) -> dict[str, str]:
        """The devices that a job may lease, each with the queue that it waits in."""
        if self.device == "cpu":
            return {f"cpu{slot}": "cpu" for slot in devices.cpu_slots()}
        gpus = devices.visible_gpus()
        if len(gpus) < world_size:
            visible = os.environ.get("CUDA_VISIBLE_DEVICES")
            within = "" if visible is None else f" inside CUDA_VISIBLE_DEVICES={visible!r}"
            raise devices.NotEnoughDevices(
                f"needs {world_size} GPU{'s' * (world_size > 1)}, and this machine has {len(gpus)}{within}"
            )
        return {gpu.uuid: gpu.uuid for gpu in gpus}


@contextmanager
def _passing_on_shortage() -> Iterator[None]:
    """A rank may find that its card lacks what the job needs. To the caller, that is too few cards."""
    try:
        yield
    except JobError as error:
        if isinstance(error.exception, devices.NotEnoughDevices):
            raise error.exception from None
        raise


def _merge(environments: list[dict[str, str]]) -> dict[str, str]:
    return {name: value for environment in environments for name, value in environment.items()}


def _pack(job: object) -> bytes:
    if not callable(job):
        raise JobError(f"a job is a callable that each rank calls, not {type(job).__name__}")
    try:
        return serialisation.pack_job(job)
    except Exception as error:
        raise JobError(
            f"the job cannot be sent to its ranks: {error}. Create such objects inside the job, "
            "and let it refer only to what can be pickled.",
            summary=f"{type(error).__name__}: {error}",
        ) from None


def _unpack(index: int, result: bytes) -> Any:
    try:
        return pickle.loads(result)
    except Exception as error:
        summary = f"{type(error).__name__}: {error}"
        message = f"the result of rank {index} cannot be read here: {summary}. Return plain data."
        raise JobError(message, rank=index, summary=summary) from error
