"""FastAPI and Django under a real uvicorn."""

import resource
import socket
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import httpx
import pytest

from harness.process import Process, find_free_port, wait_until


class Uvicorn(Process):
    def __init__(self, fleet, framework):
        self.port = find_free_port()
        _, env = fleet.build_command("uvicorn")
        command = [sys.executable, "-m", "uvicorn", f"tests.deployments.web:{framework}"]
        command += ["--host", "127.0.0.1", "--port", self.port, "--no-access-log"]
        super().__init__("uvicorn", command, fleet.output_directory, env)
        fleet.add_teardown(self).wait_for_output("Uvicorn running")
        wait_until(fleet.is_granting)

    def get(self, path):
        url = f"http://127.0.0.1:{self.port}{path}"
        return httpx.get(url, timeout=30, trust_env=False).status_code

    def send_request(self, path):
        """Send a GET request for `path` without waiting for the response."""
        client = socket.create_connection(("127.0.0.1", self.port), timeout=120)
        client.sendall(f"GET {path} HTTP/1.1\r\nHost: 127.0.0.1\r\n\r\n".encode())
        return client


@pytest.fixture
def raised_file_limit():
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, 4096), hard))
    yield
    resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))


@pytest.mark.parametrize("framework", ["fastapi", "django"])
def test_a_thousand_requests_wait_and_the_server_still_responds(
    fleet, raised_file_limit, framework
):
    server = Uvicorn(fleet, framework)
    assert server.get("/turn") == 200, server.logs()
    with ExitStack() as stack:
        with fleet.locks.hold("k"):
            clients = [stack.enter_context(server.send_request("/turn")) for _ in range(1000)]
            wait_until(lambda: fleet.locks.status("k").waiting == 1000, timeout=60)
            assert server.popen.num_threads() < 50
            assert server.get("/ping") == 200
        assert {client.recv(12) for client in clients} == {b"HTTP/1.1 200"}

    assert len(fleet.execution_log.list_finished_runs("view")) == 1001
    assert fleet.locks.list() == []


def test_clients_that_disconnect_from_django_leave_the_wait_queue(fleet):
    server = Uvicorn(fleet, "django")
    assert server.get("/turn") == 200, server.logs()
    with fleet.locks.hold("k"):
        with ExitStack() as stack:
            for _ in range(20):
                stack.enter_context(server.send_request("/turn"))
            wait_until(lambda: fleet.locks.status("k").waiting == 20)
        wait_until(lambda: fleet.locks.status("k").waiting == 0, timeout=10)
    assert server.get("/turn") == 200


def test_revoking_a_fastapi_dependency_fails_its_own_request_and_no_other(fleet):
    server = Uvicorn(fleet, "fastapi")
    with ThreadPoolExecutor() as pool:
        try:
            holder = pool.submit(server.get, "/holder")
            fleet.wait_for_start("holder")
            assert server.get("/holder") == 423
            contender = pool.submit(server.get, "/contender")  # on the thread that took the lock
            fleet.wait_for_start("contender")
            fleet.locks.revoke("k")
            server.wait_for_output("lost its lock")
            time.sleep(0.5)  # to detect an unexpected interrupt
        finally:
            fleet.open_gate("views")

    assert (contender.result(), holder.result()) == (200, 409)
    assert server.get("/holder") == 200
