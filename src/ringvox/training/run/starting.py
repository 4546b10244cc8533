"""`--init_from`: the weights that a new run starts with."""

from collections.abc import Collection, Sequence

from ringvox.checkpoint.file import Checkpoint
from ringvox.errors import ConfigError
from ringvox.models import Joint, Network
from ringvox.sensors import Inputs
from ringvox.structures import TaskName

_PARTS: dict[TaskName, str] = {"seg": "segmentation network", "occ": "occupancy network"}


def listed(init_from: str | Sequence[str] | None) -> list[str]:
    return [
        each for each in ([init_from] if isinstance(init_from, str) else init_from or []) if each
    ]


def by_task(sources: Sequence[Checkpoint]) -> dict[TaskName, Checkpoint]:
    """The network that each task starts from."""
    parts: dict[TaskName, Checkpoint] = {}
    for saved in sources:
        for task in saved.spec.label_spaces:
            if task in parts:
                raise ConfigError(
                    f"{parts[task].path} and {saved.path} are both for the task '{task}'. "
                    "Give --init_from one checkpoint for each task."
                )
            parts[task] = saved.part(task)
    return parts


def only_one(sources: Sequence[Checkpoint], tasks: Collection[TaskName]) -> Checkpoint:
    """For a network that is not made of parts."""
    if sources[1:]:
        raise ConfigError("Only a joint network starts from two checkpoints. Give --init_from one.")
    return sources[0].part(*tasks) if len(tasks) == 1 else sources[0]


def start_from(
    sources: Sequence[Checkpoint], network: Network, inputs: Inputs
) -> tuple[bool, list[str]]:
    """Load their weights. It gives whether any classes are new, and what to tell the user."""
    if not isinstance(network, Joint):
        if not sources:
            return True, []
        saved = only_one(sources, network.label_spaces)
        new_classes = _load(saved, network)
        return new_classes, [_loaded("network", saved, new_classes)]

    parts, lines, new = by_task(sources), [], {}
    for task, name in _PARTS.items():
        if task in parts:
            new[task] = _load(parts[task], getattr(network, task))
        lines.append(_loaded(name, parts[task], new[task]) if task in parts else _afresh(name))
    if not network.backbone_rate and new.get("seg", True):
        raise ConfigError(
            "backbone_rate is 0, but the segmentation network has not been trained on these "
            "classes. Give --init_from one that has, or a rate above 0."
        )
    if not network.backbone_rate and inputs.sweeps > (known := parts["seg"].spec.inputs.sweeps):
        raise ConfigError(
            f"{parts['seg'].path} was trained with {known} sweeps, and frozen it cannot learn to "
            f"use {inputs.sweeps}. Give --data.sweeps {known}, or a backbone_rate above 0."
        )
    if whole := [saved for saved in sources if len(saved.spec.label_spaces) > 1]:
        fresh = ("from_classes.", "votes.") if any(new.values()) else ()
        whole[0].load_into(network.painter, "network.painter.", fresh)
    return new.get("seg", True), lines if sources else []


def _load(saved: Checkpoint, network: Network) -> bool:
    """Whether the classes are new, and so their layers too."""
    saved.require_tasks(network.label_spaces)
    spaces = network.label_spaces.items()
    new_classes = not all(space.predicts_like(saved.spec.label_spaces[t]) for t, space in spaces)
    layers = network.class_layers() if new_classes else []
    heads = [f"{name}." for name, each in network.named_modules() if each in layers]
    saved.load_into(network, "network.", fresh=(*heads, "stage_index"))
    return new_classes


def _loaded(name: str, saved: Checkpoint, new_classes: bool) -> str:
    head = ", but with new last layers for the other classes or grid" * new_classes
    return f"The {name} starts from {saved.path}{head}."


def _afresh(name: str) -> str:
    return f"The {name} starts afresh."
