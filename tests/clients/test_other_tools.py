"""Parsl and PSI/J, through both sets of commands."""

import datetime
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow


def square(number):
    return number * number


@pytest.mark.parametrize("kind", ["SlurmProvider", "PBSProProvider", "TorqueProvider"])
def test_parsl_gets_workers(kind):
    import parsl
    from parsl.launchers import SimpleLauncher, SrunLauncher

    is_slurm = kind == "SlurmProvider"
    provider = getattr(parsl.providers, kind)(
        **({"partition": "main", "nodes_per_block": 2} if is_slurm else {"queue": "main"}),
        launcher=SrunLauncher() if is_slurm else SimpleLauncher(),
        worker_init=f"export PATH={sys.prefix}/bin:$PATH PYTHONDONTWRITEBYTECODE=1 PYTHONPATH={Path(__file__).parent}",
    )
    executor = parsl.HighThroughputExecutor(address="127.0.0.1", provider=provider, max_workers_per_node=1)
    with parsl.load(parsl.Config(executors=[executor], strategy_period=1)):
        assert sum(task.result(60) for task in map(parsl.python_app(square), range(10))) == 285
        assert [status.state.name for status in provider.status(list(provider.resources))] == ["RUNNING"]


@pytest.mark.parametrize("kind", ["slurm", "pbs"])
def test_psij_sees_how_jobs_end(kind):
    import psij

    executor = psij.JobExecutor.get_instance(kind)
    executor.config.queue_polling_interval, executor.config.initial_queue_polling_delay = 1, 0
    executor.work_directory = Path.cwd()
    for code, state in [(0, psij.JobState.COMPLETED), (3, psij.JobState.FAILED)]:
        job = psij.Job(psij.JobSpec(executable="/bin/sh", arguments=["-c", f"exit {code}"]))
        executor.submit(job)
        end = job.wait(datetime.timedelta(seconds=60))
        assert (end.state, end.exit_code) == (state, code)
