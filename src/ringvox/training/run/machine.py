"""Adapts the Trainer's settings to the machine and to its launcher."""

import os
from typing import Any

import torch
from lightning.pytorch.plugins import TorchSyncBatchNorm
from lightning.pytorch.plugins.environments import (
    ClusterEnvironment,
    LightningEnvironment,
    SLURMEnvironment,
    TorchElasticEnvironment,
)
from lightning.pytorch.strategies import DDPStrategy
from lightning.pytorch.utilities import rank_zero_info
from torch import nn

from ringvox.devices import gpu_emulates_bf16, keep_freed_memory, require_usable_gpu
from ringvox.errors import ConfigError
from ringvox.options import as_list
from ringvox.sparse.norm import SummedNorm

_FIRST_SPECIAL_STEP = 0xFFFFFFF0  # Slurm's ids for the batch script and the interactive shell


class PlainNormsOnly(TorchSyncBatchNorm):
    """Synchronises torch's own batch norms across ranks, and leaves their subclasses alone.

    A subclass may do more than normalise, as timm's do, which include an activation.
    """

    def apply(self, model: nn.Module) -> nn.Module:
        for parent in list(model.modules()):
            for name, child in parent.named_children():
                if type(child) in (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d):
                    synchronised = super().apply(child)
                    if child.affine and child.track_running_stats and child.momentum is not None:
                        synchronised.__class__ = SummedNorm
                    setattr(parent, name, synchronised)
        return model

    def revert(self, model: nn.Module) -> nn.Module:
        return model  # outside training, a synchronised norm is an ordinary one


def suit_machine(options: dict[str, Any]) -> dict[str, Any]:
    """Give the Trainer arguments that must replace the user's `options` on this machine."""
    if str(options["precision"]) in ("16-true", "bf16-true"):
        raise ConfigError(
            f"Precision {options['precision']} would round the points' coordinates. "
            "Use bf16-mixed, 16-mixed or 32."
        )
    if any(word in str(options["strategy"]) for word in ("_spawn", "_fork", "_notebook")):
        raise ConfigError(
            f"The strategy {options['strategy']} would hide the run's scores from this command. "
            "Use ddp, or leave it out."
        )
    accelerator = options["accelerator"]
    if accelerator in ("auto", "cuda", "gpu"):
        require_usable_gpu()
    if accelerator == "auto":  # Lightning's choice would include Apple's MPS, which lacks float64
        accelerator = "cuda" if torch.cuda.is_available() else "cpu"
    changes: dict[str, Any] = {"accelerator": accelerator}
    if options["max_steps"] >= 0:
        changes["max_epochs"] = -1  # else the recipe's epochs could end the run first
    plugins = changes["plugins"] = as_list(options["plugins"])
    wants_bf16 = options["precision"] in ("bf16-mixed", "bf16")
    if wants_bf16 and accelerator in ("cuda", "gpu") and gpu_emulates_bf16():
        rank_zero_info("This GPU only emulates bf16, so the run uses 16-mixed, which it has.")
        changes["precision"] = "16-mixed"
    if accelerator == "cpu":
        changes["sync_batchnorm"] = False  # it raises on a CPU
        keep_freed_memory()
        if wants_bf16 and not cpu_has_bf16():
            rank_zero_info("This CPU lacks bf16, so the run uses float32, which is faster here.")
            changes["precision"] = "32-true"
    elif options["sync_batchnorm"]:
        plugins.append(PlainNormsOnly())
    own = [*plugins, getattr(options["strategy"], "cluster_environment", None)]
    if not any(isinstance(each, ClusterEnvironment) for each in own):
        plugins += filter(None, [_slurm_environment()])
    changes |= _launcher_layout()
    devices, nodes = (changes.get(name, options[name]) for name in ("devices", "num_nodes"))
    several = nodes > 1 or not (devices in (1, "1") or (accelerator, devices) == ("cpu", "auto"))
    if options["strategy"] == "ddp" or (options["strategy"] == "auto" and several):
        # A user's network, or some frames, may leave a weight unused.
        changes["strategy"] = DDPStrategy(find_unused_parameters=True)
    return changes


def _slurm_environment() -> ClusterEnvironment | None:
    """Choose Lightning's cluster environment inside a Slurm job; None anywhere else."""
    if TorchElasticEnvironment.detect() or not SLURMEnvironment.detect():
        return None
    ranks, nodes = _srun_tasks_and_nodes()
    if ranks == 1:
        return LightningEnvironment()  # one task starts the other processes itself
    os.environ.setdefault("SLURM_NTASKS_PER_NODE", str(ranks // nodes))  # Lightning demands it
    return SLURMEnvironment(auto_requeue=False)  # which would save outside the run directory


def _srun_tasks_and_nodes() -> tuple[int, int]:
    """Count the tasks and nodes that `srun` has started.

    A batch script or the shell of `salloc` has the job's counts too, but is only one process.
    """
    if not 0 <= int(os.environ.get("SLURM_STEP_ID", -1)) < _FIRST_SPECIAL_STEP:
        return 1, 1
    return int(os.environ["SLURM_NTASKS"]), int(os.environ.get("SLURM_NNODES", 1))


def _launcher_layout() -> dict[str, int]:
    """Give the `devices` and `num_nodes` that torchrun or Slurm has already started, if any."""
    if TorchElasticEnvironment.detect():
        ranks = int(os.environ["WORLD_SIZE"])
        nodes = ranks // int(os.environ["LOCAL_WORLD_SIZE"])
    elif SLURMEnvironment.detect():
        ranks, nodes = _srun_tasks_and_nodes()
    else:
        return {}
    return {"devices": ranks // nodes, "num_nodes": nodes} if ranks > 1 else {}


def cpu_has_bf16() -> bool:
    return torch.backends.mkldnn.is_available() and torch.ops.mkldnn._is_mkldnn_bf16_supported()
