"""Upgrades what earlier releases stored to today's format. No other file knows an older one."""

import re
import sys
from contextlib import suppress
from copy import deepcopy
from importlib import import_module
from typing import Any

from ringvox.datasets import READERS, SemanticKittiReader
from ringvox.datasets.label_spaces import label_space_of
from ringvox.errors import DataError
from ringvox.options import Config, plain, with_args
from ringvox.structures import LabelSpace

FORMAT = 5

# The values that format 1 meant by the options that it lacks. They stay when a default changes.
_FORMAT_1_NETWORKS = {
    "RapidSeg": {"voxel_offset": 0.0, "interpolate": False},
    "PVP": {
        "cells": "polar", "refine": True, "occupied_threshold": "argmax", "return_spreads": [],
        "camera": {
            "backbone": "none", "weights": "pretrained", "backbone_rate": 0.1, "neck_width": 128,
            "depth_width": 256, "checkpointing": False,
        },
    },
}  # fmt: skip
_FORMAT_1_INPUTS = {
    "sweeps": 0, "min_distance": 0.0, "cameras": [], "image_size": [896, 1600],
    "blank_images": False,
}  # fmt: skip
_FORMAT_1_AUGMENTATIONS = {
    "seg": {"scale": 0.05, "gain": 0.0, "laser_mix": 0.5, "polar_mix": 0.5, "sector": 360.0},
    "occ": {"backwards": 0.0, "image_scale": 0.1, "image_turn": 5.4, "camera_dropout": 0.0},
}
_FORMAT_1_BENCHMARKS = {
    "SemanticKittiData": {"seg": "semantickitti", "occ": "semantickitti-completion"},
    "NuScenesData": {"seg": "nuscenes"},
    "OpenOccupancyData": {"seg": "nuscenes", "occ": "openoccupancy"},
}

# The options that each later format added, with the values that earlier formats meant.
_ADDED: dict[int, dict[str, Config]] = {
    3: {
        "PVP": {
            "point_widths": [], "point_pooling": "mean", "downsampling": "padded", "drop_path": 0.0,
            "block_size": 4, "additions": True, "fine_features": True, "returns_around": True,
            "line_of_travel": True,
        },
        "augment": {"yaw": 0.0, "slide": 0.0, "sector_mix": 0.0},
    },
    4: {"RapidSeg": {"time_lag": False}, "augment": {"points_only": 0.0, "crop_to_grid": False}},
    5: {"PVP": {"shortcut": "after_relu", "upsampling": "nearest"}, "augment": {}},
}  # fmt: skip
# A user's subclass that records these options hands them on to that network.
_TELLTALE_OPTIONS = {
    "PVP": {"polar_shape", "return_spreads"},
    "RapidSeg": {"predict_with_ring", "unet"},
}


def upgrade(checkpoint: dict[str, Any], source: object, trusted: bool = False) -> None:
    """Upgrade a checkpoint in place. `trusted` lets it import a user's data module for its grid."""
    if (number := _require_known_format(checkpoint["ringvox"]["format"], source)) < 2:
        _checkpoint_to_2(checkpoint, source, trusted)
    ours = checkpoint["ringvox"] = _with_public_paths(checkpoint["ringvox"])
    for later in (each for each in _ADDED if each > number):
        ours["model"]["network"] = _network_to(later, ours["model"]["network"])
        ours |= {"config": _options_to(later, ours["config"]), "format": later}


def upgrade_config(config: Config, source: object) -> Config:
    """Upgrade a run's config.yaml. A recipe that no run saved is left as it is."""
    saved = {"weights_only", "seed_everything", "trainer", "model", "data"} <= config.keys()
    if (number := _require_known_format(config.get("format", 1 if saved else FORMAT), source)) < 2:
        dropped = ("weights_only", "verbose", "return_predictions")
        config = _options_to_2({name: v for name, v in config.items() if name not in dropped})
    return _with_added_options(config, number)


def upgrade_predictions(record: Config, source: object) -> Config:
    """Upgrade the contents of a predictions.json."""
    if (number := _require_known_format(record.get("format", 1), source)) < 2:
        given = {name: value for name, value in record["data"].items() if value is not None}
        data = {"init_args": {"occupancy_root": None} | given}
        config = _options_to_2({"model": record["model"], "data": data})
        del config["model"]["init_args"]["optimiser"]
        inputs = _inputs(config["data"]) | {"root": given["root"]}
        record = {"sha256": record["sha256"], "model": config["model"], "data": inputs}
    if number < 3:
        record = record | {"data": record["data"] | {"random_sweeps": False}}
    return _with_added_options(record, number)


def _with_public_paths(value: Any) -> Any:
    """Replace each `ringvox.training.data.X` by `ringvox.training.X`, and likewise for models.

    Up to 0.3.0, a stock Trainer's checkpoint named the file that defined each class.
    """
    if not isinstance(value, dict):
        return value
    value = {key: _with_public_paths(part) for key, part in value.items()}
    if isinstance(path := value.get("class_path"), str):
        value["class_path"] = re.sub(r"^(ringvox\.(?:models|training))\..+(\.\w+)$", r"\1\2", path)
    return value


def _require_known_format(number: int, source: object) -> int:
    if number not in range(1, FORMAT + 1):
        raise DataError(f"{source} has a newer format than this ringvox reads. Upgrade ringvox.")
    return number


def _with_added_options(config: Config, number: int) -> Config:
    """Add to a config of format `number` the options of every later format."""
    for later in (each for each in _ADDED if each > number):
        config = _options_to(later, config) | {"format": later}
    return config


def _network_to(number: int, network: Config) -> Config:
    """Add to a network's config the options that format `number` introduced."""
    options = network.get("init_args", {})
    for name, own in _TELLTALE_OPTIONS.items():
        if _own_class_name(network) == name or own <= options.keys():
            options = _ADDED[number].get(name, {}) | options
            return with_args(network, **_network_to_5(name, options) if number == 5 else options)
    parts = [task for task in ("seg", "occ") if "class_path" in _as_dict(options.get(task))]
    if parts:  # a joint network's
        return with_args(network, **{task: _network_to(number, options[task]) for task in parts})
    return network


def _network_to_5(name: str, options: Config) -> Config:
    """Add the options of format 5 that depend on others, or that are nested."""
    if name == "PVP":  # one option had set both backbones' stacking
        return {"dense_stacking": options.get("stacking", "serial")} | options
    if "autoencoder" in options:
        return options | {"autoencoder": options["autoencoder"] | {"weight": 1.0}}
    return options


def _as_dict(value: Any) -> Config:
    return value if isinstance(value, dict) else {}


def _options_to(number: int, config: Config) -> Config:
    """Add to a run's `model` and `data` the options that format `number` introduced."""
    config = deepcopy(config)
    model, data = (config.get(part, {}).get("init_args", {}) for part in ("model", "data"))
    if "network" in model:
        model["network"] = _network_to(number, model["network"])
    if "augment" in data:
        data["augment"] |= _ADDED[number]["augment"]
    return config


def _checkpoint_to_2(checkpoint: dict[str, Any], source: object, trusted: bool) -> None:
    """Rewrite a checkpoint of format 1 in place, with a `ModelSpec` and today's weight names."""
    old = checkpoint["ringvox"]
    config = _options_to_2(old["config"])
    network = config["model"]["init_args"].pop("network")
    data = config["data"]["init_args"]
    label_space = _label_space(old, source, trusted)
    seed = {"seed_everything": old["seed"]} if "seed" in old else {}
    spec = {
        "network": network,
        "label_spaces": {old["task"]: label_space},
        "sensor": old["sensor"],
        "inputs": _inputs(config["data"]),
        "conventions": data.get("conventions", {}) if _own_class_name(config["data"]) else {},
    }
    run = {"options": {"trainer": old["length"]} | seed, "frames": old.get("frames", {})}
    for key in checkpoint.keys() & {"state_dict", "current_model_state"}:
        checkpoint[key] = _rename_unet_weights(checkpoint[key])
    if current := checkpoint.get("current_model_state"):  # weight averaging had averaged it
        checkpoint["state_dict"]["network.stage_index"] = current["network.stage_index"]
    checkpoint["ringvox"] = {
        "format": 2,
        "version": old["version"],
        "model": plain(spec),
        "config": config,
        "run": run | {"wandb_id": old.get("wandb_id")},
    }


def _own_class_name(config: Config) -> str | None:
    """Give the name of the class that a config names, or None if it is not ringvox's."""
    package, _, name = config["class_path"].rpartition(".")
    return name if package.startswith("ringvox.") else None


def _options_to_2(config: Config) -> Config:
    """Add the options that format 1 lacked, and drop those that it recorded but ignored."""
    config = deepcopy(config)
    model, data = config["model"]["init_args"], config["data"]["init_args"]
    name = _own_class_name(model["network"])
    network = model["network"].setdefault("init_args", {})
    name = "RapidSeg" if _TELLTALE_OPTIONS["RapidSeg"] <= network.keys() else name
    network |= _FORMAT_1_NETWORKS.get(str(name), {}) | network
    if "unet" in network:
        network["unet"] |= {"head_strides": None, "trim_edges": False}
    segmenting = "tta" in model
    if "augment" in data:
        unused = _FORMAT_1_AUGMENTATIONS["occ" if segmenting else "seg"]
        added = {"paste_cars": not segmenting, "scene_mix": 0.0}  # occupancy has no use for them
        data["augment"] = _FORMAT_1_AUGMENTATIONS["occ"] | data["augment"] | unused | added
    if {"classes", "conventions"} <= data.keys():  # FolderData and its subclasses
        data["sensor"] = plain(SemanticKittiReader.sensor)
        conventions = data["conventions"]
        conventions["origin"] = conventions["origin"] if any(conventions["origin"]) else None
    if "optimiser" in model:
        model["optimiser"] |= {
            "scheduler": None,
            "per_epoch": False,
            "groups": [],
            "moving_average": 0.0,
        }
    if segmenting and "occupancy_root" in data:  # our data modules and their subclasses
        del data["occupancy_root"]
        if "min_distance" in data:
            for option in _FORMAT_1_INPUTS:
                data.pop(option, None)
    if name == "PVP" and network["camera"]["backbone"].lower() == "none" and "cameras" in data:
        data["cameras"] = []
    return config


def _inputs(data: Config) -> Config:
    """Gather a format 1 data module's options into the fields of `Inputs`."""
    given = data["init_args"] if "min_distance" in data["init_args"] else {}
    return {name: given.get(name, value) for name, value in _FORMAT_1_INPUTS.items()}


def _label_space(old: Config, source: object, trusted: bool) -> LabelSpace:
    """Recover the whole label space from the data module, since format 1 kept only the names."""
    task, data, names = old["task"], old["config"]["data"], old["classes"]
    if benchmarks := _FORMAT_1_BENCHMARKS.get(str(_own_class_name(data))):
        return READERS[benchmarks[task]].label_space
    options = data["init_args"]
    if task == "seg" and {"classes", "ignored"} <= options.keys():
        return label_space_of(options["classes"], options["ignored"])
    module, _, name = data["class_path"].rpartition(".")
    with suppress(ImportError, LookupError, AttributeError):
        owner = getattr(import_module(module) if trusted else sys.modules[module], name)
        if list(owner.readers[task].label_space.names) == names:
            return owner.readers[task].label_space
    if task == "seg":
        alike = (r.label_space for r in READERS.values() if list(r.label_space.names) == names)
        return next(alike, None) or label_space_of(names[1:], [0])
    raise DataError(
        f"{source} takes its grid from {data['class_path']}, which is not one of ringvox's "
        "classes. Put it on PYTHONPATH and add --trust_checkpoint, or trust=True to `ringvox.load`."
    )


def _rename_unet_weights(weights: dict[str, Any]) -> dict[str, Any]:
    """Rename format 1's U-Net weights to those of a backbone and a head with a layer a stride."""
    stages = {found[1] for name in weights if (found := re.search(r"r\.unet\.up\.(\d+)", name))}
    strides = {"bottleneck": 2 ** len(stages), "middle": 2 ** len(stages) // 4, "last": 1}

    def part(found: re.Match[str]) -> str:
        return (
            f"_segmenter.head.layers.{strides[found[1]]}." if found[1] else "_segmenter.backbone."
        )

    pattern = re.compile(r"_segmenter\.unet\.(?:(\w+)_head\.)?")
    return {pattern.sub(part, name): weight for name, weight in weights.items()}
