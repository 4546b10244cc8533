"""Finds out whether the frames that are scored were among the model's training frames."""

import hashlib
import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass

import torch

from ringvox.checkpoint.file import SavedModel
from ringvox.datasets import READERS, Reader
from ringvox.datasets.reader import at_even_steps
from ringvox.scans.plausibility import collecting_oddities
from ringvox.training.data import LidarData

_COMPARED_SCANS = 4  # of those whose ids are in both splits


@dataclass(frozen=True)
class TrainingSplit:
    """The dataset, folder and split that a model was trained on."""

    benchmarks: list[str]
    root: str
    split: str
    digest: str | None  # of their ids; a stock Trainer records none


def ids_digest(reader: Reader) -> str:
    """Hash the ids of a split's frames."""
    return hashlib.sha256(os.fsencode(" ".join(reader.frame_ids))).hexdigest()


def _own_split(saved: SavedModel) -> TrainingSplit | None:
    """Give a checkpoint's training split; None if it was imported, or used other loaders."""
    options = saved.config.get("data", {}).get("init_args", {})
    if not options.get("root"):
        return None
    benchmarks = [space.benchmark for space in saved.spec.label_spaces.values()]
    digest = saved.run.get("frames", {}).get("fit")
    return TrainingSplit(benchmarks, options["root"], options.get("train_split", "train"), digest)


def earlier_splits(saved: SavedModel) -> list[TrainingSplit]:
    """List the training splits of the checkpoints that this one's run started from."""
    return [TrainingSplit(**each) for each in saved.run.get("earlier_splits") or []]


def all_splits(saved: SavedModel) -> list[TrainingSplit]:
    """List every split that a checkpoint's weights are known to have been trained on."""
    return list(filter(None, [_own_split(saved), *earlier_splits(saved)]))


def seen_in_training(
    scored: Reader, data: LidarData, saved: SavedModel | None, earlier: Sequence[TrainingSplit]
) -> bool | None:
    """Tell whether the model was trained on any frame of `scored`.

    The model is the checkpoint `saved`, or else the one that `data` is training. None means that
    it is unknown, since a training split of this benchmark can no longer be read as it was.
    """
    if saved is None:
        verdicts: list[bool | None] = [_have_common_frame(data.reader("fit"), scored)]
    else:
        verdicts = [_overlaps(scored, data, own) if (own := _own_split(saved)) else None]
    for split in earlier:
        # Another dataset's split cannot be read by this data module, which is no cause for doubt.
        if (verdict := _overlaps(scored, data, split)) or _shared_benchmarks(scored, split):
            verdicts.append(verdict)
    if any(verdicts):
        return True
    return None if None in verdicts else False


def _shared_benchmarks(scored: Reader, training: TrainingSplit) -> set[str]:
    own = {reader.label_space.benchmark for reader in scored.benchmarks.values()}
    return own & set(training.benchmarks)


def _overlaps(scored: Reader, data: LidarData, training: TrainingSplit) -> bool | None:
    """Tell whether a training split has a frame of `scored`; None if it cannot be found.

    The split is looked for where it was, and then under today's root, in case it has moved.
    """
    alike = _shared_benchmarks(scored, training)
    for root in dict.fromkeys([training.root, str(data.root)]):
        with suppress(Exception):  # a user's reader may fail in any way, and the score is not lost
            trained = data.open_split(training.split, root)
            if training.digest is None:
                unchanged = len(trained) > 0 and (root == training.root or bool(alike))
            else:
                unchanged = ids_digest(trained) == training.digest
            # A part of an official download has the same frames under the same ids.
            if (unchanged or alike & READERS.keys()) and _have_common_frame(trained, scored):
                return True
            if unchanged:
                return False
    return None


def _have_common_frame(trained: Reader, scored: Reader) -> bool:
    """Compare the scans whose ids are in both splits, since an id may name different frames."""
    by_key = {trained.frame_key(frame_id): frame_id for frame_id in trained.frame_ids}
    shared = [frame_id for frame_id in scored.frame_ids if scored.frame_key(frame_id) in by_key]
    with collecting_oddities():
        return trained is scored or any(
            torch.equal(scored.scan(each).xyz, trained.scan(by_key[scored.frame_key(each)]).xyz)
            for each in at_even_steps(shared, _COMPARED_SCANS)
        )
