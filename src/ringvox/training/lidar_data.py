"""`LidarData`, the base of all data modules, which turns readers into loaders for any task."""

import math
from collections.abc import Collection, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Any, ClassVar

import torch
from lightning import LightningDataModule
from lightning.pytorch.trainer.states import TrainerFn
from torch.utils.data import DataLoader, DistributedSampler
from tqdm import tqdm

from ringvox.datasets import Reader, resolve_root
from ringvox.datasets.joint import JointReader
from ringvox.errors import ConfigError
from ringvox.option_rules import Needs, OnlyIn, Rule, Within, require_effect
from ringvox.options import Configurable, Free
from ringvox.structures import Oddity
from ringvox.task_names import TaskChoice, TaskName, tasks_of
from ringvox.training.loading import (
    FrameDataset,
    LookAheadLoader,
    TrainingSampler,
    collate,
    outliving_signals,
    run_seed,
    split_batch,
)
from ringvox.transforms import Augmentation, Transform

Root = Free[str | None]

_CHECKING_THREADS = 16
_FRAMES_A_CHECK = 256  # that a thread takes at a time


def _augment(*names: str) -> list[str]:
    return [f"augment.{name}" for name in names]


IMAGE_AUGMENTATION = _augment("image_scale", "image_turn", "camera_dropout")
_FOR_POINTS = _augment("scale", "laser_mix", "polar_mix", "sector", "paste_cars", "scene_mix")
_FOR_VOXELS = [*_augment("backwards", "yaw", "slide", "sector_mix"), *IMAGE_AUGMENTATION]
_FOR_JOINT = _augment("points_only", "crop_to_grid")
_SIZES = "batch_size", "device_batch_size", "epoch_size", "val_frames"

_COMMON_RULES = (
    OnlyIn(
        "fit",
        "augment.*",
        "train_transforms",
        "train_split",
        *_SIZES,
        "random_sweeps",
        "camera_mask",
    ),
    # `fit` takes these two, and stores them as the defaults of its run's evaluations.
    OnlyIn("fit or test", "test_split"),
    OnlyIn("fit or predict", "predict_split"),
    OnlyIn("validate or test", "class_map"),
    Needs("the task 'seg' alone", lambda options: options["task"] == "seg", "class_map"),
    Needs("the task 'seg'", lambda options: options["task"] != "occ", *_FOR_POINTS),
    Needs("the task 'occ'", lambda options: options["task"] != "seg", *_FOR_VOXELS),
    Needs("the task 'joint'", lambda options: options["task"] == "joint", *_FOR_JOINT),
    Needs("PolarMix, with polar_mix above 0", lambda o: o["augment.polar_mix"], "*.paste_cars"),
    Within(*_SIZES, least=1),
    Within("num_workers", "min_distance", least=0),
    Within("augment.scale", least=0, below=1),
    Within("augment.backwards", "augment.gain", least=0, most=1),
)


class LidarData(LightningDataModule, Configurable):
    """A dataset's splits as batches. A subclass names a reader class for each task in `readers`.

    A subclass may put further keyword arguments for its reader into `reader_options`. In joint
    training they go to the occupancy reader, which reads the scans.

    Args:
        root: The folder that the dataset unpacked into, or `@sample` for the generated sample.
        task: Which labels to read: `seg`, `occ`, or `joint` for both. By default the first of
            `readers`. The command line sets it from the model.
        train_split: The training split: an official name, or a text file of frame ids.
        val_split: The validation split.
        test_split: The split for `test`, which needs labels. By default the validation split.
        predict_split: The split for `predict`. By default the validation split.
        batch_size: Frames in one optimiser step, over all devices together.
        device_batch_size: The most frames on a device at once; gradients accumulate beyond it.
        epoch_size: Frames drawn in an epoch. By default, as many as the training split has.
        num_workers: Loader processes for each device.
        augment: The augmentation of training frames.
        val_frames: During `fit`, validate on at most this many frames, from all over the split.
        transforms: Changes to every frame as it is read, in training and in scoring alike.
        train_transforms: Changes to training frames alone, after `augment`.
        class_map: Score a model of another dataset on the classes that both have. It is
            `kitti-nuscenes`, or a YAML file with lines like `person: [person, pedestrian]`.
    """

    readers: ClassVar[Mapping[TaskName, type[Reader]]] = {}
    option_rules: ClassVar[Sequence[Rule]] = _COMMON_RULES  # a subclass's are added to these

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
        transforms: list[Transform] | None = None,
        train_transforms: list[Transform] | None = None,
        class_map: Free[str | None] = None,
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
        self.root = root
        self.task = task
        self.tasks = tasks
        self.splits = {
            "fit": train_split,
            "validate": val_split,
            "test": test_split or val_split,
            "predict": predict_split or val_split,
        }
        self.batch_size = batch_size
        self.device_batch_size = device_batch_size
        self.epoch_size = epoch_size
        self.num_workers = num_workers
        self.augment = augment
        self.val_frames = val_frames
        self.transforms = list(transforms or ())
        self.train_transforms = list(train_transforms or ())
        self.class_map = class_map
        self.sensor = self.readers[tasks[0]].sensor
        spaces = tuple(self.readers[each].label_space for each in tasks)
        self.label_space: Any = spaces if task == "joint" else spaces[0]  # as a network takes it
        self.reader_options: dict[str, Any] = {}
        self._seed = torch.initial_seed()
        self.resume_at = (0, 0)  # the epoch, and the step in it
        self.needs_voxels = False  # in joint training, if point labels teach the network nothing
        self._opened: dict[tuple[str, str], Reader] = {}
        self._accumulated = 1  # the factor that `setup` put on the Trainer's accumulation

    def reader(self, command: str) -> Reader:
        """Return the split that `fit`, `validate`, `test` or `predict` goes through.

        The name `monitor` gives the frames that `fit` validates on, at most `val_frames` of them.
        """
        if command == "monitor":
            return self.reader("validate").spread(self.val_frames)
        return self.open_split(self.splits[command], self._require_root())

    def open_split(self, split: str, root: str) -> Reader:
        """Open any split of any root with this module's options. Each is opened only once."""
        if (split, root) not in self._opened:
            reader = self._open(self.tasks[-1], root, split, **self.reader_options)
            if self.task == "joint":
                reader = JointReader(self._open("seg", root, split), reader)
            self._opened[split, root] = reader
        return self._opened[split, root]

    def check(
        self, command: str, ranks: int = 1, new_classes: bool = False, checked: Collection[str] = ()
    ) -> list[Oddity]:
        """Check the sizes of a command's files and read some frames, so that a fault shows early.

        `new_classes` says that the network has not been trained on these classes yet. The files of
        the splits in `checked`, named as for `reader`, are skipped. Returns the frames' oddities.
        """
        self._require_scored_if_transformed(command)
        oddities = []
        if command == "fit":
            self.frames_at_once(ranks)
            self.reader("validate").require_held_out(self.reader("fit"))
        labelled = command != "predict"
        for name in ("fit", "monitor") if command == "fit" else (command,):
            reader = self.reader(name)
            reader.print_notes()
            whole_split = self.reader("validate") if name == "monitor" else reader
            if labelled and (counts := whole_split.count_labels()):
                print(counts)
            if name not in checked:
                _check_files(reader, labelled)
            oddities += reader.screen(labelled)
        return oddities

    def frames_at_once(self, ranks: int) -> int:
        """Return how many training frames one device takes at once."""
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
        reader = self.reader("fit")
        augment = self.augment
        if self.needs_voxels:
            reader = reader.with_voxels()
            augment = replace(augment, points_only=0)
        frames = FrameDataset(reader, True, augment, self.transforms, self.train_transforms)
        seed = run_seed(self._seed)
        batches_a_step = 1  # more if the user has set the Trainer's own accumulation
        if self.trainer:
            seed = self.trainer.strategy.broadcast(seed)
            batches_a_step = self.trainer.accumulate_grad_batches // self._accumulated
        batches = math.ceil((self.epoch_size or len(frames)) / self.batch_size)
        epoch, step = self.resume_at
        sampler = TrainingSampler(
            len(frames),
            batches * self.batch_size,
            seed,
            *self._rank_and_ranks(),
            start=(epoch, step * batches_a_step * self.batch_size),
            kinds=reader.frame_kinds(),
            batch_size=self.batch_size,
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
        """Load each frame of a command's split once, with padding until all ranks have as many."""
        self._require_scored_if_transformed(command)
        frames = FrameDataset(self.reader(command), command != "predict", None, self.transforms)
        rank, ranks = self._rank_and_ranks()
        padded: Any = range(len(frames) + -len(frames) % ranks)
        return self._loader(frames, sampler=DistributedSampler(padded, ranks, rank, shuffle=False))

    def _open(self, task: TaskName, root: str, split: str, **options: Any) -> Reader:
        reader_class = self.readers[task]
        return reader_class.open(resolve_root(root, reader_class), split, **options)

    def _require_scored_if_transformed(self, command: str) -> None:
        if command == "predict" and self.transforms:
            raise ConfigError(
                "A benchmark's prediction files are for its own frames, and not for transformed "
                'ones. Give --data.transforms "[]".'
            )

    def _require_root(self) -> str:
        if not self.root:
            raise ConfigError("No dataset was given. Name its folder with --data.root.")
        return self.root

    def _loader(self, frames: FrameDataset, **options: Any) -> DataLoader:
        on_gpu = self.trainer is not None and self.trainer.strategy.root_device.type == "cuda"
        options["pin_memory"] = on_gpu
        options["worker_init_fn"] = outliving_signals()
        kind = LookAheadLoader if on_gpu and frames.augment else DataLoader
        return kind(frames, collate_fn=collate, num_workers=self.num_workers, **options)

    def _rank_and_ranks(self) -> tuple[int, int]:
        return (self.trainer.global_rank, self.trainer.world_size) if self.trainer else (0, 1)

    def _split_batch(self) -> tuple[int, int]:
        return split_batch(self.batch_size, self._rank_and_ranks()[1], self.device_batch_size)


def _check_files(reader: Reader, labelled: bool) -> None:
    """Check every frame's files in threads, since a cluster's file system is slow to answer."""

    def check(first: int) -> None:
        for frame_id in reader.frame_ids[first : first + _FRAMES_A_CHECK]:
            reader.check_files(frame_id, labelled)

    firsts = range(0, len(reader), _FRAMES_A_CHECK)
    with ThreadPoolExecutor(_CHECKING_THREADS) as pool:
        list(tqdm(pool.map(check, firsts), "Checking", len(firsts), False, disable=None, delay=2))
