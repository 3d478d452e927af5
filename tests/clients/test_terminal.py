"""srun and salloc, typed at a shell in a terminal."""

import os
from pathlib import Path

import pexpect
import pytest

from shell import PATIENCE, await_output, sh, wait_until

SHELL = "bash --norc --noediting"
# It says when it has the terminal, so that a key is not pressed too early.
SLEEPER = "sh -c 'echo aslee$0; exec sleep 1000' p"


class Terminal(pexpect.spawn):
    def __init__(self):
        super().__init__(
            SHELL, env={**os.environ, "TERM": "dumb"}, encoding="utf-8", timeout=PATIENCE, dimensions=(30, 100)
        )
        self.delaybeforesend = None

    def ask(self, words):
        """What the shell that has the keyboard makes of these words."""
        self.sendline(f'echo "<""<{words}>"">"')
        self.expect(r"<<(.*?)>>")
        return self.match[1]

    def enter(self, command, sign):
        self.sendline(command)
        self.expect(sign)

    def start(self, command):
        """Starts an inner shell, and waits for its prompt."""
        self.enter(f"{command} env PS1=inner''% {SHELL}", "inner%")


@pytest.fixture
def terminal():
    with Terminal() as opened:
        yield opened


def check_job_control(terminal):
    terminal.enter(SLEEPER, "asleep")
    terminal.sendcontrol("z")
    terminal.expect("Stopped")
    assert terminal.ask("$(jobs -s | wc -l)") == "1"
    terminal.enter("kill -KILL %1; wait", "inner%")
    terminal.enter(SLEEPER, "asleep")
    terminal.sendcontrol("c")
    terminal.expect("inner%")
    assert terminal.ask("$?") == "130"


@pytest.mark.parametrize("command", ["srun --pty", "srun -N2 --pty", "salloc -N2", "salloc srun --pty"])
def test_an_interactive_shell(terminal, command):
    settings = terminal.ask("$(stty -g)")
    terminal.start(command)
    job = terminal.ask("$SLURM_JOB_ID")
    assert terminal.ask("$(stty size)") == "30 100"
    terminal.setwinsize(50, 132)
    wait_until("the new size", lambda: terminal.ask("$(stty size)") == "50 132")
    check_job_control(terminal)
    terminal.sendline("exit 3")
    await_output(f"squeue -h -j {job}", "")
    terminal.expect(r"bash-[\d.]+[#$] ")
    assert terminal.ask("$? $SLURM_JOB_ID $(stty -g)") == f"3  {settings}"


def test_ctrl_c_reports_and_then_ends_a_step(terminal):
    terminal.enter(f"srun -n1 {SLEEPER}", "asleep")
    terminal.sendcontrol("c")
    terminal.expect("one more within 1 sec to abort")
    while terminal.expect(["forcing job termination", pexpect.TIMEOUT], timeout=0.1):
        terminal.sendcontrol("c")
    await_output("squeue -h", "")


def test_ctrl_z_stops_srun_and_fg_goes_on(terminal):
    terminal.enter("srun -n1 sh -c 'echo read$0; read -r line; echo got $line' y", "ready")
    terminal.sendcontrol("z")
    terminal.expect("Stopped")
    assert terminal.ask("$(squeue -h -o %t)") == "R"
    terminal.enter("fg", "srun -n1")
    terminal.enter("typed", "got typed")


@pytest.mark.parametrize("command", ["srun", "salloc"])
def test_ctrl_c_withdraws_a_waiting_job(terminal, command):
    terminal.enter(f"{command} -H true", "queued and waiting")
    terminal.sendcontrol("c")
    await_output("squeue -h", "")


def test_salloc_outlasts_ctrl_c_in_a_step(terminal):
    terminal.start("salloc")
    terminal.enter(f"srun --quit-on-interrupt {SLEEPER}", "asleep")
    terminal.sendcontrol("c")
    terminal.expect("inner%")
    assert terminal.ask("$(srun printenv SLURM_STEP_ID </dev/null)") == "1"


def test_salloc_is_stopped_and_resumed_with_its_command(terminal):
    terminal.enter("salloc sh -c 'echo read$0; read -r line; echo got $line' y", "ready")
    terminal.sendcontrol("z")
    terminal.expect("Stopped")
    terminal.enter("fg", "salloc sh")
    terminal.enter("typed", "got typed")
    terminal.expect("Relinquishing")


@pytest.mark.parametrize("command", ["srun --pty", "salloc"])
def test_a_closed_window_ends_the_job(terminal, command):
    terminal.start(command)
    terminal.close(force=True)
    await_output("squeue -h", "")


def test_a_cancelled_job_gives_the_terminal_back(terminal):
    settings = terminal.ask("$(stty -g)")
    terminal.start("srun --pty")
    sh("scancel -s KILL --me")
    terminal.expect(r"bash-[\d.]+[#$] ")
    assert terminal.ask("$(stty -g)") == settings


def test_a_stopped_pty_step_takes_the_keys_again(terminal):
    terminal.start("srun --pty")
    terminal.sendline(f"kill -TSTP {Path(f'/proc/{terminal.pid}/task/{terminal.pid}/children').read_text()}")
    terminal.expect("Stopped")
    terminal.setwinsize(40, 90)
    terminal.enter("fg", "srun --pty")
    wait_until("the new size", lambda: terminal.ask("$(stty size)") == "40 90")
    check_job_control(terminal)
