"""Which frames each rank draws, and how they become batches."""

import atexit
import multiprocessing
import os
import signal
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any, NoReturn

import numpy as np
from numpy.typing import NDArray
from torch.utils.data import Dataset, DistributedSampler

from ringvox.datasets import Reader
from ringvox.datasets.joint import JointReader
from ringvox.errors import ConfigError, RingvoxError
from ringvox.geometry import apply_pose
from ringvox.structures import Batch, Frame
from ringvox.transforms import Augmentation

Draw = tuple[int, int]
"""A frame's index, and the seed of its augmentation."""

PADDING = ""
"""The id of an unlabelled frame that only keeps a rank in step with the others."""

STOP_SIGNALS = (signal.SIGTERM, signal.SIGUSR1)
"""A run saves and stops for either. W&B's service dies of the first, but not of the second."""


def run_seed(otherwise: int) -> int:
    """That of `seed_everything`, if it was called."""
    return int(os.environ.get("PL_GLOBAL_SEED", otherwise))


class Draws(DistributedSampler):
    """This rank's share of an epoch's draws, which depend on the seed and the epoch alone."""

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
        """`start` is the first epoch, and how many of its draws have been trained on already.

        If the frames are of two `kinds`, each batch but one has only one, so that all ranks have
        the same work in a step.
        """
        super().__init__(range(epoch_size), ranks, rank, seed=seed)  # type: ignore[arg-type]
        self.frames, self.start, self.epoch = frames, start, start[0]
        self.kinds, self.batch_size = np.array(kinds, bool), batch_size

    def __iter__(self) -> Iterator[Draw]:
        rng = np.random.default_rng([self.seed, self.epoch])
        cycles = -(-self.total_size // self.frames)
        indices = np.concatenate([rng.permutation(self.frames) for _ in range(cycles)])
        if self.kinds.any() and not self.kinds.all():
            indices = indices[: self.total_size]
            by_kind = indices[self.kinds[indices].argsort(kind="stable")]
            indices = rng.permutation(by_kind.reshape(-1, self.batch_size)).ravel()
        draws = list(
            zip(indices.tolist(), rng.integers(2**62, size=len(indices)).tolist(), strict=True)
        )
        done = self.start[1] if self.epoch == self.start[0] else 0
        return iter(draws[done + self.rank : self.total_size : self.num_replicas])


class Frames(Dataset):
    """A reader's frames: by index as they are, or by `Draw` when there is an augmentation.

    A `RingvoxError` is returned and not raised, since a worker would bury it in a traceback.
    """

    def __init__(self, reader: Reader, labelled: bool, augment: Augmentation | None = None) -> None:
        self.reader, self.labelled, self.augment = reader, labelled, augment
        if labelled and isinstance(reader, JointReader):
            reader.census()  # here, so that each worker need not look for the labels again

    def __len__(self) -> int:
        return len(self.reader.frame_ids)

    def __getitem__(self, key: int | Draw) -> Frame | RingvoxError:
        read = (
            partial(self._augmented, *key) if isinstance(key, tuple) else partial(self._frame, key)
        )
        try:
            return self.reader.with_oddities(read, self.labelled)
        except RingvoxError as error:
            return error

    def _frame(self, index: int) -> Frame:
        reader = self.reader
        if index >= len(self):
            return replace(reader.frame(reader.frame_ids[0], labelled=False), id=PADDING)
        return reader.checked(reader.frame(reader.frame_ids[index], self.labelled), self.labelled)

    def _augmented(self, index: int, seed: int) -> Frame:
        assert self.augment is not None
        rng, reader, augment = np.random.default_rng(seed), self.reader, self.augment
        frame_id, to_lidar = reader.frame_ids[index], None
        if isinstance(reader, JointReader):  # a frame is mixed with others of its kind
            has = {task: frame_id in frame_ids for task, frame_ids in reader.labelled.items()}
            if has["seg"] and (not has["occ"] or rng.random() < augment.points_only):
                reader, to_lidar = reader.points_alone, reader.voxels.label_space.lidar_from_grid
            else:
                reader = reader.with_voxels

        def read(frame_id: str) -> Frame:
            backwards = augment.backwards > 0 and rng.random() < augment.backwards
            return _moved(reader.checked(reader.training_frame(frame_id, rng, backwards)), to_lidar)

        def draw_other() -> Frame:
            return read(reader.frame_ids[int(rng.integers(len(reader)))])

        frame = augment.apply(read(frame_id), draw_other, reader.sensor, reader.label_space, rng)
        return frame if to_lidar is None else _moved(frame, np.linalg.inv(to_lidar))


def _moved(frame: Frame, pose: NDArray[np.float64] | None) -> Frame:
    if pose is None:
        return frame
    return replace(frame, scan=frame.scan.moved(partial(apply_pose, pose)))


@dataclass
class Failed:
    """Stands for a batch, and raises its error in the main process, on its way to the device."""

    error: RingvoxError

    def to(self, *_: object, **__: object) -> NoReturn:
        raise self.error


def collate(items: Sequence[Frame | RingvoxError]) -> Batch | Failed:
    frames = [item for item in items if isinstance(item, Frame)]
    errors = [item for item in items if isinstance(item, RingvoxError)]
    return Failed(errors[0]) if errors else Batch.collate(frames)


@cache
def outliving_signals() -> Callable[[int], None]:
    """A `worker_init_fn`. A cluster signals every process, but the step in hand needs its loaders.

    They do heed SIGTERM once this process exits, since Python then sends it and waits for them.
    """
    exiting = multiprocessing.RawValue("b", False)
    atexit.register(setattr, exiting, "value", True)
    return partial(_outlive_signals, exiting)


def _outlive_signals(exiting: Any, worker: int) -> None:
    for each in STOP_SIGNALS:
        signal.signal(each, lambda *_: exiting.value and os._exit(0))


def split_batch(total: int, ranks: int, device_limit: int | None) -> tuple[int, int]:
    """Frames on a device at once, and how many such batches make one optimiser step."""
    if total % ranks:
        raise ConfigError(
            f"The total batch of {total} does not divide among {ranks} devices. "
            f"Set --data.batch_size {-(-total // ranks) * ranks}."
        )
    share = total // ranks
    at_once = max(n for n in range(1, min(share, device_limit or share) + 1) if share % n == 0)
    return at_once, share // at_once
