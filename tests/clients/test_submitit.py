from pathlib import Path

import pytest
import submitit

import work
from shell import sh, wait_until


def executor(**parameters):
    chosen = submitit.AutoExecutor(folder="logs", slurm_max_num_timeout=2)
    assert chosen.cluster == "slurm"
    chosen.update_parameters(**{"timeout_min": 5, "slurm_partition": "main", "mem_gb": 1, **parameters})
    return chosen


def state(job):
    return job.get_info(mode="force").get("State")


def test_an_array_gives_every_result():
    jobs = executor(slurm_array_parallelism=4).map_array(work.square, range(10))
    assert [job.result() for job in jobs] == [number * number for number in range(10)]
    wait_until("accounting", lambda: {state(job) for job in jobs} == {"COMPLETED"})


def test_tasks_know_their_places():
    job = executor(nodes=2, tasks_per_node=2, cpus_per_task=2).submit(work.place)
    assert job.results() == [(rank, rank % 2, rank // 2, 4, ["n1", "n2"]) for rank in range(4)]


def test_a_failure_reaches_the_caller():
    job = executor().submit(work.fail)
    with pytest.raises(submitit.core.utils.FailedJobError, match="on purpose"):
        job.result()


def test_a_job_is_cancelled():
    job = executor().submit(work.Counter())
    wait_until("its start", Path("started").exists)
    assert state(job) == "RUNNING"
    job.cancel()
    sh(f"scancel -s KILL {job.job_id}")
    wait_until("its end", lambda: state(job).startswith("CANCELLED"))


@pytest.mark.parametrize("cause", ["time limit", "signal"])
def test_a_checkpointed_job_runs_again(cause):
    job, states = executor(timeout_min=5, slurm_signal_delay_s=60).submit(work.Counter()), set()
    wait_until("its start", Path("started").exists)
    if cause == "signal":
        sh(f"scancel {job.job_id} --signal USR2")
    else:
        sh(f"scontrol update JobId={job.job_id} TimeLimit=1")
    wait_until("its second end", lambda: states.add(state(job)) or "COMPLETED" in states)
    assert states <= {"PENDING", "RUNNING", "REQUEUED", "COMPLETING", "COMPLETED"}
    assert job.result() == (2, "1")
