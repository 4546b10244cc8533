"""Loads the weights that `--init_from` gives a new run."""

from collections.abc import Collection, Sequence
from typing import NamedTuple

from torch import nn

from ringvox.checkpoint.file import SavedModel
from ringvox.errors import ConfigError
from ringvox.models import Network
from ringvox.sensors import Inputs
from ringvox.task_names import TaskName

_PART_NAMES = {"seg": "segmentation network", "occ": "occupancy network"}


class WarmStart(NamedTuple):
    """The outcome of loading a new run's initial weights."""

    new_classes: bool  # whether the network has yet to be trained on the run's classes
    notes: list[str]  # for the user: where each part's weights came from


def checkpoints_by_task(sources: Sequence[SavedModel]) -> dict[TaskName, SavedModel]:
    """Assign the checkpoints to the tasks of a joint network. A joint checkpoint serves both."""
    by_task: dict[TaskName, SavedModel] = {}
    for saved in sources:
        for task in saved.spec.label_spaces:
            if task in by_task:
                raise ConfigError(
                    f"{by_task[task].path} and {saved.path} are both for the task '{task}'. "
                    "Give --init_from one checkpoint for each task."
                )
            by_task[task] = saved.part(task)
    return by_task


def single_checkpoint(sources: Sequence[SavedModel], tasks: Collection[TaskName]) -> SavedModel:
    """Pick the weights for a network that has no parts. A joint checkpoint gives one task's."""
    if len(sources) > 1:
        raise ConfigError("Only a joint network starts from two checkpoints. Give --init_from one.")
    return sources[0].part(*tasks) if len(tasks) == 1 else sources[0]


def warm_start(network: Network, sources: Sequence[SavedModel], inputs: Inputs) -> WarmStart:
    """Load the checkpoints' weights into a network that is about to train on these `inputs`."""
    parts = network.parts()
    if sources and not parts:
        return _load(single_checkpoint(sources, network.label_spaces), network, "network")

    by_task = checkpoints_by_task(sources)
    started = {
        task: _load(by_task[task], part, _PART_NAMES[task])
        if task in by_task
        else WarmStart(True, [f"The {_PART_NAMES[task]} starts from random weights."])
        for task, part in parts.items()
    }
    for task in network.frozen_tasks():
        if started[task].new_classes:
            raise ConfigError(
                f"backbone_rate is 0, but the {_PART_NAMES[task]} has not been trained on these "
                "classes. Give --init_from one that has, or a rate above 0."
            )
        trained_sweeps = by_task[task].spec.inputs.sweeps
        if inputs.sweeps > trained_sweeps:
            raise ConfigError(
                f"{by_task[task].path} was trained with {trained_sweeps} sweeps, and frozen it "
                f"cannot learn to use {inputs.sweeps}. Give --data.sweeps {trained_sweeps}, or a "
                "backbone_rate above 0."
            )
    if not sources:
        return WarmStart(True, [])

    if len(sources[0].spec.label_spaces) > 1:  # it also has the layers that join the parts
        any_new = any(each.new_classes for each in started.values())
        for name, joining in network.named_children():
            if joining not in parts.values():
                reinitialised = _prefixes(joining, network.class_layers() if any_new else [])
                sources[0].load_into(joining, f"network.{name}.", reinitialised)
    notes = [note for each in started.values() for note in each.notes]
    return WarmStart(started["seg"].new_classes, notes)


def _load(saved: SavedModel, network: Network, name: str) -> WarmStart:
    """Load one network's weights, except its class layers if the classes or the grid differ."""
    saved.require_tasks(network.label_spaces)
    new_classes = not saved.spec.predicts_like(network.label_spaces)
    heads = _prefixes(network, network.class_layers() if new_classes else [])
    saved.load_into(network, "network.", reinitialised=(*heads, "stage_index"))
    note = f"The {name} starts from {saved.path}"
    if new_classes:
        note += ", but with new last layers for the other classes or grid"
    return WarmStart(new_classes, [f"{note}."])


def _prefixes(module: nn.Module, layers: Sequence[nn.Module]) -> tuple[str, ...]:
    """Give the state-dict prefix of each of `layers` that lies inside `module`."""
    return tuple(f"{name}." for name, each in module.named_modules() if each in layers)
