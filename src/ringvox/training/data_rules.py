"""What each option of the data modules needs in order to take effect."""

from ringvox.option_rules import Needs, OnlyIn, Within
from ringvox.options import Config


def _augment(*names: str) -> list[str]:
    return [f"augment.{name}" for name in names]


def has_sweeps(options: Config) -> bool:
    """With nuScenes' voxels, there are some by default."""
    return bool(options["sweeps"]) or (options["sweeps"] is None and options["task"] != "seg")


_FOR_POINTS = _augment("scale", "laser_mix", "polar_mix", "sector", "paste_cars", "scene_mix")
_FOR_IMAGES = _augment("image_scale", "image_turn", "camera_dropout")
_FOR_VOXELS = [*_augment("backwards", "yaw", "slide", "sector_mix"), *_FOR_IMAGES]
_SWEEPS = "sweeps, which the option `sweeps` adds"

EVERY_MODULE = (
    OnlyIn(
        "fit",
        *("augment.*", "train_split", "batch_size", "device_batch_size", "epoch_size"),
        *("val_frames", "random_sweeps", "camera_mask"),
    ),
    # A training's are stored, as the defaults of its evaluations.
    OnlyIn("fit or test", "test_split"),
    OnlyIn("fit or predict", "predict_split"),
    Needs("the task 'seg'", lambda o: o["task"] != "occ", *_FOR_POINTS),
    Needs("the task 'occ'", lambda o: o["task"] != "seg", *_FOR_VOXELS),
    Needs(
        "the task 'joint'", lambda o: o["task"] == "joint", *_augment("points_only", "crop_to_grid")
    ),
    Needs("PolarMix, with polar_mix above 0", lambda o: o["augment.polar_mix"], "*.paste_cars"),
    Within("batch_size", "device_batch_size", "epoch_size", "val_frames", least=1),
    Within("num_workers", "min_distance", least=0),
    Within("augment.scale", least=0, below=1),
    Within("augment.backwards", "augment.gain", least=0, most=1),
)
WITHOUT_NUSCENES = (Needs("nuScenes", lambda _: False, "augment.backwards", *_FOR_IMAGES),)
OPTIONAL_SWEEPS = (
    Needs(_SWEEPS, lambda o: o["sweeps"], "random_sweeps", "sweep_period"),
    # Points that are to be labelled are never dropped.
    Needs(_SWEEPS, lambda o: o["sweeps"] or o["task"] == "occ", "min_distance"),
)
VOXELS = (Needs("occupancy", lambda o: o["task"] != "seg", "occupancy_root"),)
NUSCENES_VOXELS = (
    *VOXELS,
    Needs("occupancy", lambda o: o["task"] != "seg", "cameras", "ray_iou"),
    Needs(_SWEEPS, has_sweeps, "random_sweeps", "augment.backwards"),
    Needs(_SWEEPS, lambda o: has_sweeps(o) or o["task"] == "occ", "min_distance"),
    Needs(
        "cameras, which the option `cameras` names",
        lambda o: o["cameras"],
        *("image_size", "blank_images", *_FOR_IMAGES),
    ),
    Needs("commands that score", lambda o: o["command"] != "predict", "ray_iou"),
)
