"""Run `make train`: choose the recipe for the task, the data and the machine, and train it."""

import os
import shlex
import sys
from pathlib import Path
from typing import get_args

import torch

from ringvox.datasets import recognise
from ringvox.datasets.nuscenes.occupancy import OCCUPANCY_READERS
from ringvox.datasets.reader import existing_folder
from ringvox.devices import require_usable_gpu
from ringvox.errors import ConfigError, RingvoxError
from ringvox.task_names import TaskChoice

TASKS = get_args(TaskChoice)


def make_variable(name: str) -> str:
    """Return a variable of `make train`, which the Makefile passes on as RINGVOX_<name>."""
    return os.environ.get(f"RINGVOX_{name}", "")


def occupancy_benchmark(nuscenes_root: Path) -> str:
    """Name the first occupancy benchmark whose labels are present, or else OpenOccupancy."""
    for reader in OCCUPANCY_READERS:
        if reader.find_labels(nuscenes_root).is_dir():
            return reader.label_space.benchmark
    return OCCUPANCY_READERS[0].label_space.benchmark


def choose_recipe(task: str, data: str, gpu: bool) -> str:
    """Name the recipe for the dataset in the folder `data`: paper-size with a GPU, else small."""
    if task not in TASKS:
        raise ConfigError("Name the task: make train TASK=seg, TASK=occ or TASK=joint.")
    if not data:
        print("No DATA was given, so this trains on a generated sample. Its scores are synthetic.")
        return f"{task}/sample"
    require_usable_gpu()
    dataset, dataset_root = next(iter(recognise(data).items()))
    name = dataset.name
    if name == "nuscenes" and task != "seg":
        name = occupancy_benchmark(dataset_root)
    print(f"Found {name} in {existing_folder(data)}, and {'a' if gpu else 'no'} GPU.")
    if task == "joint" and name == "openoccupancy":
        name = "nuscenes"  # that joint recipe is named after the dataset
    return f"{task}/{name}" if gpu else f"{task}/{name}-cpu"


def fit_arguments(gpu: bool) -> list[str]:
    """Turn the variables of `make train` into the arguments of the `ringvox` command."""
    task = make_variable("TASK")
    data = make_variable("DATA")
    recipe = make_variable("RECIPE")
    devices = make_variable("DEVICES")
    if not data and make_variable("DATA_ORIGIN") == "command line":
        raise ConfigError("DATA is empty. Give a folder, or leave DATA out to use the sample.")
    if task and recipe and not recipe.endswith((".yaml", ".yml")) and "/" not in recipe:
        recipe = f"{task}/{recipe}"
    if task and recipe.partition("/")[0] in set(TASKS) - {task}:
        raise ConfigError(f"The recipe {recipe} is not for TASK={task}. Change one of them.")
    recipe = recipe or choose_recipe(task, data, gpu)
    print(f"Recipe: {recipe}", flush=True)

    arguments = ["fit", "-c", recipe]
    if data:
        arguments.append(f"--data.root={existing_folder(data)}")
    if devices:
        arguments.append(f"--trainer.devices={devices}")
    try:
        return arguments + shlex.split(make_variable("ARGS"))
    except ValueError as error:
        raise ConfigError(f"ARGS cannot be split into words: {error}. Check its quotes.") from None


if __name__ == "__main__":
    try:
        arguments = fit_arguments(torch.cuda.is_available())
    except RingvoxError as error:
        sys.exit(f"error: {error}")
    os.execv(sys.executable, [sys.executable, "-m", "ringvox", *arguments])
