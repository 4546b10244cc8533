"""A failure ends the whole job and names its cause, where the job would otherwise hang."""

import re
import subprocess
import sys
from pathlib import Path
from signal import SIGKILL

import pytest
import torch
from ranks import TIMEOUT, as_srun_would, fit_with_fault, fit_with_nan_on_second_rank, run_each

from ringvox.training import Task

# Run in a fresh interpreter, since what is tested happens as the interpreter exits.
FAIL_WHILE_A_LOADER_IS_STUCK = """
import sys, time
from ringvox.datasets import SemanticKittiReader
from ringvox.training import SemanticKittiData

read_scan = SemanticKittiReader.scan

def stuck_after_the_first_frame(reader, frame_id):
    if frame_id != reader.frame_ids[0]:
        time.sleep(600)
    return read_scan(reader, frame_id)

SemanticKittiReader.scan = stuck_after_the_first_frame
batches = iter(SemanticKittiData(sys.argv[1], num_workers=1).val_dataloader())
next(batches)
raise RuntimeError("CUDA error: an illegal memory access")
"""


@pytest.fixture
def fail_one_of_two_ranks(options):
    """A function that runs `fit_with_fault` on two ranks, and gives exit codes and outputs."""
    fit = ["fit", *options["seg"], "--data.batch_size=4", "--data.num_workers=1"]
    return lambda rank, fault: run_each(fit_with_fault, as_srun_would(2), fit, rank, fault)


def test_a_rank_that_runs_out_of_memory_ends_the_job_with_a_remedy(fail_one_of_two_ranks):
    exit_codes, outputs = fail_one_of_two_ranks(0, "memory")
    assert exit_codes[0] == 1
    assert "Give --data.device_batch_size 1" in outputs[0]
    assert "Traceback" not in outputs[0]


def test_a_failed_rank_that_hangs_in_teardown_is_ended_and_reported(fail_one_of_two_ranks):
    exit_codes, outputs = fail_one_of_two_ranks(1, "stuck")
    assert exit_codes == [1, 1]
    assert re.search("Rank 1 failed: .*device_batch_size 1", outputs[0])


def test_the_other_ranks_end_when_the_first_is_killed(fail_one_of_two_ranks):
    exit_codes, outputs = fail_one_of_two_ranks(0, "killed")
    assert exit_codes[0] == -SIGKILL
    assert "The first rank has gone" in outputs[1]


def test_a_nan_loss_on_one_rank_stops_all_and_names_that_rank_s_frames(options):
    Path("two.txt").write_text("00/000000\n01/000001")
    fit = ["fit", *options["seg"], "--data.train_split=two.txt", "--run_dir=run"]
    exit_codes, outputs = run_each(fit_with_nan_on_second_rank, as_srun_would(2), fit)
    # If the second rank failed too, Lightning's launcher would kill the first before it spoke.
    assert exit_codes == [1, 0]
    output = "".join(outputs)
    assert output.count("error: The loss is not finite") == 1
    assert "Traceback" not in output
    assert ("00/000000" in output) != ("01/000001" in output)
    assert not list(Path("run/checkpoints").iterdir())


def test_a_process_that_fails_does_not_wait_for_its_data_loaders(kitti_root):
    command = [sys.executable, "-c", FAIL_WHILE_A_LOADER_IS_STUCK, kitti_root]
    result = subprocess.run(command, capture_output=True, text=True, timeout=TIMEOUT)
    assert result.returncode == 1
    assert "illegal memory access" in result.stderr


@pytest.mark.parametrize(("frames", "advice"), [(6, "device_batch_size 3"), (1, "cannot help")])
def test_running_out_of_memory_says_whether_a_smaller_batch_helps(
    frames, advice, fit_seg, without_wandb, monkeypatch
):
    monkeypatch.setattr(Task, "training_step", lambda *_: torch.empty(2**60, dtype=torch.uint8))
    with pytest.raises(SystemExit, match=f"Out of memory with {frames} .*{advice}"):
        fit_seg(f"--data.batch_size={frames}")
