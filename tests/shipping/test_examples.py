"""The examples, the demo, and the commands in docker-compose.yml."""

import json
import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from harness.process import (
    CELERY,
    ROOT,
    Process,
    find_executable,
    find_free_port,
    is_alive,
    wait_until,
)

DEMO = [sys.executable, "-m", "examples.demo"]


def test_the_demo():
    output = subprocess.check_output(DEMO, cwd=ROOT, text=True, timeout=120)
    unlocked, locked = re.findall(r"Sold (\d+) of 3", output)
    assert int(unlocked) > 3 == int(locked)
    assert "SKIPPED: the report has been running on" in output
    overtaken_counts = re.findall(r"started before (\d+) of those", output)
    assert len(overtaken_counts) == 3 and all(int(count) > 0 for count in overtaken_counts)


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM])
def test_the_demo_with_flower_leaves_nothing_running(fleet, stop):
    demo = fleet.add_teardown(Process("demo", [*DEMO, "--flower"], fleet.output_directory))
    demo.wait_for_output("Flower is at http://127.0.0.1:")
    started = demo.list_process_tree()
    assert len(started) > 10
    demo.kill(stop)

    wait_until(lambda: demo.status == "exited")
    assert not any(map(is_alive, started))
    assert "Traceback" not in demo.logs()


def test_the_account_sync_misses_no_edit(fleet):
    env = {"REDIS_URL": fleet.redis.url}
    command = [*CELERY, "-A", "examples.app", "worker", "-c", "2", "-l", "INFO"]
    worker = fleet.add_teardown(Process("worker", command, fleet.output_directory, env))
    edits = (
        "import time; from examples.account_sync import rename\n"
        "rename(7, 'first').get(timeout=60)\n"
        "results = [time.sleep(0.02) or rename(7, f'name {n}') for n in range(50)]\n"
        "results[-1].get(timeout=60)"
    )
    subprocess.run([sys.executable, "-c", edits], env=os.environ | env, cwd=ROOT, check=True)

    assert fleet.redis.client.get("crm:7:name") == "name 49"
    assert worker.logs().count("succeeded") < 25


def test_the_compose_file_is_valid_and_its_commands_work(fleet):
    """Without a container engine, each command runs locally with its own port and directory."""
    config = [find_executable("docker-compose"), "config", "--format", "json"]
    services = json.loads(subprocess.check_output(config, cwd=ROOT))["services"]
    ports = [port for service in services.values() for port in service.get("ports", [])]
    assert [port["host_ip"] for port in ports] == ["127.0.0.1"] * 2
    assert re.search(r"^USER (?!root)", (ROOT / "Dockerfile").read_text(), re.MULTILINE)

    redis, flower = str(find_free_port()), str(find_free_port())
    env = {
        "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
        "REDIS_URL": f"redis://127.0.0.1:{redis}/0",
        "FLOWER_ADDRESS": "127.0.0.1",
        "FLOWER_PORT": flower,
    }

    def localize_command(arguments):
        substitutions = {"/tmp/": f"{fleet.output_directory}/", ":5555": f":{flower}", "$$": "$"}
        arguments = [
            re.sub("|".join(map(re.escape, substitutions)), lambda m: substitutions[m[0]], w)
            for w in arguments
        ]
        if arguments[0] == "redis-server":
            return [
                find_executable(arguments[0]),
                *arguments[1:],
                "--port",
                redis,
                "--bind",
                "127.0.0.1",
            ]
        return (
            [find_executable(arguments[0]), "-p", redis, *arguments[1:]]
            if arguments[0] == "redis-cli"
            else arguments
        )

    def is_healthy(name):
        check = localize_command(services[name]["healthcheck"]["test"][1:])
        done = subprocess.run(check, env=os.environ | env, cwd=ROOT, capture_output=True)
        return done.returncode == 0

    running = {}
    for name in sorted(services, key=lambda name: name != "redis"):
        running[name] = fleet.add_teardown(
            Process(name, localize_command(services[name]["command"]), fleet.output_directory, env)
        )
        wait_until(lambda: is_healthy(name), timeout=60)  # noqa: B023
    assert sorted(running) == ["alpha", "beat", "beta", "flower", "redis"]
    wait_until(lambda: "is skipped" in running["alpha"].logs() + running["beta"].logs())
