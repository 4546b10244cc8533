"""A run suits its machine: a GPU that torch cannot use, a GPU without bf16, and Slurm's shells."""

import os
import runpy
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
import torch
from ranks import run_each
from run_helpers import CHECKOUT

from ringvox.cli import main
from ringvox.devices import gpu_fault
from ringvox.errors import ConfigError
from ringvox.training.run import machine


@pytest.fixture
def v100_unseen_by_torch(tmp_path, monkeypatch):
    """Pretend that `nvidia-smi` lists a V100 while torch finds no GPU, as with an old driver."""
    program = tmp_path / "nvidia-smi"
    program.write_text("#!/bin/sh\necho Tesla V100\n")
    program.chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)


@pytest.fixture
def pretend_gpu(monkeypatch):
    """A function that makes torch report a GPU of some compute capability, such as (8, 9)."""

    def pretend(capability):
        answers = {
            "is_available": True,
            "current_device": 0,
            "get_device_name": "GPU",
            "get_device_capability": capability,
            "get_device_properties": SimpleNamespace(major=capability[0]),
            "get_arch_list": ["sm_75", "sm_86", "compute_120"],
        }
        monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
        for name, answer in answers.items():
            monkeypatch.setattr(torch.cuda, name, Mock(return_value=answer))

    return pretend


def test_fit_stops_at_a_gpu_that_torch_cannot_use(v100_unseen_by_torch, fit_seg):
    with pytest.raises(SystemExit, match="CUDA_VISIBLE_DEVICES= before") as stopped:
        fit_seg("--trainer.accelerator=auto")
    assert "V100 or older GPU, pytorch.org's cu126" in str(stopped.value)


def test_make_train_stops_at_a_gpu_that_torch_cannot_use_unless_it_is_hidden(
    v100_unseen_by_torch, kitti_root, monkeypatch
):
    choose_recipe = runpy.run_path(str(CHECKOUT / "scripts/train.py"))["choose_recipe"]
    with pytest.raises(ConfigError, match=r"cannot use this machine's Tesla V100.*pytorch\.org"):
        choose_recipe("seg", kitti_root, gpu=False)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert choose_recipe("seg", kitti_root, gpu=False) == "seg/semantickitti-cpu"


@pytest.mark.parametrize("capability", [(8, 9), (13, 0)])
def test_a_gpu_may_use_the_kernels_of_an_earlier_one(capability, pretend_gpu):
    pretend_gpu(capability)
    assert gpu_fault() is None


def test_a_v100_without_kernels_is_sent_to_the_torch_build_that_has_them(pretend_gpu):
    pretend_gpu((7, 0))
    assert "cu126" in gpu_fault()
    assert "nvidia-smi" not in gpu_fault()


@pytest.mark.parametrize(
    ("capability", "asked", "used"),
    [((7, 5), "bf16-mixed", "16-mixed"), ((8, 6), "bf16-mixed", "bf16-mixed"), ((7, 5), 32, 32)],
)
def test_a_gpu_that_only_emulates_bf16_trains_in_float16(
    capability, asked, used, pretend_gpu, monkeypatch
):
    pretend_gpu(capability)
    notes = []
    monkeypatch.setattr(machine, "rank_zero_info", notes.append)
    options = {
        "precision": asked,
        "accelerator": "auto",
        "strategy": "auto",
        "max_steps": -1,
        "plugins": None,
        "sync_batchnorm": False,
        "devices": 1,
        "num_nodes": 1,
    }
    assert (options | machine.suit_machine(options))["precision"] == used
    assert ("16-mixed" in "".join(notes)) == (used != asked)


def test_a_strategy_that_spawns_its_ranks_is_refused(fit_seg):
    with pytest.raises(SystemExit, match="Use ddp"):
        fit_seg("--trainer.strategy=ddp_spawn", "--trainer.devices=2")


@pytest.mark.parametrize("step", [{}, {"SLURM_STEP_ID": "4294967290"}], ids=["sbatch", "salloc"])
def test_in_a_slurm_job_without_srun_fit_waits_for_no_other_rank(step, options):
    job = {"SLURM_NTASKS": "4", "SLURM_NNODES": "2", "SLURM_PROCID": "0", "SLURM_JOB_ID": "7"}
    fit = ["fit", *options["seg"], "--trainer.fast_dev_run=true"]
    exit_codes, outputs = run_each(main, [job | step], fit)
    assert exit_codes == [0], outputs
