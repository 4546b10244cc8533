"""`make train`: choose the recipe for the task, the data and the machine, then run it."""

import os
import shlex
import sys
from typing import get_args

import torch

from ringvox.datasets import recognise
from ringvox.datasets.nuscenes.benchmarks import OCCUPANCY_READERS
from ringvox.datasets.reader import existing_folder
from ringvox.devices import require_usable_gpu
from ringvox.errors import ConfigError, RingvoxError
from ringvox.task_names import TaskChoice

TASKS = get_args(TaskChoice)


def choose_recipe(task: str, data: str, gpu: bool) -> str:
    if task not in TASKS:
        raise ConfigError("Name the task: make train TASK=seg, TASK=occ or TASK=joint.")
    if not data:
        print("No DATA was given, so this trains on a generated sample. Its scores are synthetic.")
        return f"{task}/sample"
    require_usable_gpu()
    root, (found, level) = existing_folder(data), next(iter(recognise(data).items()))
    if (name := found.name) == "nuscenes" and task != "seg":
        labelled = (each for each in OCCUPANCY_READERS if each.find_labels(level).is_dir())
        name = next(labelled, OCCUPANCY_READERS[0]).label_space.benchmark
    print(f"Found {name} in {root}, and {'a' if gpu else 'no'} GPU.")
    recipe = f"{task}/{name}".replace("joint/openoccupancy", "joint/nuscenes")
    return recipe + ("" if gpu else "-cpu")


def fit_arguments(gpu: bool) -> list[str]:
    task, data, origin, recipe, devices, extra = (
        os.environ.get(f"RINGVOX_{name}", "")
        for name in ("TASK", "DATA", "DATA_ORIGIN", "RECIPE", "DEVICES", "ARGS")
    )
    if not data and origin == "command line":
        raise ConfigError("DATA is empty. Give a folder, or leave DATA out to use the sample.")
    if task and recipe and not recipe.endswith((".yaml", ".yml")) and "/" not in recipe:
        recipe = f"{task}/{recipe}"
    if task and recipe.partition("/")[0] in set(TASKS) - {task}:
        raise ConfigError(f"The recipe {recipe} is not for TASK={task}. Change one of them.")
    recipe = recipe or choose_recipe(task, data, gpu)
    print(f"Recipe: {recipe}", flush=True)
    args = ["fit", "-c", recipe]
    args += [f"--data.root={existing_folder(data)}"] if data else []
    args += [f"--trainer.devices={devices}"] if devices else []
    try:
        return args + shlex.split(extra)
    except ValueError as error:
        raise ConfigError(f"ARGS cannot be split into words: {error}. Check its quotes.") from None


if __name__ == "__main__":
    try:
        arguments = fit_arguments(torch.cuda.is_available())
    except RingvoxError as error:
        sys.exit(f"error: {error}")
    os.execv(sys.executable, [sys.executable, "-m", "ringvox", *arguments])
