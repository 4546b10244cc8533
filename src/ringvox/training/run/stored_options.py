"""The options that a checkpoint lends to a command."""

import json
from collections.abc import Mapping

from ringvox import training
from ringvox.checkpoint.file import NETWORKS, Checkpoint
from ringvox.checkpoint.trust import require_known
from ringvox.checkpoint.upgrade import KEPT_ON_RESUMING
from ringvox.datasets.own.reader import FolderReader
from ringvox.options import Config, flatten, free_options, option_types, plain, with_args
from ringvox.sensors import Conventions, Inputs
from ringvox.task_names import TaskChoice, TaskName, choice_of, tasks_of
from ringvox.training.optimiser import TORCH_CLASSES

OWN_CLASSES = [*NETWORKS, *(getattr(training, name) for name in training.__all__)]
TASKS = {
    case.task: case
    for case in (training.SegmentationTask, training.OccupancyTask, training.JointTask)
}


def as_trained(saved: Checkpoint, fitting: bool, trusted: bool) -> Config:
    """Its `model` and `data`. Only training needs the optimiser."""
    model = with_args(saved.config["model"], without=[] if fitting else ["optimiser"])
    if model["class_path"].startswith("__main__.") or "<locals>" in model["class_path"]:
        # No other program can import it, so the case that it was made from stands in.
        case = TASKS[choice_of(saved.spec.label_spaces)]
        own = model["init_args"].keys() - option_types(case).keys()
        model = with_args(model | {"class_path": plain(case)["class_path"]}, without=own)
    config = saved.config | {"model": with_args(model, network=saved.spec.network)}
    return _vetted(saved, _data_by_benchmark(saved) | config, trusted)


def task_asked(asked: Config) -> TaskChoice | None:
    """By the model's class, if that is one of the named cases."""
    name = str(asked.get("model.class_path")).rpartition(".")[2]
    return next((task for task, case in TASKS.items() if case.__name__ == name), None)


def unchangeable(saved: Checkpoint, stored: Config, asked: Config) -> Config:
    """The part of `stored` that is the model, to lay over recipes with the `asked` options."""
    if task := task_asked(asked):
        saved.require_tasks(tasks_of(task))
    inputs = _inputs(saved, also=[name.removeprefix("data.") for name in asked])
    model = with_args(stored["model"], without=free_options(training.SegmentationTask))
    return {"model": model} | ({"data": {"init_args": inputs}} if inputs else {})


def overruled(stored: Config, asked: Config) -> str:
    """The names of the stored options for which the recipes have another value."""
    names = (name for name, value in flatten(stored).items() if asked.get(name, value) != value)
    return ", ".join(name for name in names if not name.endswith("class_path"))


def inherited(saved: Checkpoint, trusted: bool) -> Config:
    """What a new run keeps of it: the network, and the conventions of a user's sensor."""
    case = TASKS[choice_of(saved.spec.label_spaces)]
    network = with_args(
        saved.spec.network, without=["variant"] * saved.imported
    )  # so it gains RAPiD
    config = {"model": with_args(plain(case), network=network)}
    if (conventions := saved.spec.conventions) != Conventions() and case.task == "seg":
        config["data"] = with_args(plain(training.FolderData), conventions=plain(conventions))
    return _vetted(saved, config, trusted)


def inherited_parts(parts: Mapping[TaskName, Checkpoint], trusted: bool, resuming: bool) -> Config:
    """A joint run's networks, to lay over its recipe's. The recipe still says whether a network
    gains RAPiD or the time lag, and whether C-RAPiD-Seg gives only its R."""
    networks: Config = {}
    for task, saved in parts.items():
        network = _vetted(saved, {"network": saved.spec.network}, trusted)["network"]
        options = network.get("init_args", {})
        left_open = ["variant"] * (saved.imported or options.get("variant") == "class")
        left_open += ["time_lag"] * (not options.get("time_lag"))
        networks[task] = with_args(network, without=[] if resuming else left_open)
    return {"model": {"init_args": {"network": {"init_args": networks}}}}


def kept_on_resuming(saved: Checkpoint, asked: Config) -> list[str]:
    """As words of a command line: the run's values of options whose defaults have changed."""
    stored = flatten(saved.config | {"model": {"network": saved.spec.network}})
    names = KEPT_ON_RESUMING.get(str(asked.get("model.class_path")).rpartition(".")[2], ())
    return [
        f"--{n}={json.dumps(stored[n])}".replace('"', "")
        for n in names
        if n in stored.keys() - asked
    ]


def for_other_scans(stored: Config) -> Config:
    """Other scans may have ringvox's predictions under the name that the training labels had."""
    field = stored.get("data", {}).get("init_args", {}).get("label_field") or ""
    ours = field.replace("ringvox_", "") == "label"
    return stored | {"data": with_args(stored["data"], label_field=None)} if ours else stored


def kept_for_own_scans(saved: Checkpoint, data: Config, split: str) -> Config:
    """The checkpoint's sensor and classes, for those of FolderData's options that are not set."""
    kept = {"sensor": plain(saved.spec.sensor or FolderReader.sensor)} if not data["sensor"] else {}
    if data["classes"] is None and "seg" in saved.spec.label_spaces and data["root"]:
        space, conventions = saved.spec.label_spaces["seg"], Conventions(**data["conventions"])
        reader = FolderReader(data["root"], split, space, conventions, data["label_field"])
        ignored, *ids = reader.likely_ids()
        kept["classes"] = dict(zip(space.names[1:], plain(ids), strict=True))
        kept["ignored"] = tuple(dict.fromkeys([*data["ignored"], *ignored]))
    return kept


def kept_for_own_drives(saved: Checkpoint, data: Config) -> Config:
    """The checkpoint's inputs, for those of DriveData's options that are not set."""
    inputs = saved.spec.inputs
    kept: Config = {"sweeps": inputs.sweeps, "min_distance": inputs.min_distance}
    if inputs.sweeps and data["sweeps"] != 0:
        kept |= {"random_sweeps": inputs.random_sweeps, "sweep_period": saved.spec.sweep_period}
    return {name: value for name, value in kept.items() if data[name] is None}


def _data_by_benchmark(saved: Checkpoint) -> Config:
    """For a model that was trained with other loaders."""
    spaces = saved.spec.label_spaces
    occupancy = training.OpenOccupancyData, training.Occ3DData, training.SurroundOccData
    for data in (training.SemanticKittiData, training.NuScenesData, *occupancy):
        if all(t in data.readers and data.readers[t].label_space == spaces[t] for t in spaces):
            sweeps = ["sweeps"] * (data in occupancy)
            return {"data": with_args(plain(data), **_inputs(saved, also=sweeps))}
    return {}


def _inputs(saved: Checkpoint, also: list[str]) -> Config:
    """Not every data module takes them, so only those that are set, or are named."""
    inputs, unset = plain(saved.spec.inputs), plain(Inputs())
    return {name: value for name, value in inputs.items() if value != unset[name] or name in also}


def _vetted(saved: Checkpoint, config: Config, trusted: bool) -> Config:
    saved.require_storable()
    for part in [] if trusted else config.values():
        require_known(saved.path, part, [*OWN_CLASSES, *TORCH_CLASSES])
    return config
