"""The data modules for the built-in benchmarks, and for a user's own scans and drives."""

import inspect
from collections.abc import Collection
from pathlib import Path
from typing import Any, ClassVar, cast

from ringvox.datasets import (
    READERS,
    NuScenesReader,
    Occ3DReader,
    OpenOccupancyReader,
    Reader,
    SemanticKittiCompletionReader,
    SemanticKittiReader,
    SurroundOccReader,
    dataset_of,
)
from ringvox.datasets.label_spaces import label_space_of
from ringvox.datasets.own.densified import DensifiedReader, read_index
from ringvox.datasets.own.reader import FolderReader
from ringvox.datasets.reader import existing_folder
from ringvox.errors import ConfigError, DataError
from ringvox.option_rules import Needs, Within
from ringvox.options import Config, Free
from ringvox.sensors import Conventions, Sensor
from ringvox.structures import Oddity
from ringvox.task_names import TaskName
from ringvox.training.lidar_data import IMAGE_AUGMENTATION, LidarData, Root


def has_sweeps(options: Config) -> bool:
    """Say whether a data module's options give it sweeps; on nuScenes, occupancy has by default."""
    if options["sweeps"] is None:
        return options["task"] != "seg"
    return bool(options["sweeps"])


_SWEEPS = "sweeps, which the option `sweeps` adds"
_NOT_NUSCENES = Needs("nuScenes", lambda _: False, "augment.backwards", *IMAGE_AUGMENTATION)
_OCCUPANCY_ONLY = Needs(
    "occupancy", lambda options: options["task"] != "seg", "occupancy_root", "cameras", "ray_iou"
)
_SWEEP_RULES = (
    Needs(_SWEEPS, lambda options: options["sweeps"], "random_sweeps", "sweep_period"),
    # Without sweeps, `min_distance` drops only points that are not to be labelled: occupancy's.
    Needs(_SWEEPS, lambda options: options["sweeps"] or options["task"] == "occ", "min_distance"),
)


class BenchmarkData(LidarData):
    """Any benchmark of a dataset in `ringvox.datasets.DATASETS`, chosen by name.

    A new dataset is trained on through this module, and so needs none of its own.

    Args:
        benchmark: The benchmark's name, as `ringvox score` takes it. The other task's labels come
            from the same dataset's first benchmark for that task.
        occupancy_root: The folder of the occupancy labels, if they are not in their usual place.
        sweeps: How many earlier scans are added to the key frame. By default the reader decides.
        random_sweeps: Give half of the training frames fewer sweeps, down to none, so that the
            model serves any number.
    """

    option_rules = (*_SWEEP_RULES, _OCCUPANCY_ONLY)

    def __init__(
        self,
        root: Root = None,
        *,
        benchmark: str,
        occupancy_root: Root = None,
        sweeps: int | None = None,
        random_sweeps: bool = False,
        **options: Any,
    ) -> None:
        if benchmark not in READERS:
            raise ConfigError(f"There is no benchmark {benchmark}. Give {' or '.join(READERS)}.")
        dataset = dataset_of(READERS[benchmark])
        assert dataset is not None
        readers: dict[TaskName, type[Reader]] = {}
        for reader_class in (READERS[benchmark], *dataset.readers):
            readers.setdefault(reader_class.label_space.task, reader_class)
        self.readers = readers  # type: ignore[misc]
        super().__init__(root, **options)
        if occupancy_root and "occ" in self.tasks:
            self.reader_options["occupancy_root"] = occupancy_root
        if sweeps is not None:
            self.reader_options |= {"sweeps": sweeps, "random_sweeps": random_sweeps}
        try:
            inspect.signature(readers[self.tasks[-1]]).bind(root, "val", **self.reader_options)
        except TypeError as error:
            raise ConfigError(f"The reader of {benchmark} {error}. Leave it out.") from None


class SemanticKittiData(LidarData):
    """SemanticKITTI's scans, with their point labels, their scene-completion voxels, or both.

    Args:
        occupancy_root: The folder of the voxels' `sequences/`. By default the root.
        sweeps: How many earlier scans are added to the key frame.
        random_sweeps: Give half of the training frames fewer sweeps, down to none, so that the
            model serves any number.
    """

    readers: ClassVar = {"seg": SemanticKittiReader, "occ": SemanticKittiCompletionReader}
    option_rules = (_NOT_NUSCENES, *_SWEEP_RULES, _OCCUPANCY_ONLY)

    def __init__(
        self,
        root: Root = None,
        *,
        occupancy_root: Root = None,
        sweeps: int = 0,
        random_sweeps: bool = False,
        **options: Any,
    ) -> None:
        super().__init__(root, **options)
        if occupancy_root and "occ" in self.tasks:
            self.reader_options["occupancy_root"] = occupancy_root
        if sweeps:
            self.reader_options |= {"sweeps": sweeps, "random_sweeps": random_sweeps}


class NuScenesData(LidarData):
    """nuScenes' key frames and their lidarseg labels.

    Args:
        sweeps: How many earlier scans are added to the key frame, as unlabelled context.
        min_distance: Drop the sweeps' points within this many metres of their sensor in x and y.
        random_sweeps: Give half of the training frames fewer sweeps, down to none, so that the
            model serves any number.
    """

    readers: ClassVar = {"seg": NuScenesReader}
    option_rules = _SWEEP_RULES

    def __init__(
        self,
        root: Root = None,
        *,
        sweeps: int = 0,
        min_distance: float = 0.0,
        random_sweeps: bool = False,
        **options: Any,
    ) -> None:
        super().__init__(root, **options)
        if sweeps:
            self.reader_options = {
                "sweeps": sweeps,
                "min_distance": min_distance,
                "random_sweeps": random_sweeps,
            }


class OpenOccupancyData(LidarData):
    """nuScenes with sweeps, and OpenOccupancy's labels, lidarseg's, or both.

    Args:
        occupancy_root: The label folder. By default the benchmark's own, beside or in the root.
        sweeps: How many earlier scans are added to the key frame; by default 10, or for
            segmentation alone, none.
        min_distance: Drop points this near their sensor in both x and y, except those that are to
            be labelled. The benchmark's baselines keep all; the devkit's default is 1 m.
        cameras: The cameras to read, such as CAM_FRONT.
        image_size: Height and width. Images are scaled to the width, and cut at the top.
        blank_images: Replace the images by black ones, to measure what they add.
        random_sweeps: Give half of the training frames fewer sweeps, down to none, so that the
            model serves any number. The recipes switch it on.
        ray_iou: Score RayIoU too. By default only Occ3D does.
    """

    readers: ClassVar = {"occ": OpenOccupancyReader, "seg": NuScenesReader}
    option_rules = (
        _OCCUPANCY_ONLY,
        Needs(_SWEEPS, has_sweeps, "random_sweeps", "augment.backwards"),
        Needs(_SWEEPS, lambda o: has_sweeps(o) or o["task"] == "occ", "min_distance"),
        Needs(
            "cameras, which the option `cameras` names",
            lambda options: options["cameras"],
            *("image_size", "blank_images", *IMAGE_AUGMENTATION),
        ),
        Needs("commands that score", lambda options: options["command"] != "predict", "ray_iou"),
    )

    def __init__(
        self,
        root: Root = None,
        *,
        occupancy_root: Root = None,
        sweeps: int | None = None,
        min_distance: float = 0.0,
        cameras: tuple[str, ...] = (),
        image_size: tuple[int, int] = (896, 1600),
        blank_images: bool = False,
        random_sweeps: bool = False,
        ray_iou: Free[bool | None] = None,
        **options: Any,
    ) -> None:
        super().__init__(root, **options)
        given: Config = {}
        if sweeps or "occ" in self.tasks:
            given |= {
                "sweeps": sweeps,
                "min_distance": min_distance,
                "random_sweeps": random_sweeps,
            }
        if "occ" in self.tasks:
            given |= {
                "occupancy_root": occupancy_root,
                "cameras": tuple(cameras),
                "image_size": tuple(image_size),
                "blank_images": blank_images,
                "ray_iou": ray_iou,
            }
        self.reader_options = {name: value for name, value in given.items() if value is not None}


class SurroundOccData(OpenOccupancyData):
    """nuScenes with sweeps, and SurroundOcc's labels, lidarseg's, or both."""

    readers: ClassVar = {"occ": SurroundOccReader, "seg": NuScenesReader}


class Occ3DData(OpenOccupancyData):
    """nuScenes with sweeps, and Occ3D's labels, lidarseg's, or both.

    For occupancy, the points and cameras are in the vehicle's frame.

    Args:
        camera_mask: Train only on the voxels that the cameras see, which are those that mIoU
            scores. Training on all of them suits RayIoU better. It never changes the scoring.
    """

    readers: ClassVar = {"occ": Occ3DReader, "seg": NuScenesReader}

    def __init__(self, root: Root = None, *, camera_mask: bool = True, **options: Any) -> None:
        super().__init__(root, **options)
        if not camera_mask and "occ" in self.tasks:
            self.reader_options["camera_mask"] = False


class FolderData(LidarData):
    """Your own labelled scans, in the root's `train/` and `val/`.

    Args:
        classes: Names, for the ids 1, 2, ... in the files; or each name with a list of its ids.
            The command line takes the checkpoint's, if none are given.
        ignored: The ids that are neither trained on nor scored, unless a class has them.
        label_field: The field that holds the ids, if it is not `label` or `classification`.
        conventions: Your sensor's axes, units and height. The checkpoint keeps them.
        sensor: The frame that scans are brought into. The command line takes the checkpoint's;
            without one it is SemanticKITTI's.
    """

    readers: ClassVar = {"seg": FolderReader}

    def __init__(
        self,
        root: Root = None,
        *,
        classes: list[str] | dict[str, list[int]] | None = None,
        ignored: tuple[int, ...] = (0,),
        label_field: str | None = None,
        conventions: Conventions = Conventions(),
        sensor: Sensor | None = None,
        **options: Any,
    ) -> None:
        super().__init__(root, **options)
        if classes is None:
            self._require_root()
            raise ConfigError(
                'Name the classes, as in --data.classes "[ground, car]"; or keep those of a '
                "checkpoint, with --init_from."
            )
        self.label_space = label_space_of(classes, ignored)
        self.sensor = sensor or self.sensor
        self.reader_options = {
            "label_space": self.label_space,
            "conventions": conventions,
            "label_field": label_field,
            "sensor": self.sensor,
        }

    def check(
        self, command: str, ranks: int = 1, new_classes: bool = False, checked: Collection[str] = ()
    ) -> list[Oddity]:
        """Also read every scan, since the folder is small and new, and print what is inferred."""
        oddities = super().check(command, ranks, checked=checked)
        conventions = self.reader(command).conventions
        space = self.label_space
        height = self.sensor.height if conventions.height is None else conventions.height
        print(
            f"Scans are taken to be in {conventions.units}, with {conventions.up} up and "
            f"{conventions.forward or self.sensor.forward} ahead, from {height:g} m above the road."
        )
        ids = (f"{n} {list(each)}" for n, each in zip(space.names, space.raw_ids, strict=True))
        print(f"Ids in the files: {', '.join(ids)}.")
        inferred: dict[str, Path] = {}
        for name in ("fit", "monitor") if command == "fit" else (command,):
            if name in checked or name == "predict":
                continue
            found, absent, odd = cast(FolderReader, self.reader(name)).survey()
            oddities += odd
            inferred = found | inferred
            if name == "fit" and absent:
                self._report_absent(absent, new_classes)
        for notes, first in inferred.items():
            print(f"{first}, and those like it: {notes}.")
        return oddities

    def _report_absent(self, absent: list[str], new_classes: bool) -> None:
        """Print the classes that no training point has, or raise if their ids must be wrong."""
        space = self.label_space
        split = self.splits["fit"]
        if new_classes or len(absent) == space.num_classes:
            raise DataError(
                f"No point of the split {split} has the class {absent[0]}, whose ids are "
                f"{list(space.raw_ids[space.names.index(absent[0], 1)])}. Give each class its own, "
                'like --data.classes "{ground: [0], car: [1]}", and check --data.label_field.'
            )
        print(f"No point of the split {split} has these, so they may fade: {', '.join(absent)}.")


class DriveData(LidarData):
    """The folder that `ringvox densify` made of your drives, with its classes and grid.

    The command line takes the checkpoint's value for each of these options that is not given.

    Args:
        sweeps: How many earlier scans are added to the key frame; otherwise none.
        sweep_period: Seconds from one sweep to the next; otherwise the sensor's own.
        min_distance: Drop points this near their sensor in both x and y.
        random_sweeps: Give half of the training frames fewer sweeps, down to none, so that the
            model serves any number.
    """

    readers: ClassVar = {"occ": DensifiedReader}
    option_rules = (_NOT_NUSCENES, *_SWEEP_RULES, Within("sweep_period", above=0))

    def __init__(
        self,
        root: Root = None,
        *,
        sweeps: int | None = None,
        sweep_period: float | None = None,
        min_distance: float | None = None,
        random_sweeps: bool | None = None,
        **options: Any,
    ) -> None:
        super().__init__(root, **options)
        index = read_index(existing_folder(self._require_root()))
        self.label_space = index.label_space
        self.sensor = index.sensor
        self.reader_options = {"min_distance": min_distance or 0.0}
        if sweeps:
            self.reader_options |= {
                "sweeps": sweeps,
                "sweep_period": sweep_period,
                "random_sweeps": bool(random_sweeps),
            }
