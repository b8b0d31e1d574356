"""Nothing in a job on one machine listens to the network."""

import ipaddress
import os
import socket

import psutil
import pytest

from tests.launch.support import barrier


def listeners():
    """Where each of this process's TCP servers can be reached, from the kernel's own account."""
    places = []
    for server in psutil.Process().net_connections("tcp"):
        if server.status == psutil.CONN_LISTEN:
            with socket.socket(fileno=os.dup(server.fd)) as copy:
                interface = copy.getsockopt(socket.SOL_SOCKET, socket.SO_BINDTODEVICE, 16).rstrip(b"\0")
            local = ipaddress.ip_address(server.laddr.ip).is_loopback
            places.append("a loopback address" if local else interface.decode() or "anywhere")
    return places


def data_parallel(paddle):
    paddle.distributed.init_parallel_env()
    model = paddle.DataParallel(paddle.nn.Linear(2, 2))
    model(paddle.ones([1, 2])).sum().backward()


def reshard_without_init(paddle):
    dist = paddle.distributed
    cut = dist.shard_tensor(paddle.ones([2, 2]), mesh := dist.ProcessMesh([0, 1]), [dist.Shard(0)])
    assert dist.reshard(cut, mesh, [dist.Replicate()])._local_value().shape == [2, 2]


@pytest.mark.parametrize(("work", "stores"), [(data_parallel, 2), (reshard_without_init, 1)])
def test_every_server_is_on_loopback(launch, monkeypatch, work, stores):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "absent0")  # As a cluster may set it.

    def job(rank):
        import paddle

        work(paddle)
        return listeners()

    first, second = launch(job, "dp2")
    assert first.count("lo") == stores
    assert set(first + second) <= {"lo", "a loopback address"}


def test_the_store_is_confined_before_the_other_ranks_have_come(launch):
    def job(rank):
        from types import SimpleNamespace

        import paddle

        if rank.index == 0:
            paddle.base.core.create_or_get_global_tcp_store()
        places = listeners()
        barrier(SimpleNamespace(scratch=rank.scratch, index=rank.index, world_size=2))
        return places

    assert launch(job, "dp2", timeout=60) == [["lo"], []]


def test_a_job_on_several_machines_keeps_its_store_open(launch):
    """The socket is inspected, and nothing is sent to it from outside."""

    def job(rank):
        import paddle

        os.environ["PADDLE_GLOBAL_SIZE"] = "16"
        paddle.base.core.create_or_get_global_tcp_store()
        return listeners()

    assert launch(job, "single") == [["anywhere"]]
