"""simple-slurm, reportseff, and the command lines of tools that are not installed here."""

import datetime
import getpass
import sys
from pathlib import Path

from simple_slurm import Slurm

from shell import await_output, run, sh, wait_until


def test_simple_slurm_chains_jobs():
    parts = Slurm(array=range(3, 7), time=datetime.timedelta(minutes=5), output="%A_%a.part")
    array = parts.sbatch("echo", Slurm.SLURM_ARRAY_TASK_ID)
    total = Slurm(dependency={"afterok": array}, output="total").sbatch("cat *.part")
    sh(f"muster wait {total}")
    assert Path("total").read_text().split() == ["3", "4", "5", "6"]
    assert Slurm(ntasks=3, output="rank%t").srun("printenv SLURM_PROCID") == 0
    assert sh("cat rank*").split() == ["0", "1", "2"]


def test_simple_slurm_lists_and_cancels():
    slurm = Slurm(job_name="later", begin="now+1hour", time="10:00")
    job = slurm.sbatch("true")
    slurm.squeue.update_squeue()
    row = slurm.squeue.jobs[job]
    assert (row["NAME"], row["ST"], row["TIME_LEFT"], row["NODELIST(REASON)"]) == (
        "later",
        "PD",
        "10:00",
        "(BeginTime)",
    )
    slurm.scancel.cancel_job(job)
    assert sh(f"sacct -nPX -j {job} -o State").startswith("CANCELLED by ")


def test_reportseff_sees_what_a_job_used():
    Path("use.py").write_text("import time\nheld = b'x' * (200 << 20)\nwhile time.process_time() < 2: pass\n")
    job = sh(f"sbatch -W --parsable -t 1 --mem 500 --wrap 'srun {sys.executable} use.py'")
    for selection in ["", job, "--since h=1"]:
        rows = sh(f"reportseff --no-color --parsable --format JobID,State,CPUEff,MemEff {selection}").splitlines()
        _, state, cpu, memory = next(row for row in rows if job in row.split("|")[0]).split("|")
        assert state == "COMPLETED" and float(cpu.rstrip("%")) > 0 and 40 <= float(memory.rstrip("%")) <= 50, rows


def test_nextflows_command_lines():
    directives = [
        "-J nf-a_(1)",
        "-o log",
        "--no-requeue",
        "--signal B:USR2@30",
        "-c 2",
        "-t 00:00:31",
        "--mem 1024M",
        "-p main",
    ]
    body = "trap 'echo warned; exit 140' USR2\ntouch started\nsleep 100 & wait\n"
    Path("run").write_text("#!/bin/bash\n" + "".join(f"#SBATCH {line}\n" for line in directives) + body)
    warned, cancelled, waiting = (
        sh(f"sbatch {hold} run").removeprefix("Submitted batch job ") for hold in ["", "-H", "-H"]
    )
    wait_until("its start", Path("started").exists)
    sh(f"scontrol update JobId={warned} EndTime=now+25; scancel {cancelled} 999999")
    status = f"squeue --noheader -o '%i %t' -t all -p main -u {getpass.getuser()}"
    await_output(f"{status} | sort -n | tail -3", f"{warned} F\n{cancelled} CA\n{waiting} PD")
    assert Path("log").read_text() == "warned\n"


def test_sacct_refuses_a_pipe_that_no_shell_has_read():
    assert run("sacct -nu root -o Account%256 '|' tail -1").returncode != 0


RENDEZVOUS = """
import os, socket, time
from multiprocessing.connection import Client, Listener

rank, size = int(os.environ["SLURM_PROCID"]), int(os.environ["SLURM_NTASKS"])
if rank == 0:
    assert os.environ["MASTER_ADDR"] == os.environ["SLURMD_NODENAME"]
    with Listener("master.sock") as listener:
        print(sorted(listener.accept().recv() for _ in range(size - 1)))
else:
    while True:
        try:
            with Client("master.sock") as master:
                master.send((rank, int(os.environ["SLURM_NODEID"]), int(os.environ["SLURM_LOCALID"])))
            break
        except OSError:
            time.sleep(0.01)
"""


def test_ranks_meet_at_the_first_host():
    Path("meet.py").write_text(RENDEZVOUS)
    master = "export MASTER_ADDR=$(scontrol show hostnames $SLURM_JOB_NODELIST | head -n1)"
    sh(f"sbatch -W -N2 -x n1 --ntasks-per-node=2 -o out --wrap '{master}; srun {sys.executable} meet.py'")
    assert Path("out").read_text() == "[(1, 0, 1), (2, 1, 0), (3, 1, 1)]\n"
