"""scripts/slurm.sbatch, with stand-ins for Slurm's programs that print their arguments."""

import os
import subprocess
from pathlib import Path

import pytest

TEMPLATE = Path(__file__).parents[2] / "scripts/slurm.sbatch"


@pytest.mark.parametrize(
    ("exit_code", "preempt_time", "requeued"),
    [
        pytest.param(0, "", False, id="finished"),
        pytest.param(1, "", False, id="failed"),
        pytest.param(143, "", True, id="time limit"),
        pytest.param(138, "", True, id="time limit while starting"),
        pytest.param(143, "2027-01-02", True, id="pre-empted"),
        pytest.param(143, "N/A", False, id="cancelled"),
    ],
)
def test_the_template_requeues_only_after_the_time_limit_or_pre_emption(
    exit_code, preempt_time, requeued, tmp_path
):
    # Pre-emption and scancel send SIGTERM to the batch shell too.
    signal_the_shell = "kill -TERM $PPID" if preempt_time else ""
    programs = {
        "srun": f'printf "%s|" srun "$@"\n{signal_the_shell}\nexit {exit_code}',
        "scontrol": 'printf "%s|" scontrol "$@"',
        "squeue": f"echo {preempt_time}",
    }
    for name, script in programs.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{script}\n")
        (tmp_path / name).chmod(0o755)
    environment = os.environ | {
        "PATH": f"{tmp_path}:{os.environ['PATH']}",
        "SLURM_JOB_ID": "7",
        "SLURM_CPUS_PER_TASK": "6",
    }
    command = ["bash", TEMPLATE, "--data.root", "a $b"]
    result = subprocess.run(command, env=environment, capture_output=True, text=True)

    calls = "srun|--wait=30|--cpus-per-task=6|ringvox|fit|--run_dir|runs/slurm-7|--data.root|a $b|"
    if requeued:
        calls += "scontrol|requeue|7|"
    assert result.stdout == calls
    assert result.returncode == exit_code
