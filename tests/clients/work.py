"""What the tools are given to run. Tasks import it by name."""

import os
import time
from pathlib import Path

import submitit


def square(number):
    return number * number


def place():
    job = submitit.JobEnvironment()
    return job.global_rank, job.local_rank, job.node, job.num_tasks, job.hostnames


def fail():
    raise ValueError("on purpose")


class Counter(submitit.helpers.Checkpointable):
    """Never finishes in its first attempt."""

    def __init__(self):
        self.starts = 0

    def __call__(self):
        self.starts += 1
        Path("started").touch()
        while self.starts == 1:
            time.sleep(0.05)
        return self.starts, os.environ["SLURM_RESTART_COUNT"]
