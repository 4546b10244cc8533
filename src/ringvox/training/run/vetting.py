"""Applies the option rules to a command, by where each option came from."""

from collections.abc import Collection, Sequence
from pkgutil import resolve_name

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


_ACROSS_CLASSES = (
    Needs("sweeps, which --data.sweeps adds", _has_sweeps, "model.network*.time_lag"),
    Needs("a network with a camera.backbone", _has_camera_branch, "data.cameras"),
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
    OnlyIn("fit", "save_minutes"),
    Within("save_minutes", least=0),
)


def vet_options(
    command: str, task: str, config: Config, recipes: Sequence[Config], typed: Collection[str]
) -> list[str]:
    """Refuse an option that the user gave and that breaks a rule. Returns notes on any others.

    An option in a recipe is refused only if it is at fault in the recipes up to that one. So
    `--model.network.variant ring` works with a recipe that sets `class_share`.

    Args:
        command: `fit`, `validate`, `test` or `predict`.
        task: `seg`, `occ` or `joint`.
        config: Every option, as it was resolved.
        recipes: The options of each recipe, in order, without any config that a run saved.
        typed: The names of the options on the command line.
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
    at_fault = broken(resolved)
    for name in sorted(at_fault.keys() & typed):
        raise ConfigError(f"--{name} {at_fault[name][1]}.")
    if command != "fit":  # an evaluation takes from a training's recipe only what applies
        return []

    at_fault = {
        name: each for name, each in at_fault.items() if resolved[name] != defaults.get(name)
    }
    so_far = defaults
    for recipe in map(by_name, recipes):
        so_far = so_far | recipe
        for name in sorted(recipe.keys() & at_fault.keys()):
            if name in broken(so_far | {"data": resolved["data"]}):
                raise ConfigError(f"The recipe's {name} {at_fault[name][1]}.")

    idle = [name for name, (rule, _) in at_fault.items() if isinstance(rule, Needs)]
    notes = [f"The stored {name} {at_fault[name][1]}." for name in at_fault if name not in idle]
    if idle:
        notes.append(f"These options have no effect in this run: {', '.join(idle)}.")
    return notes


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
