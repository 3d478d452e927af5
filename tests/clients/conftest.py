"""A throw-away cluster for each module, with its commands on PATH, and a directory for each test."""

import os
import shlex
import sys
import tempfile
from pathlib import Path

import pytest

from shell import sh

HERE = Path(__file__).parent


def pytest_configure(config):
    config.addinivalue_line("markers", "slow: left out of the quick run")


@pytest.fixture(scope="module", autouse=True)
def cluster():
    """Four nodes of four CPUs. A test that changes it must leave it as it was."""
    with (
        tempfile.TemporaryDirectory(prefix="muster-clients-", dir="/var/tmp") as home,
        pytest.MonkeyPatch.context() as patch,
    ):
        directory = Path(home, "cluster")
        places = [directory / "bin", Path(os.environ["MUSTER_PREFIX"], "bin"), Path(sys.executable).parent]
        patch.setenv("PATH", ":".join([*map(str, places), os.environ["PATH"]]))
        patch.setenv("SLURM_CONF", str(directory / "etc/slurm.conf"))
        patch.setenv("PYTHONPATH", str(HERE))
        sh(f"muster up {shlex.quote(str(directory))} --nodes 4 --cpus 4 --mem 8000")
        try:
            yield directory
        finally:
            sh("scancel -s KILL --me; muster down --cancel")


@pytest.fixture(autouse=True)
def own_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    yield
    sh("scancel -s KILL --me")
