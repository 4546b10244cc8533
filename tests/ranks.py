"""Processes that stand in for ranks. They are forked from a server that has done the imports."""

import multiprocessing
import os
import socket
import sys
from pathlib import Path

import torch

# Forking the tests' own process, which has threads, could deadlock the child.
CONTEXT = multiprocessing.get_context("forkserver")
CONTEXT.set_forkserver_preload(["ringvox.cli.lightning", "torch._dynamo"])


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return str(probe.getsockname()[1])


def as_srun_would(ranks):
    job = {"SLURM_NTASKS": str(ranks), "SLURM_NNODES": "1", "SLURM_NODEID": "0"}
    job |= {"SLURM_STEP_ID": "0", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()}
    return [job | {"SLURM_PROCID": str(n), "SLURM_LOCALID": str(n)} for n in range(ranks)]


def run_each(function, environments, *args, seconds=120):
    """`function(*args)` in a process for each environment. It gives their statuses and outputs."""
    logs = [Path(f"rank{n}.log").absolute() for n in range(len(environments))]
    processes = [
        CONTEXT.Process(target=_run, args=(function, args, environment, log))
        for environment, log in zip(environments, logs, strict=True)
    ]
    for process in processes:
        process.start()
    try:
        for process in processes:
            process.join(seconds)
        hung = any(process.is_alive() for process in processes)
    finally:
        for process in processes:
            process.kill()
    outputs = [log.read_text() for log in logs]
    assert not hung, outputs
    return [process.exitcode for process in processes], outputs


def _run(function, args, environment, log):
    import wandb

    os.chdir(log.parent)
    os.environ |= environment
    wandb.setup = None  # the run goes on without W&B, whose service would take a second to start
    with log.open("w") as file:
        for stream in (sys.stdout, sys.stderr):
            os.dup2(file.fileno(), stream.fileno())
    function(*args)


def fit_and_then(arguments, rank, fault):
    """`fit`, in whose second step one rank meets a `fault`, while the other waits as NCCL would."""
    import threading

    from ringvox.cli import main
    from ringvox.training import Task

    step, forever = Task.training_step, threading.Event().wait

    def faulty(task, *args):
        if task.global_step == 0:
            return step(task, *args)
        if task.global_rank != rank:
            forever()
        if fault == "killed":
            os.kill(os.getpid(), 9)
        if fault == "stuck":  # in cleaning up
            from ringvox.training.run import failure

            failure._PATIENCE, task.trainer.strategy.teardown = 1, forever
        raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB.")

    Task.training_step = faulty
    main(arguments)


def fit_and_count(arguments):
    """`fit`, printing how many weights DDP reduces in each stage, and at the end their sum."""
    from ringvox.cli import main
    from ringvox.training import Task

    def report(task, *_):
        reduced = task.trainer.strategy.model._get_ddp_logging_data()["num_parameter_tensors"]
        trained = sum(weight.grad is not None for weight in task.parameters())
        print("STAGE", task.network.stage, reduced, trained)

    def total(task):
        assert all(weight.requires_grad for weight in task.parameters())
        print("SUM", sum(float(weight.detach().double().sum()) for weight in task.parameters()))

    Task.on_before_optimizer_step, Task.on_fit_end = report, total
    main(arguments)


def telling_what_it_writes(arguments):
    from ringvox.cli import main
    from ringvox.datasets import SemanticKittiReader as Reader

    write = Reader.write_prediction
    Reader.write_prediction = lambda *args: print("WROTE", args[2]) or write(*args)
    main(arguments)


def synchronised_norm(rows, upstream, sizes, device):
    """Saves what this rank's share of (2, V, C) rows and residuals gives."""
    from ringvox.sparse.norm import SummedNorm, normalise

    rank = int(os.environ["SLURM_PROCID"])
    torch.distributed.init_process_group("gloo", rank=rank, world_size=len(sizes))
    norm = SummedNorm(rows.shape[2]).to(device)
    own = rows.split(sizes, 1)[rank].to(device).requires_grad_()
    result = normalise(norm, own[0], own[1], relu=True)
    gradients = torch.autograd.grad(
        result, [own, *norm.parameters()], upstream.split(sizes)[rank].to(device)
    )
    torch.save([result, *gradients, norm.running_mean, norm.running_var], f"{rank}.pt")


def joint_step_with_synchronised_norms():
    """Only the first rank's frame has voxels. Each prints how many sums it took part in."""
    from dataclasses import replace
    from unittest.mock import patch

    from helpers import occupancy_frame, small_joint

    from ringvox.structures import Batch
    from ringvox.training.run.machine import PlainNormsOnly

    rank = int(os.environ["SLURM_PROCID"])
    torch.distributed.init_process_group("gloo", rank=rank, world_size=2)
    network, frame = PlainNormsOnly().apply(small_joint()), occupancy_frame(500)
    batch = Batch.collate([replace(frame, occupancy=None) if rank else frame])
    with patch.object(torch.distributed, "all_reduce", wraps=torch.distributed.all_reduce) as sums:
        terms = network.losses(batch)
        sum(terms.values()).backward()
    occupancy = sum(term.item() for name, term in terms.items() if name.startswith("occ"))
    print("STEP", sums.call_count, occupancy > 0)
