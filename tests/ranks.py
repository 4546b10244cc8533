"""Child processes that stand in for the ranks of a multi-GPU job, and the functions they run.

The children are forked from a server that has already imported torch and Lightning, which saves
seconds each. They find a function by its module's name, so it cannot be defined in a test file.
"""

import gc
import multiprocessing
import os
import runpy
import signal
import socket
import sys
import threading
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from unittest.mock import patch

import torch
from helpers import occupancy_frame, small_joint

from ringvox.cli import main
from ringvox.datasets import SemanticKittiReader
from ringvox.sparse.norm import SummedNorm, normalise
from ringvox.structures import Batch
from ringvox.training import Task
from ringvox.training.run import failure
from ringvox.training.run.machine import PlainNormsOnly

# Forking the tests' own process, which has threads, could deadlock the child.
CONTEXT = multiprocessing.get_context("forkserver")
CONTEXT.set_forkserver_preload(["ringvox.cli.lightning", "torch._dynamo"])

TIMEOUT = 240  # seconds after which a child counts as hung


def free_port():
    """Return a TCP port of this machine that nothing is using, as text."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return str(probe.getsockname()[1])


def as_srun_would(ranks):
    """Return the environment variables that Slurm's `srun` gives each of `ranks` tasks."""
    job = {
        "SLURM_NTASKS": str(ranks),
        "SLURM_NNODES": "1",
        "SLURM_NODEID": "0",
        "SLURM_STEP_ID": "0",
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": free_port(),
    }
    return [job | {"SLURM_PROCID": str(rank), "SLURM_LOCALID": str(rank)} for rank in range(ranks)]


@contextmanager
def child_process(function, args, environment, log):
    """Start `function(*args)` in a new process group, whose output goes to the file `log`.

    W&B is disabled unless `environment` sets WANDB_MODE. On leaving the context the whole group is
    killed, so no data loader or launched rank outlives the test.
    """
    environment = {"WANDB_MODE": "disabled"} | environment
    log = Path(log).absolute()
    process = CONTEXT.Process(target=_run_child, args=(function, args, environment, log))
    process.start()
    try:
        yield process
    finally:
        process.kill()
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)


def run_each(function, environments, *args, seconds=TIMEOUT):
    """Run `function(*args)` in one process for each dict of environment variables, all at once.

    Returns:
        The processes' exit codes, and their outputs.
    """
    logs = [Path(f"rank{rank}.log") for rank in range(len(environments))]
    with ExitStack() as stack:
        processes = [
            stack.enter_context(child_process(function, args, environment, log))
            for environment, log in zip(environments, logs, strict=True)
        ]
        for process in processes:
            process.join(seconds)
        exit_codes = [process.exitcode for process in processes]
    outputs = [log.read_text() for log in logs]
    assert None not in exit_codes, f"A process has hung: {outputs}"
    return exit_codes, outputs


def _run_child(function, args, environment, log):
    os.setsid()
    # Start data loaders as a fresh interpreter does. With the inherited method they would come from
    # a second fork server, and so never notice that their rank had been killed.
    multiprocessing.set_start_method(None, force=True)
    gc.freeze()  # or each full collection would copy all of the server's memory
    os.chdir(log.parent)
    os.environ.pop("WANDB_SERVICE", None)  # the address of the parent's, which may have stopped
    os.environ |= environment
    with log.open("w") as file:
        for stream in (sys.stdout, sys.stderr):
            os.dup2(file.fileno(), stream.fileno())
    function(*args)


def python_m(module, *arguments):
    """Act as `python -m MODULE ARGUMENTS`, which Lightning's launcher repeats for other ranks."""
    sys.argv = [module, *map(str, arguments)]
    runpy.run_module(module, run_name="__main__", alter_sys=True)


def fit_with_fault(arguments, faulty_rank, fault):
    """Train until the second step, where one rank fails and the others wait as NCCL would.

    Args:
        arguments: The command line.
        faulty_rank: The rank that fails.
        fault: `killed` by SIGKILL; out of `memory`; or out of memory and then `stuck` in teardown.
    """
    training_step = Task.training_step
    wait_forever = threading.Event().wait

    def faulty_step(task, *args):
        if task.global_step == 0:
            return training_step(task, *args)
        if task.global_rank != faulty_rank:
            wait_forever()
        if fault == "killed":
            signal.raise_signal(signal.SIGKILL)
        if fault == "stuck":
            task.trainer.strategy.teardown = wait_forever
            patch.object(failure, "_PATIENCE", 1).start()  # seconds until it is ended by force
        raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB.")

    Task.training_step = faulty_step
    main(arguments)


def fit_with_nan_on_second_rank(arguments):
    """Train with a loss that is NaN on rank 1 only."""
    training_step = Task.training_step

    def poisoned_step(task, *args):
        loss = training_step(task, *args)
        return loss * torch.nan if task.global_rank == 1 else loss

    Task.training_step = poisoned_step
    main(arguments)


def fit_until_killed(arguments, step, while_saving):
    """Train until SIGKILL comes while saving `step`, or else in the step that follows it."""
    save = torch.save
    training_step = Task.training_step

    def interrupted_save(checkpoint, file):
        if checkpoint["global_step"] == step:
            file.write(b"the first part of a checkpoint")
            file.flush()
            signal.raise_signal(signal.SIGKILL)
        save(checkpoint, file)

    def interrupted_step(task, *args):
        if task.global_step == step:
            signal.raise_signal(signal.SIGKILL)
        return training_step(task, *args)

    if while_saving:
        torch.save = interrupted_save
    else:
        Task.training_step = interrupted_step
    main(arguments)


def fit_and_report_weights(arguments):
    """Train, printing `STAGE name reduced trained` at each step and `SUM total` at the end.

    `reduced` counts the weights that DDP reduces, and `trained` those that have a gradient.
    """

    def report_step(task, *_):
        reduced = task.trainer.strategy.model._get_ddp_logging_data()["num_parameter_tensors"]
        trained = sum(weight.grad is not None for weight in task.parameters())
        print("STAGE", task.network.stage, reduced, trained)

    def report_sum(task):
        assert all(weight.requires_grad for weight in task.parameters())
        print("SUM", sum(float(weight.detach().double().sum()) for weight in task.parameters()))

    Task.on_before_optimizer_step = report_step
    Task.on_fit_end = report_sum
    main(arguments)


def predict_and_report_frames(arguments):
    """Predict, printing `WROTE frame_id` for each prediction file that this rank writes."""
    write_prediction = SemanticKittiReader.write_prediction

    def write_and_report(reader, folder, frame_id, labels):
        print("WROTE", frame_id)
        write_prediction(reader, folder, frame_id, labels)

    SemanticKittiReader.write_prediction = write_and_report
    main(arguments)


def synchronised_norm_step(inputs, upstream, sizes, device):
    """Run a synchronised norm on this rank's rows, and save what it gives as `RANK.pt`.

    Args:
        inputs: (2, V, C), the features and the residuals of all ranks' rows.
        upstream: (V, C), the gradient of the output.
        sizes: How many of the V rows each rank has.
        device: Where to compute.
    """
    rank = int(os.environ["SLURM_PROCID"])
    torch.distributed.init_process_group("gloo", rank=rank, world_size=len(sizes))
    norm = SummedNorm(inputs.shape[2]).to(device)
    own = inputs.split(sizes, 1)[rank].to(device).requires_grad_()
    output = normalise(norm, own[0], own[1], relu=True)
    output.backward(upstream.split(sizes)[rank].to(device))
    results = {
        "output": output,
        "input_gradient": own.grad,
        "weight_gradient": norm.weight.grad,
        "bias_gradient": norm.bias.grad,
        "running_mean": norm.running_mean,
        "running_var": norm.running_var,
    }
    torch.save(results, f"{rank}.pt")


def joint_step_with_synchronised_norms():
    """Take one joint training step on one of two ranks, of which only the first has voxel labels.

    It prints `STEP`, how many all-reduces the rank took part in, and whether it had occupancy loss.
    """
    rank = int(os.environ["SLURM_PROCID"])
    torch.distributed.init_process_group("gloo", rank=rank, world_size=2)
    network = PlainNormsOnly().apply(small_joint())
    frame = occupancy_frame(500)
    if rank == 1:
        frame = replace(frame, occupancy=None)
    with patch.object(torch.distributed, "all_reduce", wraps=torch.distributed.all_reduce) as sums:
        terms = network.losses(Batch.collate([frame]))
        sum(terms.values()).backward()
    occupancy_loss = sum(term.item() for name, term in terms.items() if name.startswith("occ"))
    print("STEP", sums.call_count, occupancy_loss > 0)
