"""The data modules, which both tasks share."""

from collections.abc import Callable, Collection, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Any, ClassVar

import torch
from lightning import LightningDataModule
from lightning.pytorch.trainer.states import TrainerFn
from torch.utils.data import DataLoader, DistributedSampler
from tqdm import tqdm

from ringvox.datasets import (
    NuScenesReader,
    Occ3DReader,
    OpenOccupancyReader,
    Reader,
    SemanticKittiCompletionReader,
    SemanticKittiReader,
    SurroundOccReader,
    resolve_root,
)
from ringvox.datasets.joint import JointReader
from ringvox.datasets.nuscenes import ALL
from ringvox.errors import ConfigError
from ringvox.option_rules import Rule, require_effect
from ringvox.options import Configurable, Free
from ringvox.structures import Oddity
from ringvox.task_names import TaskChoice, TaskName, tasks_of
from ringvox.training.data_rules import (
    EVERY_MODULE,
    NUSCENES_VOXELS,
    OPTIONAL_SWEEPS,
    VOXELS,
    WITHOUT_NUSCENES,
)
from ringvox.training.loading import (
    Draws,
    Frames,
    collate,
    outliving_signals,
    run_seed,
    split_batch,
)
from ringvox.transforms import Augmentation

Root = Free[str | None]

_CHECKERS, _CHECKED_TOGETHER = 16, 256  # threads, and frames


class LidarData(LightningDataModule, Configurable):
    """A dataset's splits as batches. A subclass names the reader for each task that it serves.

    Args:
        root: The folder that the dataset unpacked into, or `@sample` for the generated sample.
        task: Which labels to read: `seg`, `occ`, or `joint` for both. By default the first of
            `readers`. The command line sets it from the model.
        train_split: An official split's name, or a text file of frame ids.
        val_split: The same, for validation.
        test_split: The same, for `test`, which needs labels. By default the validation split.
        predict_split: The same, for `predict`. By default the validation split.
        batch_size: Frames in one optimiser step, over all devices together.
        device_batch_size: The most frames on a device at once; gradients accumulate beyond it.
        epoch_size: Frames drawn in an epoch. By default, as many as the training split has.
        num_workers: Loader processes for each device.
        augment: What is done to training frames.
        val_frames: During `fit`, validate on at most this many frames, from all over the split.
    """

    readers: ClassVar[Mapping[TaskName, type[Reader]]] = {}
    option_rules: ClassVar[Sequence[Rule]] = EVERY_MODULE  # a subclass's are added

    def __init__(
        self,
        root: Root = None,
        task: TaskChoice | None = None,
        train_split: Free[str] = "train",
        val_split: Free[str] = "val",
        test_split: Free[str | None] = None,
        predict_split: Free[str | None] = None,
        batch_size: int = 2,
        device_batch_size: Free[int | None] = None,
        epoch_size: int | None = None,
        num_workers: Free[int] = 0,
        augment: Augmentation = Augmentation(),
        val_frames: Free[int | None] = None,
    ) -> None:
        super().__init__()
        if not self.readers:
            raise ConfigError(
                "Name the data module, as in --data SemanticKittiData; or for classes of your own, "
                "--data FolderData."
            )
        task = task or next(iter(self.readers))
        tasks = tasks_of(task)
        if not all(each in self.readers for each in tasks):
            raise ConfigError(
                f"{type(self).__name__} has no labels for the task '{task}'. "
                "For occupancy, use OpenOccupancyData, Occ3DData, SurroundOccData or "
                "SemanticKittiData."
            )
        require_effect(self, task=task)
        self.root, self.task, self.val_frames = root, task, val_frames
        self.splits = {
            "fit": train_split,
            "validate": val_split,
            "test": test_split or val_split,
            "predict": predict_split or val_split,
        }
        self.batch_size, self.device_batch_size = batch_size, device_batch_size
        self.epoch_size, self.num_workers, self.augment = epoch_size, num_workers, augment
        self.tasks, self.sensor = tasks, self.readers[tasks[0]].sensor
        spaces = tuple(self.readers[each].label_space for each in tasks)
        self.label_space: Any = spaces if task == "joint" else spaces[0]  # as a network takes it
        self.reader_options: dict[str, Any] = {}  # besides the root and the split
        self._seed = torch.initial_seed()
        self.resume_at = (0, 0)  # the epoch, and the step in it
        self.needs_voxels = False  # in joint training, if point labels teach the network nothing
        self._opened: dict[tuple[str, str], Reader] = {}
        self._accumulated = 1  # our own factor of the Trainer's gradient accumulation

    def reader(self, command: str) -> Reader:
        """The split that `fit`, `validate`, `test` or `predict` goes through; or `monitor`, the
        validation frames of `fit`."""
        if command == "monitor":
            return self.reader("validate").spread(self.val_frames)
        return self.open_split(self.splits[command], self._require_root())

    def open_split(self, split: str, root: str) -> Reader:
        """Any split of any root, read with this module's options."""
        if (split, root) not in self._opened:
            reader = self._open(self.tasks[-1], root, split, self.reader_options)
            if self.task == "joint":
                reader = JointReader(self._open("seg", root, split, {}), reader)
            self._opened[split, root] = reader
        return self._opened[split, root]

    def check(
        self, command: str, ranks: int = 1, new_classes: bool = False, checked: Collection[str] = ()
    ) -> list[Oddity]:
        """Look at the sizes of the files, and screen some frames, so that a fault shows early.

        `new_classes` says that the network has not been trained on them yet. The splits in
        `checked`, named as for `reader`, are known to be whole. It returns those frames' oddities.
        """
        oddities = []
        if command == "fit":
            self.frames_at_once(ranks)
            self._require_held_out()
        for each in ("fit", "monitor") if command == "fit" else (command,):
            reader, labelled = self.reader(each).announced(), each != "predict"
            whole = self.reader("validate") if each == "monitor" else reader
            if labelled and isinstance(whole, JointReader):
                print(whole.census())
            if each not in checked:
                _check_files(reader, labelled)
            oddities += reader.screen(labelled)
        return oddities

    def frames_at_once(self, ranks: int) -> int:
        """On a device, in training."""
        return split_batch(self.batch_size, ranks, self.device_batch_size)[0]

    def setup(self, stage: str) -> None:
        self.resume_at = (0, 0)
        if stage == "fit" and self.trainer is not None:
            self._accumulated = self._split_batch()[1]
            self.trainer.accumulate_grad_batches *= self._accumulated

    def teardown(self, stage: str) -> None:
        if self.trainer is not None:
            self.trainer.accumulate_grad_batches //= self._accumulated
        self._accumulated = 1

    def on_exception(self, exception: BaseException) -> None:
        self.teardown("fit")

    def train_dataloader(self) -> DataLoader:
        reader, augment, kinds = self.reader("fit"), self.augment, []
        if isinstance(reader, JointReader):
            if self.needs_voxels:
                reader, augment = reader.with_voxels, replace(augment, points_only=0)
            kinds = [frame_id in reader.labelled["occ"] for frame_id in reader.frame_ids]
        frames = Frames(reader, labelled=True, augment=augment)
        batches = -(-(self.epoch_size or len(frames)) // self.batch_size)
        seed, (epoch, step) = run_seed(self._seed), self.resume_at
        seed = self.trainer.strategy.broadcast(seed) if self.trainer else seed
        in_step = self.trainer.accumulate_grad_batches // self._accumulated if self.trainer else 1
        draws, start = batches * self.batch_size, (epoch, step * in_step * self.batch_size)
        sampler = Draws(
            len(frames), draws, seed, *self._rank_and_ranks(), start, kinds, self.batch_size
        )
        return self._loader(frames, batch_size=self._split_batch()[0], sampler=sampler)

    def val_dataloader(self) -> DataLoader:
        fitting = self.trainer is not None and self.trainer.state.fn == TrainerFn.FITTING
        return self.evaluation_loader("monitor" if fitting else "validate")

    def test_dataloader(self) -> DataLoader:
        return self.evaluation_loader("test")

    def predict_dataloader(self) -> DataLoader:
        return self.evaluation_loader("predict")

    def evaluation_loader(self, command: str) -> DataLoader:
        """Each frame once, and then padding until all ranks have as many."""
        frames = Frames(self.reader(command), labelled=command != "predict")
        rank, ranks = self._rank_and_ranks()
        padded: Any = range(len(frames) + -len(frames) % ranks)
        return self._loader(frames, sampler=DistributedSampler(padded, ranks, rank, shuffle=False))

    def _open(self, task: TaskName, root: str, split: str, options: dict[str, Any]) -> Reader:
        open_reader: Callable[..., Reader] = self.readers[task]
        return open_reader(resolve_root(root, self.readers[task]), split, **options)

    def _require_root(self) -> str:
        if not self.root:
            raise ConfigError("No dataset was given. Name its folder with --data.root.")
        return self.root

    def _require_held_out(self) -> None:
        """`all` stands in for `val` on a root that has no official scenes."""
        scored = self.reader("validate")
        stands_in = scored.split == ALL and self.splits["validate"] != ALL
        if stands_in and not set(scored.frame_ids).isdisjoint(self.reader("fit").frame_ids):
            raise ConfigError(
                f"{self.root} has no validation scenes. Give a text file of sample tokens as "
                f"--data.val_split; or `{ALL}` there, to score the training frames too."
            )

    def _set_sweeps(self, sweeps: int, **options: Any) -> None:
        """Without any, a reader gives the scan as it is stored. An evaluation may ask for that."""
        if sweeps:
            self.reader_options |= options | {"sweeps": sweeps}

    def _set_for_occupancy(self, **options: Any) -> None:
        """Give the occupancy reader those that are set."""
        if "occ" in self.tasks:
            self.reader_options |= {n: value for n, value in options.items() if value is not None}

    def _loader(self, frames: Frames, **options: Any) -> DataLoader:
        options["pin_memory"] = bool(
            self.trainer and self.trainer.strategy.root_device.type == "cuda"
        )
        options["worker_init_fn"] = outliving_signals()
        return DataLoader(frames, collate_fn=collate, num_workers=self.num_workers, **options)

    def _rank_and_ranks(self) -> tuple[int, int]:
        return (self.trainer.global_rank, self.trainer.world_size) if self.trainer else (0, 1)

    def _split_batch(self) -> tuple[int, int]:
        return split_batch(self.batch_size, self._rank_and_ranks()[1], self.device_batch_size)


def _check_files(reader: Reader, labelled: bool) -> None:
    """In threads, since a cluster's file system is slow to answer each question."""

    def check(first: int) -> None:
        for frame_id in reader.frame_ids[first : first + _CHECKED_TOGETHER]:
            reader.check_files(frame_id, labelled)

    firsts = range(0, len(reader), _CHECKED_TOGETHER)
    with ThreadPoolExecutor(_CHECKERS) as pool:
        list(tqdm(pool.map(check, firsts), "Checking", len(firsts), False, disable=None, delay=2))


class SemanticKittiData(LidarData):
    """SemanticKITTI's scans, with their point labels, their scene-completion voxels, or both.

    Args:
        occupancy_root: The folder of the voxels' `sequences/`. By default the root.
        sweeps: How many earlier scans are added to the key frame.
        random_sweeps: Give half of the training frames fewer sweeps, down to none, so that the
            model serves any number.
    """

    readers: ClassVar = {"seg": SemanticKittiReader, "occ": SemanticKittiCompletionReader}
    option_rules = (*WITHOUT_NUSCENES, *OPTIONAL_SWEEPS, *VOXELS)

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
        self._set_for_occupancy(occupancy_root=occupancy_root)
        self._set_sweeps(sweeps, random_sweeps=random_sweeps)


class NuScenesData(LidarData):
    """nuScenes' key frames and their lidarseg labels.

    Args:
        sweeps: How many earlier scans are added to the key frame, as unlabelled context.
        min_distance: Drop their points that are this near their sensor in both x and y.
        random_sweeps: Give half of the training frames fewer sweeps, down to none, so that the
            model serves any number.
    """

    readers: ClassVar = {"seg": NuScenesReader}
    option_rules = OPTIONAL_SWEEPS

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
        self._set_sweeps(sweeps, min_distance=min_distance, random_sweeps=random_sweeps)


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
    option_rules = NUSCENES_VOXELS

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
        sweeping = {"min_distance": min_distance, "random_sweeps": random_sweeps}
        if "occ" in self.tasks:
            self._set_for_occupancy(sweeps=sweeps, **sweeping)
        else:
            self._set_sweeps(sweeps or 0, **sweeping)
        self._set_for_occupancy(
            occupancy_root=occupancy_root,
            cameras=tuple(cameras),
            image_size=tuple(image_size),
            blank_images=blank_images,
            ray_iou=ray_iou,
        )


class SurroundOccData(OpenOccupancyData):
    """The same with SurroundOcc's labels."""

    readers: ClassVar = {"occ": SurroundOccReader, "seg": NuScenesReader}


class Occ3DData(OpenOccupancyData):
    """The same with Occ3D's labels. For occupancy, points and cameras are in the vehicle's frame.

    Args:
        camera_mask: Train only on the voxels that the cameras see, which are those that mIoU
            scores. Training on all of them suits RayIoU better. It never changes the scoring.
    """

    readers: ClassVar = {"occ": Occ3DReader, "seg": NuScenesReader}

    def __init__(self, root: Root = None, *, camera_mask: bool = True, **options: Any) -> None:
        super().__init__(root, **options)
        if not camera_mask:
            self._set_for_occupancy(camera_mask=camera_mask)
