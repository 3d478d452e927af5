from pathlib import Path

import pytest

from shell import run, sh

pytestmark = pytest.mark.slow

SNAKEFILE = """
rule total:
    input: expand("part{number}", number=range(3))
    output: "total"
    shell: "cat {input} > {output}"

rule part:
    output: "part{number}"
    threads: 2
    resources: mem_mb=1000, runtime=5
    shell: "echo {wildcards.number} $SLURM_CPUS_PER_TASK $SLURM_STEP_ID > {output}"

rule broken:
    output: "broken"
    shell: "exit 3"
"""
SNAKEMAKE = (
    "snakemake --executor slurm --jobs 4 --default-resources mem_mb=1000"
    " --slurm-init-seconds-before-status-checks 1 --seconds-between-status-checks 1"
)


@pytest.mark.parametrize("status_command", ["sacct", "squeue"])
def test_a_workflow_runs(status_command):
    Path("Snakefile").write_text(SNAKEFILE)
    sh(f"{SNAKEMAKE} --slurm-status-command {status_command} --slurm-efficiency-report")
    assert Path("total").read_text() == "0 2 0\n1 2 0\n2 2 0\n"
    [report] = Path().glob("efficiency_report_*.csv")
    assert report.read_text().count("rule_part") == 3


def test_a_failure_is_seen():
    Path("Snakefile").write_text(SNAKEFILE)
    ran = run(f"{SNAKEMAKE} broken")
    assert ran.returncode != 0 and "SLURM status is: 'FAILED'" in ran.stderr, ran.stderr
