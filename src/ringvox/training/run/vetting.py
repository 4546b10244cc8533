"""Applies the option rules to a command, by where each option came from."""

from pkgutil import resolve_name
from typing import NamedTuple

from ringvox.errors import ConfigError
from ringvox.models.rapid_seg.rules import FOR_TRAINING
from ringvox.option_rules import Needs, OnlyIn, Rule, Within, by_name, defaults_of, faults, rules_of
from ringvox.options import Config, flatten
from ringvox.training.data_rules import has_sweeps
from ringvox.training.folder_data import FolderData
from ringvox.training.run.run import RunOptions


def _has_sweeps(options: Config) -> bool:
    if issubclass(resolve_name(options["data"]), FolderData):
        return False
    return has_sweeps({"sweeps": options["data.sweeps"], "task": options["task"]})


def _has_camera_branch(options: Config) -> bool:
    network = "model.network.occ" if options["task"] == "joint" else "model.network"
    return str(options[f"{network}.camera.backbone"]).lower() != "none"


# Training cannot pass over these, wherever they were set.
_CAMERAS = Needs("a network with a camera.backbone", _has_camera_branch, "data.cameras")
_TRAINING = ("max_epochs", "max_steps", "*_train_batches", "accumulate_*", "gradient_clip_*")
_ACROSS_CLASSES = (
    Needs("sweeps, which --data.sweeps adds", _has_sweeps, "model.network*.time_lag"),
    _CAMERAS,
    Needs(
        "the built-in schedule, and not a scheduler",
        lambda options: not options["model.optimiser.scheduler"],
        "model.network*.class_rate",
    ),
    Needs(
        "a backbone that trains, with a backbone_rate above 0",
        lambda options: options["model.network.backbone_rate"],
        *(f"model.network.seg.{name}" for name in FOR_TRAINING),
    ),
    OnlyIn("fit", "save_minutes", *(f"trainer.{name}" for name in _TRAINING)),
    Within("save_minutes", least=0),
)


class GivenOptions(NamedTuple):
    """What the user gave a command."""

    recipes: list[Config]  # in order, without any config that a run saved and nobody has edited
    typed: set[str]  # the names of the options on the command line
    resumed: Config  # by name, the options of the run that is being resumed


def vet_options(command: str, task: str, config: Config, given: GivenOptions) -> list[str]:
    """Refuse an option of the resolved `config` that the user gave and that breaks a rule.

    An idle option in a recipe is refused only if it is idle in the recipes up to that one. So
    `--model.network.variant ring` works with a recipe that sets `class_share`. The result has a
    note that lists such options, if there are any.
    """
    classes = _classes_by_prefix(config)
    defaults = defaults_of(RunOptions) | {
        prefix + name: value
        for prefix, owner in classes.items()
        for name, value in defaults_of(owner).items()
    }

    def broken(options: Config) -> dict[str, tuple[Rule, str]]:
        run = {"command": command, "task": task}
        found: dict[str, tuple[Rule, str]] = {}
        for prefix, owner in classes.items():
            own = {n.removeprefix(prefix): v for n, v in options.items() if n.startswith(prefix)}
            found |= {prefix + n: each for n, each in faults(rules_of(owner), own | run).items()}
        return faults(_ACROSS_CLASSES, options | run) | found

    resolved = by_name(config)
    at_fault = {
        name: each
        for name, each in broken(resolved).items()
        if name not in given.resumed or given.resumed[name] != resolved[name]
    }
    if command == "fit" and at_fault.get("data.cameras", [None])[0] is _CAMERAS:
        raise ConfigError(f'--data.cameras is only for {_CAMERAS.what}. Give it as "[]".')
    for name in sorted(at_fault.keys() & given.typed):
        raise ConfigError(f"--{name} {at_fault[name][1]}.")

    so_far, idle = defaults, []
    for recipe in map(by_name, given.recipes):
        so_far = so_far | recipe | {"data": resolved["data"]}
        for name in sorted(recipe.keys() & at_fault.keys()):
            rule, fault = at_fault[name]
            # An evaluation takes from a training's recipe only what applies.
            asked = command == "fit" and resolved[name] != defaults.get(name)
            # An edited config.yaml has every option, and nothing tells which the user chose.
            chosen = asked and "format" not in recipe and name in broken(so_far)
            if chosen or (isinstance(rule, Within) and recipe[name] == resolved[name]):
                raise ConfigError(f"The recipe's {name} {fault}.")
            if asked and name not in idle:
                idle.append(name)
    return [f"These options have no effect in this run: {', '.join(idle)}."] if idle else []


def _classes_by_prefix(config: Config) -> dict[str, type]:
    """The task, the data module, and the network with its parts."""
    paths = {
        n.removesuffix("class_path"): v
        for n, v in flatten(config).items()
        if n.endswith(".class_path")
    }
    return {
        prefix: resolve_name(path)
        for prefix, path in paths.items()
        if prefix in ("model.", "data.") or prefix.startswith("model.network.")
    }
