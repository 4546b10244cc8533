"""A failure ends the whole job, and says why. Each of these would otherwise wait for good."""

import os
import re
import runpy
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from ranks import as_srun_would, fit_and_count, fit_and_then, run_each, synchronised_norm

from ringvox.cli import main
from ringvox.devices import gpu_fault
from ringvox.errors import ConfigError
from ringvox.training import Task
from ringvox.training.run import machine


@pytest.mark.parametrize(("rank", "fault"), [(0, "memory"), (1, "stuck"), (0, "killed")])
def test_one_rank_s_failure_ends_the_others(options, rank, fault):
    fit = ["fit", *options["seg"], "--data.batch_size=4", "--data.num_workers=1"]
    statuses, outputs = run_each(fit_and_then, as_srun_would(2), fit, rank, fault, seconds=60)
    assert statuses[rank] == (-9 if fault == "killed" else 1)
    if fault == "memory":
        assert "Give --data.device_batch_size 1" in outputs[0] and "Traceback" not in outputs[0]
    if fault == "stuck":
        assert statuses[0] == 1 and re.search("Rank 1 failed: .*device_batch_size 1", outputs[0])
    if fault == "killed":
        assert "The first rank has gone" in outputs[1]


def test_a_process_that_fails_does_not_wait_for_its_loaders():
    script = (
        "from torch.utils.data import DataLoader\n"
        "from ringvox.training.loading import outliving_signals\n"
        "import time\n"
        "class Stuck(list):\n"
        "    def __getitem__(self, index): return time.sleep(600 * index) or 0\n"
        "loader = DataLoader(Stuck([0, 0]), num_workers=1, worker_init_fn=outliving_signals())\n"
        "batches = iter(loader)\n"
        "next(batches)\n"
        "raise RuntimeError('CUDA error: an illegal memory access')"
    )
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, timeout=60)
    assert result.returncode == 1 and b"illegal memory access" in result.stderr


@pytest.mark.parametrize(("frames", "advice"), [(6, "device_batch_size 3"), (1, "cannot help")])
def test_out_of_memory_names_the_option(options, ringvox, monkeypatch, frames, advice):
    monkeypatch.setattr(Task, "training_step", lambda *_: torch.empty(2**60, dtype=torch.uint8))
    with pytest.raises(SystemExit, match=f"Out of memory with {frames} .*{advice}"):
        ringvox("fit", *options["seg"], f"--data.batch_size={frames}")


@pytest.mark.parametrize("step", [{}, {"SLURM_STEP_ID": "4294967290"}], ids=["sbatch", "salloc"])
def test_without_srun_a_job_s_one_process_waits_for_no_other(options, step):
    job = {"SLURM_NTASKS": "4", "SLURM_NNODES": "2", "SLURM_PROCID": "0", "SLURM_JOB_ID": "7"}
    fit = ["fit", *options["seg"], "--trainer.fast_dev_run=true"]
    statuses, outputs = run_each(main, [job | step], fit, seconds=60)
    assert statuses == [0], outputs


def test_ddp_reduces_just_the_weights_that_each_stage_trains(options):
    statuses, outputs = run_each(fit_and_count, as_srun_would(2), ["fit", *options["seg"]])
    assert statuses == [0, 0], outputs
    stages = re.findall(r"STAGE (\w+) (\d+) (\d+)", outputs[1])
    assert {stage for stage, *_ in stages} == {"autoencoder", "ring", "class"}
    assert all(reduced == trained for _, reduced, trained in stages)
    first, second = (re.search("SUM .*", output)[0] for output in outputs)
    assert first == second


@pytest.mark.parametrize("where", ["cpu", *["cuda"] * torch.cuda.is_available()])
def test_a_synchronised_norm_is_that_of_all_rows_even_with_an_empty_rank(where):
    sizes, rows, upstream = [70, 0, 1], 2 * torch.randn(2, 71, 6) + 3, torch.randn(71, 6)
    statuses, outputs = run_each(synchronised_norm, as_srun_would(3), rows, upstream, sizes, where)
    assert statuses == [0, 0, 0], outputs
    results, inputs, *rest = zip(*(torch.load(f"{n}.pt", "cpu") for n in range(3)), strict=True)
    norm, whole = torch.nn.BatchNorm1d(6), rows.clone().requires_grad_()
    result = (norm(whole[0]) + whole[1]).relu()
    expected = [result, *torch.autograd.grad(result, [whole, *norm.parameters()], upstream)]
    actual = [torch.cat(results), torch.cat(inputs, 1), sum(rest[0]), sum(rest[1])]
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-4)
    torch.testing.assert_close(rest[2:], [(norm.running_mean,) * 3, (norm.running_var,) * 3])


@pytest.fixture
def old_driver(tmp_path, monkeypatch):
    (tmp_path / "nvidia-smi").write_text("#!/bin/sh\necho Tesla V100\n")
    (tmp_path / "nvidia-smi").chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)


def test_a_gpu_that_torch_cannot_use_stops_training(
    old_driver, kitti_root, options, ringvox, monkeypatch
):
    choose = runpy.run_path(str(Path(__file__).parents[2] / "scripts/train.py"))["choose_recipe"]
    with pytest.raises(ConfigError, match=r"cannot use this machine's Tesla V100.*pytorch\.org"):
        choose("seg", kitti_root, gpu=False)
    with pytest.raises(SystemExit, match="CUDA_VISIBLE_DEVICES= before"):
        ringvox("fit", *options["seg"], "--trainer.accelerator=auto")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert choose("seg", kitti_root, gpu=False) == "seg/semantickitti-cpu"


@pytest.mark.parametrize(
    ("capability", "usable"), [((7, 0), False), ((8, 9), True), ((13, 0), True)]
)
def test_a_gpu_needs_kernels_of_its_generation(capability, usable, old_driver, monkeypatch):
    answers = {"is_available": True, "get_device_capability": capability, "get_device_name": "GPU"}
    for name, answer in (answers | {"get_arch_list": ["sm_75", "sm_86", "compute_120"]}).items():
        monkeypatch.setattr(torch.cuda, name, lambda answer=answer: answer)
    assert (gpu_fault() is None) == usable


def test_a_strategy_that_spawns_is_refused(options, ringvox):
    with pytest.raises(SystemExit, match="Use ddp"):
        ringvox("fit", *options["seg"], "--trainer.strategy=ddp_spawn", "--trainer.devices=2")


def test_a_v100_is_sent_to_the_one_build_that_has_its_kernels(old_driver, monkeypatch):
    assert "V100 or older GPU, pytorch.org's cu126" in gpu_fault()
    answers = {"is_available": True, "get_device_capability": (7, 0), "get_device_name": "V100"}
    for name, answer in (answers | {"get_arch_list": ["sm_75", "sm_86"]}).items():
        monkeypatch.setattr(torch.cuda, name, lambda answer=answer: answer)
    assert "cu126" in gpu_fault() and "nvidia-smi" not in gpu_fault()


@pytest.mark.parametrize(
    ("major", "asked", "used"),
    [(7, "bf16-mixed", "16-mixed"), (8, "bf16-mixed", "bf16-mixed"), (7, 32, 32)],
)
def test_a_gpu_that_emulates_bf16_trains_in_float16(major, asked, used, monkeypatch):
    answers = {"is_available": True, "current_device": 0}
    for name, answer in (answers | {"get_device_properties": SimpleNamespace(major=major)}).items():
        monkeypatch.setattr(torch.cuda, name, lambda *_, answer=answer: answer)
    monkeypatch.setattr(machine, "require_usable_gpu", lambda: None)
    monkeypatch.setattr(machine, "rank_zero_info", (said := []).append)
    options = {"precision": asked, "accelerator": "auto", "strategy": "auto", "max_steps": -1}
    options |= {"plugins": None, "sync_batchnorm": False, "devices": 1, "num_nodes": 1}
    assert (options | machine.suit_machine(options))["precision"] == used
    assert ("16-mixed" in "".join(said)) == (used != asked)
