"""The manual's example, which uses no command of Muster's."""

import asyncio
import runpy
import subprocess
from pathlib import Path

import pytest

from shell import kill_daemons, run, sh, wait_until

EXAMPLE = Path(__file__).parents[2] / "docs/examples/submit_and_wait.py"


def test_it_runs_a_job_and_hears_of_its_end():
    ran = run(f"GREETING=hello {EXAMPLE} 'echo $GREETING $SLURM_JOB_NAME; exit 4'")
    job = ran.stdout.partition(" ")[0]
    assert ran.returncode == 4, ran
    assert ran.stdout.splitlines() == [f"{job} {state}" for state in ["Pending", "Running", "Completing", "Failed"]]
    assert Path(f"example-{job}.out").read_text() == "hello example\n"
    assert sh(f"sacct -nPX -j {job} -o State,Timelimit") == "FAILED|00:10:00"


@pytest.mark.slow
def test_it_hears_of_the_end_after_a_restart():
    """The request that the scheduler held is lost, so this takes as long as the example's timeout."""
    with subprocess.Popen(
        [EXAMPLE, "touch started; until [ -e go ]; do sleep 0.1; done"], stdout=subprocess.PIPE
    ) as example:
        wait_until("the job to start", Path("started").exists)
        kill_daemons("scheduler")
        Path("go").touch()
        assert example.communicate()[0].endswith(b" Completed\n") and example.returncode == 0


def test_the_other_verbs_are_as_the_manual_says():
    job = int(sh("sbatch --parsable -H -J held --wrap true"))
    only = {"jobs": [{"job": job}]}

    async def converse():
        async with runpy.run_path(str(EXAMPLE))["scheduler"]() as call:
            assert (await call("ping", {}))["next_job"] == job + 1
            assert len((await call("nodes", {}))["nodes"]) == 4
            listed = (await call("jobs", {"filter": only}))["jobs"]
            [(spec, record)] = listed["jobs"]
            assert (listed["specs"][spec]["name"], record["id"]) == ("held", job)
            for action in [{"Hold": {"by_user": True}}, "Cancel"]:
                assert await call("control", {"filter": only, "action": action}) == []
            _, record = (await call("await-job", {"job": job, "until": "Ended"}))["job"]
            assert record["state"] == "Cancelled"
            events = (await call("events", {"after": 0, **only}))["events"]
            assert [event["state"] for event in events] == ["Pending", "Cancelled"]

    asyncio.run(converse())
