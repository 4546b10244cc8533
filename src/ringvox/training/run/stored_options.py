"""The options that a checkpoint lends to a command."""

from ringvox import training
from ringvox.checkpoint.file import NETWORKS, Checkpoint
from ringvox.checkpoint.trust import require_known
from ringvox.options import Config, option_types, plain, with_args
from ringvox.sensors import Conventions
from ringvox.training.optimiser import TORCH_CLASSES

OWN_CLASSES = [*NETWORKS, *(getattr(training, name) for name in training.__all__)]
TASKS = {case.task: case for case in (training.SegmentationTask, training.OccupancyTask)}


def as_trained(saved: Checkpoint, fitting: bool, trusted: bool) -> Config:
    """Its `model` and `data`. Only training needs the optimiser."""
    model = with_args(saved.config["model"], without=[] if fitting else ["optimiser"])
    if model["class_path"].startswith("__main__.") or "<locals>" in model["class_path"]:
        # No other program can import it, so the case that it was made from stands in.
        case = TASKS[next(iter(saved.spec.label_spaces))]
        own = model["init_args"].keys() - option_types(case).keys()
        model = with_args(model | {"class_path": plain(case)["class_path"]}, without=own)
    config = saved.config | {"model": with_args(model, network=saved.spec.network)}
    return _vetted(saved, config, trusted)


def inherited(saved: Checkpoint, trusted: bool) -> Config:
    """What a new run keeps of it: the network, and the conventions of a user's sensor."""
    case = TASKS[next(iter(saved.spec.label_spaces))]
    config = {"model": with_args(plain(case), network=saved.spec.network)}
    if (conventions := saved.spec.conventions) != Conventions():
        config["data"] = with_args(plain(training.FolderData), conventions=plain(conventions))
    return _vetted(saved, config, trusted)


def _vetted(saved: Checkpoint, config: Config, trusted: bool) -> Config:
    saved.require_storable()
    for part in [] if trusted else config.values():
        require_known(saved.path, part, [*OWN_CLASSES, *TORCH_CLASSES])
    return config
