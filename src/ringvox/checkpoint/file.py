"""Opens checkpoints safely. ringvox adds plain data to Lightning's, under the key "ringvox"."""

import pickle
import zipfile
from collections.abc import Collection, Mapping
from copy import deepcopy
from dataclasses import dataclass, replace
from functools import lru_cache
from pathlib import Path
from typing import Any

import torch
from jsonargparse import ArgumentError
from torch import Tensor, nn

from ringvox import models
from ringvox.checkpoint.published.downloads import MODELS, cached_model, is_published
from ringvox.checkpoint.spec import ModelSpec
from ringvox.checkpoint.trust import require_known
from ringvox.checkpoint.upgrade import upgrade
from ringvox.errors import DataError, explain_missing_module
from ringvox.io.files import cache_folder
from ringvox.models import Network
from ringvox.options import UNSTORED, Config, flatten
from ringvox.structures import LabelSpace
from ringvox.task_names import TaskName, choice_of

NETWORKS = [getattr(models, name) for name in models.__all__]

_IMPORT = "convert it with `ringvox import`."
_UNREADABLE = (RuntimeError, OSError, EOFError, ValueError, pickle.PickleError, zipfile.BadZipFile)


@dataclass(frozen=True)
class SavedModel:
    """The contents of a checkpoint file, upgraded to today's format."""

    path: Path
    spec: ModelSpec
    weights: dict[str, Tensor]  # the task's state dict; the network's keys start with `network.`
    step: int
    config: Config  # `model` without its network, and `data` if a data module of ours was used
    run: Config  # what `ringvox fit` needs to resume it; empty for any other Trainer's
    callbacks: dict[str, Any]  # each callback's state, by its key
    imported: bool  # from another toolbox, and not trained since

    def require_storable(self) -> None:
        """Refuse a checkpoint whose network had an argument that could not be stored."""
        options = flatten({"": self.spec.network})
        if unstored := [name[1:] for name in options if UNSTORED in str(options[name])]:
            raise DataError(
                f"{self.path} could not store its network's {unstored[0]}. Build the network, and "
                "give it to load_from_checkpoint as `network`."
            )

    def new_network(self, trusted: bool) -> Network:
        """Build the network with new weights. `trusted` lets it import a user's classes."""
        self.require_storable()
        if not trusted:
            require_known(self.path, self.spec.network, NETWORKS)
        try:
            return self.spec.build()
        except ArgumentError as error:
            cause = str(error).splitlines()[-1].strip(" -")
            name = self.spec.network["class_path"]
            advice = explain_missing_module(error) or f"{cause}. Use {name} as it was in training."
            raise DataError(f"The network of {self.path} cannot be built. {advice}") from None

    def part(self, task: TaskName) -> "SavedModel":
        """Extract one task's network from a joint checkpoint. Any other is returned as it is."""
        options = self.spec.network.get("init_args", {})
        prefix = f"network.{task}."
        if len(self.spec.label_spaces) == 1 or task not in options:
            return self
        own = {n: w for n, w in self.weights.items() if n.startswith(prefix)}
        spaces = {task: self.spec.label_spaces[task]}
        return replace(
            self,
            spec=replace(self.spec, network=options[task], label_spaces=spaces),
            weights={f"network.{name.removeprefix(prefix)}": w for name, w in own.items()},
        )

    def require_tasks(self, tasks: Collection[TaskName]) -> None:
        """Refuse a checkpoint that was not trained for exactly these tasks."""
        if self.spec.label_spaces.keys() != set(tasks):
            raise DataError(
                f"{self.path} is for the task '{choice_of(self.spec.label_spaces)}', not "
                f"'{choice_of(tasks)}'. Give a checkpoint and a recipe of the same task."
            )

    def require_classes(self, label_spaces: Mapping[TaskName, LabelSpace]) -> None:
        """Refuse a checkpoint that was trained on other classes or another grid."""
        self.require_tasks(label_spaces)
        for task, space in label_spaces.items():
            if not space.predicts_like(self.spec.label_spaces[task]):
                raise DataError(
                    f"{self.path} was trained on other classes, or another grid, than "
                    f"{space.benchmark}'s. Use it with the dataset that it was trained for; or "
                    "to score points on the classes that both have, give --data.class_map."
                )

    def load_into(
        self, module: nn.Module, prefix: str = "", reinitialised: tuple[str, ...] = ()
    ) -> None:
        """Load all the weights under `prefix` into `module`, or none if any does not fit.

        For a warm start, the module keeps its own weights whose names start with one of
        `reinitialised`, and a network may adapt the others to its shape.
        """
        own = module.state_dict()
        saved = {n.removeprefix(prefix): w for n, w in self.weights.items() if n.startswith(prefix)}
        saved |= {name: weight for name, weight in own.items() if name.startswith(reinitialised)}
        if reinitialised and isinstance(module, Network):
            saved = dict(module.adapt_state_dict(saved))
        ours = {name: weight.shape for name, weight in own.items()}
        theirs = {name: weight.shape for name, weight in saved.items()}
        if different := sorted(name for name, _ in ours.items() ^ theirs.items()):
            name = min(different, key=lambda name: (name not in saved, name not in own))
            raise DataError(
                f"{self.path} does not fit this model: {name} differs. "
                "Leave the network's sizes as they were in training. If a subclass of yours relies "
                "on a default that a release has changed, CHANGELOG.md has the old value."
            )
        module.load_state_dict(saved)


def read_checkpoint(path: str | Path, trusted: bool = False) -> SavedModel:
    """Open a checkpoint in today's format, without running code from it.

    Its tensors are memory-mapped. `path` may be a published model's name.
    """
    path = cached_model(str(path)) if is_published(path) else Path(path).expanduser()
    if not path.is_file():
        raise DataError(
            f"{path} is not a file. Give a run's checkpoints/last.ckpt or best.ckpt, or one of: "
            f"{', '.join(MODELS)}."
        )
    state = path.stat()
    contents = _read(path, (state.st_dev, state.st_ino, state.st_size, state.st_ctime_ns))
    try:
        contents = contents | {"ringvox": deepcopy(contents["ringvox"])}  # the cache keeps its own
        upgrade(contents, path, trusted)
        ours = contents["ringvox"]
        return SavedModel(
            path=path,
            spec=ModelSpec.from_plain(ours["model"]),
            weights=contents["state_dict"],
            step=contents["global_step"],
            config=ours["config"],
            run=ours.get("run") or {},
            callbacks=contents.get("callbacks", {}),
            imported="imported" in ours,
        )
    except (LookupError, TypeError, AttributeError):
        raise DataError(
            f"{path} is not a ringvox checkpoint. If it is another toolbox's, {_IMPORT}"
        ) from None


@lru_cache(maxsize=1)
def _read(path: Path, stamp: tuple[int, ...]) -> dict[str, Any]:
    """Load the file once its checksums hold. `stamp` renews the cache when the file changes."""
    try:
        with zipfile.ZipFile(path) as archive:
            if archive.testzip():  # torch reads past a wrong checksum
                raise zipfile.BadZipFile
        return torch.load(path, map_location="cpu", weights_only=True, mmap=True)
    except _UNREADABLE:
        if path.parent == cache_folder() / "models":
            raise DataError(f"{path} is damaged. Delete it, and it is downloaded again.") from None
        raise DataError(
            f"{path} is damaged, or is not a checkpoint of tensors and plain data. Copy it again; "
            f"or if it is another toolbox's, {_IMPORT}"
        ) from None
