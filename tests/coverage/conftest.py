import os
import threading
from http.server import ThreadingHTTPServer

import pytest

from tests.coverage.repository import Repository


@pytest.fixture
def repository(tmp_path, capfd, monkeypatch):
    """A new repository, cut off from the git settings, CI and coverage measurement around this run."""
    for name in list(os.environ):
        if name.startswith(("GIT", "GH_", "CODECOV_", "COVERAGE_", "PYTEST_", "MULTIGPU_")):
            monkeypatch.delenv(name)
    monkeypatch.setenv("GIT_CONFIG_GLOBAL", os.devnull)
    monkeypatch.setenv("GIT_CONFIG_NOSYSTEM", "1")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return Repository(tmp_path.resolve() / "checkout", capfd)


@pytest.fixture
def serve(monkeypatch):
    """Start a stand-in on loopback, and return its address."""
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    servers = []

    def start(handler):
        servers.append(ThreadingHTTPServer(("127.0.0.1", 0), handler))
        threading.Thread(target=servers[-1].serve_forever, args=(0.01,), daemon=True).start()
        return f"http://127.0.0.1:{servers[-1].server_port}"

    yield start
    for server in servers:
        server.shutdown()
        server.server_close()
