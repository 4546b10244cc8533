"""The sampler, dataset and collate function that turn a reader's frames into batches."""

import atexit
import math
import multiprocessing
import os
import signal
import zlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any, NoReturn

import numpy as np
from numpy.typing import NDArray
from torch.utils.data import DataLoader, Dataset, DistributedSampler

from ringvox.datasets import Reader
from ringvox.datasets.frame_checks import scan_fault, with_usual_dtypes
from ringvox.errors import ConfigError, DataError, RingvoxError
from ringvox.geometry import apply_pose
from ringvox.structures import Batch, Frame
from ringvox.transforms import Augmentation, Transform

Draw = tuple[int, int]
"""One training sample: a frame's index, and the seed of its augmentation."""

PADDING = ""
"""The id of an unlabelled frame that only keeps a rank in step with the others."""

STOP_SIGNALS = (signal.SIGTERM, signal.SIGUSR1)
"""The signals on which a run saves and stops. W&B's service survives only the second."""

_SEED_LIMIT = 2**62


def run_seed(otherwise: int) -> int:
    """Return the seed that was given to `seed_everything`, or `otherwise` if it was not called."""
    return int(os.environ.get("PL_GLOBAL_SEED", otherwise))


class TrainingSampler(DistributedSampler):
    """Yields this rank's part of an epoch's `Draw`s, which depend only on the seed and the epoch.

    Args:
        frames: How many frames the split has.
        epoch_size: How many draws an epoch has, over all ranks.
        seed: The run's seed.
        rank: This process's rank.
        ranks: How many processes there are.
        start: The first epoch, and how many of its draws have been trained on already.
        kinds: A flag for each frame. Every batch except one then has frames of only one kind, so
            that all ranks have the same work in a step.
        batch_size: How many draws make a batch, over all ranks.
    """

    def __init__(
        self,
        frames: int,
        epoch_size: int,
        seed: int,
        rank: int,
        ranks: int,
        start: tuple[int, int] = (0, 0),
        kinds: Sequence[bool] = (),
        batch_size: int = 1,
    ) -> None:
        super().__init__(range(epoch_size), ranks, rank, seed=seed)  # type: ignore[arg-type]
        self.frames = frames
        self.first_epoch, self.already_trained = start
        self.epoch = self.first_epoch
        self.kinds = np.array(kinds, bool)
        self.batch_size = batch_size

    def __iter__(self) -> Iterator[Draw]:
        rng = np.random.default_rng([self.seed, self.epoch])
        cycles = math.ceil(self.total_size / self.frames)
        indices = np.concatenate([rng.permutation(self.frames) for _ in range(cycles)])
        if self.kinds.any() and not self.kinds.all():
            indices = indices[: self.total_size]
            by_kind = indices[self.kinds[indices].argsort(kind="stable")]
            indices = rng.permutation(by_kind.reshape(-1, self.batch_size)).ravel()
        seeds = rng.integers(_SEED_LIMIT, size=len(indices))
        draws = list(zip(indices.tolist(), seeds.tolist(), strict=True))
        skipped = self.already_trained if self.epoch == self.first_epoch else 0
        return iter(draws[skipped + self.rank : self.total_size : self.num_replicas])


class FrameDataset(Dataset):
    """A reader's frames for a loader, by index; or for a `Draw`, augmented.

    `transforms` change every frame as it is read, and `train_transforms` follow the augmentation.
    A `RingvoxError` is returned and not raised, since a worker would bury it in a traceback.
    """

    def __init__(
        self,
        reader: Reader,
        labelled: bool,
        augment: Augmentation | None = None,
        transforms: Sequence[Transform] = (),
        train_transforms: Sequence[Transform] = (),
    ) -> None:
        self.reader = reader
        self.labelled = labelled
        self.augment = augment
        self.transforms = transforms
        self.train_transforms = train_transforms
        if labelled:
            reader.count_labels()  # here, so that each worker need not look for the labels again

    def __len__(self) -> int:
        return len(self.reader.frame_ids)

    def __getitem__(self, key: int | Draw) -> Frame | RingvoxError:
        def read() -> Frame:
            return self._augmented(*key) if isinstance(key, tuple) else self._evaluated(key)

        try:
            return self.reader.with_oddities(read, self.labelled)
        except RingvoxError as error:
            return error

    def _evaluated(self, index: int) -> Frame:
        reader = self.reader
        if index >= len(self):
            return replace(reader.frame(reader.frame_ids[0], labelled=False), id=PADDING)
        frame = reader.checked(reader.frame(reader.frame_ids[index], self.labelled), self.labelled)
        # Seeded by the frame alone, so that every model is scored on the same points.
        rng = np.random.default_rng(zlib.crc32(os.fsencode(frame.id)))
        changed = _transformed(frame, self.transforms, rng)
        if (
            frame.occupancy
            and frame.occupancy.rays
            and not getattr(changed.occupancy, "rays", None)
        ):
            raise ConfigError(
                "RayIoU's rays do not follow the transforms. Give --data.ray_iou false."
            )
        return changed

    def _augmented(self, index: int, seed: int) -> Frame:
        augment = self.augment
        assert augment is not None
        rng = np.random.default_rng(seed)
        frame_id = self.reader.frame_ids[index]
        reader, lidar_from_grid = self.reader.for_mixing(frame_id, rng, augment.points_only)

        def read(frame_id: str) -> Frame:
            backwards = augment.backwards > 0 and rng.random() < augment.backwards
            frame = reader.checked(reader.training_frame(frame_id, rng, backwards))
            frame = _transformed(frame, self.transforms, rng)
            return frame if lidar_from_grid is None else _move_points(frame, lidar_from_grid)

        def draw_other() -> Frame:
            return read(reader.frame_ids[int(rng.integers(len(reader)))])

        frame = augment.apply(read(frame_id), draw_other, reader.sensor, reader.label_space, rng)
        frame = _transformed(frame, self.train_transforms, rng)
        if lidar_from_grid is None:
            return frame
        return _move_points(frame, np.linalg.inv(lidar_from_grid))


def _transformed(frame: Frame, transforms: Sequence[Transform], rng: np.random.Generator) -> Frame:
    """Apply transforms in turn, and name the one that spoils the frame, if any does."""
    for transform in transforms:
        changed = transform(frame, rng)
        fault: str | None = f"a {type(changed).__name__}. Return the `Frame`"
        if isinstance(changed, Frame):
            changed = with_usual_dtypes(changed)
            fault = scan_fault(changed.scan)
        if fault:
            raise DataError(f"For the frame {frame.id}, {type(transform).__name__} gave {fault}.")
        frame = changed
    return frame


def _move_points(frame: Frame, pose: NDArray[np.float64]) -> Frame:
    return replace(frame, scan=frame.scan.moved(partial(apply_pose, pose)))


@dataclass
class FailedBatch:
    """Stands in for a batch, and raises its error when the main process moves it to the device."""

    error: RingvoxError

    def to(self, *_: object, **__: object) -> NoReturn:
        raise self.error


def collate(items: Sequence[Frame | RingvoxError]) -> Batch | FailedBatch:
    """Pack frames into a batch, unless reading one of them failed."""
    frames = [item for item in items if isinstance(item, Frame)]
    errors = [item for item in items if isinstance(item, RingvoxError)]
    return FailedBatch(errors[0]) if errors else Batch.collate(frames)


class LookAheadLoader(DataLoader):
    """A loader that shows its next batch as `upcoming`, where a callback may also replace it."""

    upcoming: Batch | FailedBatch | None = None

    def __iter__(self) -> Iterator[Batch | FailedBatch]:  # type: ignore[override]
        batches = super().__iter__()
        self.upcoming = next(batches, None)
        while (batch := self.upcoming) is not None:
            self.upcoming = next(batches, None)
            yield batch


@cache
def outliving_signals() -> Callable[[int], None]:
    """Return a `worker_init_fn` that makes loader workers ignore `STOP_SIGNALS`.

    A cluster signals every process, but the current step still needs its workers. They obey again
    once the main process exits, since Python then sends them SIGTERM and waits for them.
    """
    exiting = multiprocessing.RawValue("b", False)
    atexit.register(setattr, exiting, "value", True)
    return partial(_ignore_stop_signals, exiting)


def _ignore_stop_signals(exiting: Any, worker: int) -> None:
    def handle(*_: object) -> None:
        if exiting.value:
            os._exit(0)

    for each in STOP_SIGNALS:
        signal.signal(each, handle)


def split_batch(total: int, ranks: int, device_limit: int | None) -> tuple[int, int]:
    """Return how many frames a device takes at once, and how many such batches make a step."""
    if total % ranks:
        raise ConfigError(
            f"The total batch of {total} does not divide among {ranks} devices. "
            f"Set --data.batch_size {math.ceil(total / ranks) * ranks}."
        )
    per_device = total // ranks
    limit = min(per_device, device_limit or per_device)
    at_once = max(n for n in range(1, limit + 1) if per_device % n == 0)
    return at_once, per_device // at_once
