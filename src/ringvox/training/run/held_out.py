"""Whether the frames that are scored were among those that the model was trained on."""

import hashlib
import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass

import torch

from ringvox.checkpoint.file import Checkpoint
from ringvox.datasets import READERS, Reader
from ringvox.datasets.reader import at_even_steps
from ringvox.scans.plausibility import collecting_oddities
from ringvox.training.data import LidarData

_COMPARED = 4  # scans, of those that two splits seem to share


@dataclass(frozen=True)
class TrainingSplit:
    """Where a model's training frames were."""

    benchmarks: list[str]
    root: str
    split: str
    digest: str | None  # of their ids; a stock Trainer records none


def ids_digest(reader: Reader) -> str:
    return hashlib.sha256(os.fsencode(" ".join(reader.frame_ids))).hexdigest()


def own_split(saved: Checkpoint) -> TrainingSplit | None:
    """None for an imported model, or one that was trained with other loaders."""
    options = saved.config.get("data", {}).get("init_args", {})
    if not options.get("root"):
        return None
    benchmarks = [space.benchmark for space in saved.spec.label_spaces.values()]
    digest = (saved.run or {}).get("frames", {}).get("fit")
    return TrainingSplit(benchmarks, options["root"], options.get("train_split", "train"), digest)


def earlier_splits(saved: Checkpoint) -> list[TrainingSplit]:
    """Those of the checkpoints that its run started from, and of theirs."""
    return [TrainingSplit(**each) for each in (saved.run or {}).get("earlier_splits") or []]


def seen_in_training(
    scored: Reader, data: LidarData, saved: Checkpoint | None, earlier: Sequence[TrainingSplit]
) -> bool | None:
    """For the checkpoint `saved`, or without one for the model that `data` is training.

    None means that a training split of this benchmark can no longer be read as it was.
    """
    if saved is None:
        verdicts: list[bool | None] = [_share_a_frame(data.reader("fit"), scored)]
    else:
        verdicts = [_seen(scored, data, own) if (own := own_split(saved)) else None]
    for split in earlier:
        # Another dataset's split cannot be read by this data module, which is no cause for doubt.
        if (verdict := _seen(scored, data, split)) or _shared_benchmarks(scored, split):
            verdicts.append(verdict)
    return True if any(verdicts) else None if None in verdicts else False


def _shared_benchmarks(scored: Reader, training: TrainingSplit) -> set[str]:
    own = {reader.label_space.benchmark for reader in scored.benchmarks.values()}
    return own & set(training.benchmarks)


def _seen(scored: Reader, data: LidarData, training: TrainingSplit) -> bool | None:
    """The split is looked for where it was, and then under today's root, in case it has moved."""
    alike = _shared_benchmarks(scored, training)
    for root in dict.fromkeys([training.root, str(data.root)]):
        with suppress(Exception):  # a user's reader may fail in any way, and the score is not lost
            trained = data.open_split(training.split, root)
            if training.digest is None:
                unchanged = len(trained) > 0 and (root == training.root or bool(alike))
            else:
                unchanged = ids_digest(trained) == training.digest
            # A part of an official download has the same frames under the same ids.
            if (unchanged or alike & READERS.keys()) and _share_a_frame(trained, scored):
                return True
            if unchanged:
                return False
    return None


def _share_a_frame(trained: Reader, scored: Reader) -> bool:
    """Two splits or roots may use one id for different frames, so the scans have the last word."""
    by_key = {trained.frame_key(frame_id): frame_id for frame_id in trained.frame_ids}
    shared = [frame_id for frame_id in scored.frame_ids if scored.frame_key(frame_id) in by_key]
    with collecting_oddities():
        return trained is scored or any(
            torch.equal(scored.scan(each).xyz, trained.scan(by_key[scored.frame_key(each)]).xyz)
            for each in at_even_steps(shared, _COMPARED)
        )
