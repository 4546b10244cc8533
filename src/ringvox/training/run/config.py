"""Resolves a run's options from its sources. It reads no recipe or checkpoint, and builds nothing.

In each row, a source overrides those on its left. The constructors' defaults come before them
all, and the command line after them all.

| Command                     | Under the recipes       |         | Over the recipes               |
|-----------------------------|-------------------------|---------|--------------------------------|
| fit                         |                         | recipes |                                |
| fit --init_from, one task   | its network             | recipes |                                |
| fit --init_from, joint      |                         | recipes | their networks                 |
| fit --ckpt_path             | its model and its data  | recipes |                                |
| validate, test, predict     | its model and its data  | recipes | its network and its inputs     |

Two kinds of default come from a checkpoint: those of a resumed run's network and augmentation, and
those that `FolderData` and `DriveData` leave unset.
"""

import json
from collections.abc import Iterator
from pathlib import Path
from pkgutil import resolve_name
from typing import Any, NamedTuple

import yaml
from jsonargparse import ArgumentParser, Namespace

from ringvox import training
from ringvox.checkpoint.file import NETWORKS, SavedModel
from ringvox.checkpoint.published.downloads import is_published
from ringvox.checkpoint.trust import require_known
from ringvox.datasets import DATASETS, SAMPLE
from ringvox.datasets.own.reader import FolderReader
from ringvox.errors import ConfigError, explain_missing_module
from ringvox.option_rules import by_name
from ringvox.options import (
    Config,
    class_path,
    flatten,
    free_options,
    option_types,
    plain,
    with_args,
    with_tuples,
)
from ringvox.sensors import Conventions, Inputs
from ringvox.task_names import TaskChoice, choice_of, tasks_of
from ringvox.training.optimiser import TORCH_CLASSES
from ringvox.training.run.sources import Sources, require_utf8
from ringvox.training.run.vetting import vet_options
from ringvox.training.run.warm_start import checkpoints_by_task, single_checkpoint
from ringvox.transforms import DropBeams, RangeNoise, Rotate

TRANSFORMS = DropBeams, RangeNoise, Rotate
OWN_CLASSES: list[Any] = [
    *NETWORKS,
    *(getattr(training, name) for name in training.__all__),
    *TRANSFORMS,
]
"""The classes that a checkpoint may name without `--trust_checkpoint`."""

_TASK_CLASSES = {
    owner.task: owner
    for owner in (training.SegmentationTask, training.OccupancyTask, training.JointTask)
}


class Resolved(NamedTuple):
    """Every option of a run, with its final value."""

    namespace: Namespace  # from which LightningCLI builds the objects
    config: Config  # the same as plain data, for config.yaml
    notes: list[str]  # for the user, where a source was overruled or an option is idle


class _Layers(NamedTuple):
    """The options that checkpoints contribute, by their place in the table above."""

    under_recipes: Config
    over_recipes: Config
    note: str = ""
    checkpoint: SavedModel | None = None  # the one that supplies a data module's unset options


def resolve(sources: Sources, parser: ArgumentParser) -> Resolved:
    """Merge the sources by the table above, and refuse any option that cannot take effect."""
    layers = _checkpoint_layers(sources)
    configs = [
        json.dumps(layers.under_recipes),
        *(config for recipe in sources.recipes for config in recipe.configs()),
        json.dumps(layers.over_recipes),
    ]
    words = [word for config in configs if config != "{}" for word in ("--config", config)]
    try:
        options = parser.parse_args([*words, *sources.command_line.words])
    except ConfigError as error:  # explained here, where the parser has left the recipe's folder
        raise ConfigError(explain_missing_module(error) or error) from None
    if sources.command != "fit" and not options.ckpt_path:
        raise ConfigError(f"{sources.command} needs weights. Name them with --ckpt_path.")

    notes = [layers.note] if layers.note else []
    _make_paths_absolute(options)
    if sources.resumed:
        notes += _keep_resumed_defaults(options, sources, sources.resumed)
    if layers.checkpoint:
        _fill_unset_data_options(options.data, sources.command, layers.checkpoint)

    config = yaml.safe_load(parser.dump(options, skip_unset=False))
    # Without these, a saved config starts a new run, and not this one again.
    del config["run_dir"], config["trust_checkpoint"]
    if sources.command == "fit":
        del config["ckpt_path"]
    return Resolved(options, config, notes + vet_options(config, sources))


def _checkpoint_layers(sources: Sources) -> _Layers:
    """Choose the table's row, and take the checkpoints' options for it."""
    written: Config = {}
    for recipe in sources.recipes:
        written |= by_name(recipe.options)
    task = _task_named(written)

    if saved := sources.checkpoint:
        stored = _model_and_data(saved, sources)
        if sources.command == "fit" or not sources.recipes:
            return _Layers(stored, {}, checkpoint=saved)
        if task:
            saved.require_tasks(tasks_of(task))
        fixed = _network_and_inputs(saved, stored["model"], written)
        note = (
            "The model stays as it was trained, whatever the recipe says of {}. "
            "To change one of those, type it as an option."
        )
        return _Layers(stored, fixed, _note_on_conflicts(note, fixed, written), saved)

    if sources.initial and task == "joint":
        networks = _joint_networks(sources)
        note = "Unlike the recipe, this run has the checkpoint's {}."
        return _Layers({}, networks, _note_on_conflicts(note, networks, written))

    if sources.initial:
        saved = single_checkpoint(sources.initial, tasks_of(task) if task else ())
        network = _initial_network(saved, sources.trusted)
        note = _note_on_conflicts("this run has the recipe's {}.", network, written)
        return _Layers(network, {}, note and f"Unlike {saved.path}, {note}", saved)
    return _Layers({}, {})


def _task_named(written: Config) -> TaskChoice | None:
    """Tell the task from the recipes' model class; None for a user's own class."""
    name = str(written.get("model")).rpartition(".")[2]
    return next((task for task, owner in _TASK_CLASSES.items() if owner.__name__ == name), None)


def _note_on_conflicts(template: str, stored: Config, written: Config) -> str:
    """Fill `template` with the stored options that the recipes set otherwise; empty if none."""
    names = [
        name
        for name, value in flatten(stored).items()
        if written.get(name, value) != value and not name.endswith("class_path")
    ]
    return template.format(", ".join(names)) if names else ""


def _model_and_data(saved: SavedModel, sources: Sources) -> Config:
    """Take a checkpoint's `model` and `data` options, to resume or evaluate it."""
    fitting = sources.command == "fit"
    model = with_args(saved.config["model"], without=[] if fitting else ["optimiser"])
    if model["class_path"].startswith("__main__.") or "<locals>" in model["class_path"]:
        # No other program can import that class, so its built-in base stands in.
        base = _TASK_CLASSES[choice_of(saved.spec.label_spaces)]
        unknown = model["init_args"].keys() - option_types(base).keys()
        model = with_args(model | {"class_path": class_path(base)}, without=unknown)
    config = saved.config | {"model": with_args(model, network=saved.spec.network)}
    if not fitting and "data" in config:  # so that their classes need not be at hand
        config["data"] = with_args(config["data"], without=["train_transforms"])
    config = _require_trusted(saved, _data_of_benchmark(saved) | config, sources.trusted)

    # Other scans may hold ringvox's predictions under the name that the training labels had.
    data = config.get("data", {}).get("init_args", {})
    roots = {str(Path(root).absolute()) for root in sources.command_line.values_of("data.root")}
    other_scans = not fitting and roots - {data.get("root")}
    if other_scans and (data.get("label_field") or "").replace("ringvox_", "") == "label":
        config["data"] = with_args(config["data"], label_field=None)
    return config


def _data_of_benchmark(saved: SavedModel) -> Config:
    """Find the built-in data module for a model that was trained with a user's own loaders."""
    spaces = saved.spec.label_spaces
    for module in (each for each in OWN_CLASSES if issubclass(each, training.LidarData)):
        readers = module.readers
        if module in (training.FolderData, training.DriveData) or spaces.keys() - readers.keys():
            continue
        if all(readers[task].label_space == space for task, space in spaces.items()):
            # With nuScenes' voxels, a data module reads sweeps unless it is told otherwise.
            also = ["sweeps"] if issubclass(module, training.OpenOccupancyData) else []
            return {"data": with_args(plain(module), **_input_options(saved, also))}
    return {}


def _network_and_inputs(saved: SavedModel, model: Config, written: Config) -> Config:
    """Take the options that define a trained model, which no recipe may change."""
    config = {"model": with_args(model, without=free_options(training.SegmentationTask))}
    if inputs := _input_options(saved, also=[name.removeprefix("data.") for name in written]):
        config["data"] = {"init_args": inputs}
    return config


def _input_options(saved: SavedModel, also: list[str]) -> Config:
    """Take a model's `Inputs` that are set or named in `also`; not every data module has all."""
    inputs, unset = plain(saved.spec.inputs), plain(Inputs())
    return {name: value for name, value in inputs.items() if value != unset[name] or name in also}


def _initial_network(saved: SavedModel, trusted: bool) -> Config:
    """Take what a new run keeps of `--init_from`: the network, and a user's sensor conventions."""
    owner = _TASK_CLASSES[choice_of(saved.spec.label_spaces)]
    # An imported network is a plain U-Net. With the default variant it gains RAPiD.
    network = with_args(saved.spec.network, without=["variant"] if saved.imported else [])
    config = {"model": with_args(plain(owner), network=network)}
    if saved.spec.conventions != Conventions() and owner.task == "seg":
        conventions = plain(saved.spec.conventions)
        config["data"] = with_args(plain(training.FolderData), conventions=conventions)
    return _require_trusted(saved, config, trusted)


def _joint_networks(sources: Sources) -> Config:
    """Take the networks that a joint run starts from.

    The recipe still decides whether a network gains RAPiD or the time lag, and whether
    C-RAPiD-Seg contributes only its R.
    """
    networks: Config = {}
    for task, saved in checkpoints_by_task(sources.initial).items():
        _require_trusted(saved, {"network": saved.spec.network}, sources.trusted)
        options = saved.spec.network.get("init_args", {})
        left_to_recipe = []
        if saved.imported or options.get("variant") == "class":
            left_to_recipe.append("variant")
        if not options.get("time_lag"):
            left_to_recipe.append("time_lag")
        networks[task] = with_args(saved.spec.network, [] if sources.resumed else left_to_recipe)
    return {"model": {"init_args": {"network": {"init_args": networks}}}}


def _require_trusted(saved: SavedModel, config: Config, trusted: bool) -> Config:
    """Return `config`, once it is known that parsing it imports no class unasked."""
    saved.require_storable()
    if not trusted:
        for part in config.values():
            require_known(saved.path, part, [*OWN_CLASSES, *TORCH_CLASSES])
    return config


def _make_paths_absolute(options: Namespace) -> None:
    """Make paths absolute, so that a saved config or checkpoint works from any folder."""
    names = option_types(training.OpenOccupancyData)
    endings = "root", "_split", "class_map"
    data_keys = [f"data.init_args.{name}" for name in names if name.endswith(endings)]
    for key in ("ckpt_path", "init_from", *data_keys):
        value = options.get(key)
        if isinstance(value, str):
            options[key] = _absolute(key, value)
        elif value:
            options[key] = [_absolute(key, each) for each in value]


def _absolute(key: str, value: str) -> str:
    official_splits = {split for dataset in DATASETS for split in dataset.splits}
    if value in {"", SAMPLE, *official_splits} or is_published(value):
        return value
    path = Path(value).expanduser().absolute()
    if key.endswith(("_split", "class_map")) and not path.is_file():  # a name, or in the root
        return value
    require_utf8(str(path))
    return str(path)


def _keep_resumed_defaults(options: Namespace, sources: Sources, resumed: SavedModel) -> list[str]:
    """Give a resumed run the defaults that it began with, since a release may change them.

    That covers each option of the network and the augmentation that the user states neither now
    nor when the run began. It returns a note that names those that differ, if any do.
    """
    stated = {*resumed.run.get("stated", ()), *sources.command_line.option_names()}
    for recipe in sources.recipes:
        if not recipe.built_in:  # a release may change those too
            stated.update(by_name(recipe.options))
    augment = resumed.config.get("data", {}).get("init_args", {}).get("augment")
    stored = {"model.init_args.network": resumed.spec.network, "data.init_args.augment": augment}
    kept = []
    for key, value in _leaves(stored):
        name, now = key.replace(".init_args", ""), options.get(key)
        # Only numbers, words and lists of them: a class would be imported.
        is_plain = isinstance(now, str | int | float | list | tuple) and "class_path" not in key
        if is_plain and name not in stated and plain(now) != value:
            options[key] = with_tuples(value)
            kept.append(name)
    return [f"The run keeps the values that it began with for {', '.join(kept)}."] if kept else []


def _leaves(config: Config, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yield each value of nested options with its key in the parser's namespace."""
    for key, value in config.items():
        if isinstance(value, dict):
            yield from _leaves(value, f"{prefix}{key}.")
        else:
            yield prefix + key, value


def _fill_unset_data_options(data: Namespace, command: str, saved: SavedModel) -> None:
    """Give the data modules for a user's own files the checkpoint's value of each unset option."""
    module, options = resolve_name(data.class_path), data.init_args
    if issubclass(module, training.FolderData):
        if not options.sensor:
            options.sensor = Namespace(**plain(saved.spec.sensor or FolderReader.sensor))
        space = saved.spec.label_spaces.get("seg")
        if options.classes is None and space and options.root:
            split = options.get("train_split" if command == "fit" else f"{command}_split")
            conventions = Conventions(**options.as_dict()["conventions"])
            reader = FolderReader(
                options.root, split or options.val_split, space, conventions, options.label_field
            )
            ignored, *ids = reader.likely_ids()
            options.classes = dict(zip(space.names[1:], plain(ids), strict=True))
            options.ignored = tuple(dict.fromkeys([*options.ignored, *ignored]))
    if issubclass(module, training.DriveData):
        inputs = saved.spec.inputs
        stored: Config = {"sweeps": inputs.sweeps, "min_distance": inputs.min_distance}
        if inputs.sweeps and options.sweeps != 0:
            stored["random_sweeps"] = inputs.random_sweeps
            stored["sweep_period"] = saved.spec.sweep_period
        for name, value in stored.items():
            if options[name] is None:
                options[name] = value
