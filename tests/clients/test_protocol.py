"""The manual's example, which uses no command of Muster's."""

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
