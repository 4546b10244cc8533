"""Applies the option rules to a command, according to where each option came from."""

from pkgutil import resolve_name

from ringvox.errors import ConfigError
from ringvox.models.rapid_seg.training import TRAINING_OPTIONS
from ringvox.option_rules import (
    Fault,
    Needs,
    OnlyIn,
    Within,
    by_name,
    defaults_of,
    find_faults,
    rules_of,
)
from ringvox.options import Config, flatten
from ringvox.training.data import FolderData, has_sweeps
from ringvox.training.run.run import RunOptions
from ringvox.training.run.sources import Sources


def _has_sweeps(options: Config) -> bool:
    if issubclass(resolve_name(options["data"]), FolderData):
        return False
    return has_sweeps({"sweeps": options["data.sweeps"], "task": options["task"]})


def _has_camera_branch(options: Config) -> bool:
    network = "model.network.occ" if options["task"] == "joint" else "model.network"
    return str(options[f"{network}.camera.backbone"]).lower() != "none"


_CAMERAS = Needs("a network with a camera.backbone", _has_camera_branch, "data.cameras")
_FOR_FIT = ("max_epochs", "max_steps", "*_train_batches", "accumulate_*", "gradient_clip_*")
# The rules that relate one class's options to another's.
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
        *(f"model.network.seg.{name}" for name in TRAINING_OPTIONS),
    ),
    OnlyIn("fit", "save_minutes", *(f"trainer.{name}" for name in _FOR_FIT)),
    Within("save_minutes", least=0),
)


def vet_options(config: Config, sources: Sources) -> list[str]:
    """Refuse any option of the resolved `config` that the user gave and that breaks a rule.

    A recipe's option is refused as idle only if the recipes up to that one already leave it idle.
    So `--model.network.variant ring` works with a recipe that sets `class_share`. It returns a
    note that lists such options, if there are any.
    """
    fitting = sources.command == "fit"
    classes = _classes_by_prefix(config)
    context = {"command": sources.command, "task": classes["model."].task}  # type: ignore[attr-defined]
    defaults = defaults_of(RunOptions)
    for prefix, owner in classes.items():
        defaults |= {prefix + name: value for name, value in defaults_of(owner).items()}

    resolved = by_name(config)
    faults = _find_all_faults(classes, resolved, context)
    if saved := sources.resumed:  # a run keeps its own options, whatever today's rules say
        own = by_name(saved.config) | by_name({"model.network": saved.spec.network})
        faults = {n: fault for n, fault in faults.items() if n not in own or own[n] != resolved[n]}

    # Training would read the images for nothing, wherever the option was set.
    if fitting and "data.cameras" in faults and faults["data.cameras"].rule is _CAMERAS:
        raise ConfigError(f'--data.cameras is only for {_CAMERAS.what}. Give it as "[]".')
    if typed := faults.keys() & sources.command_line.option_names():
        raise ConfigError(f"--{min(typed)} {faults[min(typed)].message}.")

    so_far = defaults
    idle: list[str] = []
    for recipe in (by_name(each.options) for each in sources.recipes if not each.stored):
        so_far = so_far | recipe | {"data": resolved["data"]}
        for name in sorted(recipe.keys() & faults.keys()):
            # An evaluation takes from a training's recipe only what applies.
            wanted = fitting and resolved[name] != defaults.get(name)
            # An edited config.yaml has every option, and nothing tells which the user chose.
            chosen = wanted and "format" not in recipe
            contradicted = chosen and name in _find_all_faults(classes, so_far, context)
            out_of_range = isinstance(faults[name].rule, Within) and recipe[name] == resolved[name]
            if contradicted or out_of_range:
                raise ConfigError(f"The recipe's {name} {faults[name].message}.")
            if wanted and name not in idle:
                idle.append(name)
    return [f"These options have no effect in this run: {', '.join(idle)}."] if idle else []


def _find_all_faults(
    classes: dict[str, type], options: Config, context: Config
) -> dict[str, Fault]:
    """Check a run's options against each class's own rules, and against those across classes."""
    faults = find_faults(_ACROSS_CLASSES, options | context)
    for prefix, owner in classes.items():
        own = {n.removeprefix(prefix): v for n, v in options.items() if n.startswith(prefix)}
        faults |= {prefix + n: f for n, f in find_faults(rules_of(owner), own | context).items()}
    return faults


def _classes_by_prefix(config: Config) -> dict[str, type]:
    """Find the classes of the task, the data module and the network, by their options' prefixes."""
    classes = {}
    for name, path in flatten(config).items():
        prefix = name.removesuffix("class_path")
        is_ours = prefix in ("model.", "data.") or prefix.startswith("model.network.")
        if is_ours and name.endswith(".class_path"):
            classes[prefix] = resolve_name(path)
    return classes
