"""Runs commands, and waits for what they do."""

import json
import os
import signal
import subprocess
import time

PATIENCE = 60


def run(script):
    return subprocess.run(
        ["bash", "-o", "pipefail", "-ec", script],
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        timeout=PATIENCE,
        check=False,
    )


def sh(script):
    """The output of a script that must succeed."""
    ran = run(script)
    assert ran.returncode == 0, f"{script}\n{ran.stdout}\n{ran.stderr}"
    return ran.stdout.strip()


def wait_until(what, holds):
    deadline = time.monotonic() + PATIENCE
    while not holds():
        assert time.monotonic() < deadline, f"timed out waiting for {what}"
        time.sleep(0.02)


def await_output(script, expected):
    wait_until(f"{script} to print {expected!r}", lambda: run(script).stdout.strip() == expected)


def kill_daemons(*roles):
    for process in json.loads(sh("muster status --json"))["processes"]:
        if process["role"] in roles:
            os.kill(process["pid"], signal.SIGKILL)
