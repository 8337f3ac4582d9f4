"""A fresh install behaves as the README describes, outside the checkout."""

import os
import shlex
import shutil
import subprocess
import sys

import pytest

from harness.process import ROOT, Process

from ..unit.test_docs import extract_code


def run(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.mark.timeout(600)
@pytest.mark.parametrize("source", ["wheel", "git URL"])
def test_the_readme_on_a_fresh_install(fleet, source):
    output_directory, clone = fleet.output_directory, fleet.output_directory / "clone"
    for name in run("git", "ls-files", "-co", "--exclude-standard", cwd=ROOT).splitlines():
        if (ROOT / name).is_file():
            (clone / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, clone / name)
    run(sys.executable, "-m", "venv", output_directory / "venv")
    pip = output_directory / "venv/bin/python", "-m", "pip"
    if source == "wheel":
        run(*pip, "wheel", "--no-deps", "-w", output_directory, clone)
        [package] = output_directory.glob("*.whl")
    else:
        git = "git", "-C", clone, "-c", "user.name=test", "-c", "user.email=test@example.invalid"
        run(*git, "init"), run(*git, "add", "."), run(*git, "commit", "-m", "Test")
        package = f"git+file://{clone}"
    run(*pip, "install", package)
    shutil.rmtree(clone)
    assert list(output_directory.glob("venv/lib/*/site-packages/celery_singleton_lock/py.typed"))

    readme = ROOT / "README.md"
    [tasks] = extract_code(readme)
    (output_directory / "tasks.py").write_text(
        tasks.replace("redis://localhost:6379/0", fleet.redis.url)
    )
    worker, send, listing = map(shlex.split, extract_code(readme, "sh")[1].splitlines())
    env = {"PATH": f"{output_directory}/venv/bin:{os.environ['PATH']}", "PYTHONPATH": ""}
    fleet.add_teardown(Process("worker", worker, output_directory, env, output_directory))
    options = {"cwd": output_directory, "env": os.environ | env, "timeout": 60}

    assert run(*send, **options) == "synced 7\n"
    assert run(*listing, **options) == "No key is held.\n"
    with fleet.locks.hold("tasks.nightly_report"):
        drop = "import tasks; print(repr(tasks.nightly_report.delay().get(propagate=False)))"
        assert run("python", "-c", drop, **options).startswith("LockSkipped(")
