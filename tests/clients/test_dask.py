import pytest

from shell import await_output, sh, wait_until

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("kind", ["SLURMCluster", "PBSCluster"])
def test_workers_come_and_go(kind):
    import dask_jobqueue
    from distributed import Client

    settings = {"queue": "main", "cores": 2, "processes": 1, "memory": "1GB", "walltime": "00:10:00"}
    local = {"host": "127.0.0.1", "dashboard_address": None}
    with (
        getattr(dask_jobqueue, kind)(log_directory="logs", scheduler_options=local, **settings) as workers,
        Client(workers) as client,
    ):
        workers.scale(jobs=3)
        client.wait_for_workers(3, timeout=120)
        assert sh("squeue -h -o '%j %t %C'").splitlines() == ["dask-worker R 2"] * 3
        assert client.submit(sum, client.map(lambda number: number**2, range(100))).result() == 328350
        workers.scale(jobs=1)
        wait_until("two workers to leave", lambda: len(client.nthreads()) == 1)
        await_output("squeue -h | wc -l", "1")
        assert client.submit(pow, 2, 10).result() == 1024
    await_output("squeue -h | wc -l", "0")
