"""A benchmark: labels for a drive's frames, its splits, and its prediction format."""

import copy
import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Hashable, Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from numpy.random import Generator
from torch import Tensor

from ringvox.datasets.frame_checks import scan_fault, truth_fault, with_usual_dtypes
from ringvox.errors import ConfigError, DataError
from ringvox.io.documents import map_npy
from ringvox.io.files import npy_bytes, write_file
from ringvox.io.voxel_rows import Axes, read_occupancy, write_occupancy
from ringvox.metrics import Report, Scores
from ringvox.scans.plausibility import (
    SAMPLED_FRAMES,
    any_implausible,
    collecting_oddities,
    note_oddity,
    require_intensity,
    require_one_scan,
    screen,
    without_remedy,
)
from ringvox.sensors import Conventions, Inputs, Provenance
from ringvox.structures import (
    NOISE,
    Cameras,
    Frame,
    Labels,
    LabelSpace,
    Occupancy,
    Oddity,
    Scan,
    Sensor,
    TaskName,
)

SYNTHETIC_MARKER = "SYNTHETIC.txt"
"""A file that the sample generator leaves beside its data, so that its scores are marked."""

DENSIFIED_MARKER = "DENSIFIED.txt"
"""The same, for labels that `ringvox densify` made."""

_FEWEST_POINTS_A_BEAM = 16  # a real scan has hundreds

PREDICT_AGAIN = "Run `ringvox predict` on this split, or name the split that was predicted."


class Reader(ABC):
    """The frames of one split of a dataset.

    Args:
        split: The split's name, for reports.
        frame_ids: The frames that are on disk.
        expected_frames: How many the whole split has.
        folder: Where the generated sample would have left its marker.
    """

    label_space: LabelSpace
    sensor: Sensor
    densified = subset = False
    model_labelled = False  # its truth comes from a model's predictions
    same_place = False  # its labels overlap those of the training split
    inputs: Inputs | None = None  # if options change them
    labels_points = False  # of an occupancy's frames too, so the key frame must stay whole
    conventions = Conventions()
    has_leaderboard = False  # so `ringvox submit` knows its zip
    submission_folder = ""  # that holds the predictions in that zip
    leaderboard_caveat = ""  # why a ringvox model should not be entered
    voxel_axes: Axes = "zyx"  # of the rows in an occupancy's .npy
    notes: Sequence[str] = ()  # what the split leaves out of the root
    _screened = _order_checked = False

    def __init__(
        self, split: str, frame_ids: list[str], expected_frames: int, folder: Path
    ) -> None:
        self.split = split
        self.frame_ids = frame_ids
        self.synthetic = (folder / SYNTHETIC_MARKER).is_file()
        self.official_frames = expected_frames
        self.expected_frames = len(frame_ids) if self.synthetic else expected_frames

    @abstractmethod
    def scan(self, frame_id: str) -> Scan:
        """The model's input, without labels."""

    def check_files(self, frame_id: str, labelled: bool) -> Sequence[Path] | None:
        """Raise what reading the frame would, as far as its files' names and sizes tell. It may
        give those files, by which a resumed run knows its data."""
        return None

    def cameras(self, frame_id: str) -> Cameras | None:
        return None

    @abstractmethod
    def truth(self, frame_id: str) -> Labels: ...

    def has_truth(self, frame_id: str) -> bool:
        """For joint training, in which a frame may lack one kind of label."""
        return True

    def frame_key(self, frame_id: str) -> Hashable:
        """A cheap value that is the same for one frame in any two splits."""
        return frame_id

    def prediction_path(self, frame_id: str) -> Path:
        """The frame's file, relative to a predictions folder. A benchmark has its own layout."""
        return Path(f"{frame_id}.npy")

    def write_prediction(self, folder: Path, frame_id: str, prediction: Labels) -> None:
        if isinstance(prediction, Occupancy):
            write_occupancy(folder / self.prediction_path(frame_id), prediction, self.voxel_axes)
        else:
            content = npy_bytes(prediction.byte().cpu().numpy())
            write_file(folder / self.prediction_path(frame_id), content)

    def read_prediction(self, folder: Path, frame_id: str) -> Labels:
        path = folder / self.prediction_path(frame_id)
        if self.label_space.grid is None:
            return torch.tensor(map_npy(path, PREDICT_AGAIN)).long()
        prediction = read_occupancy(path, PREDICT_AGAIN, self.label_space, self.voxel_axes)
        if (prediction.labels == NOISE).any():
            raise DataError(f"{path} predicts class 0, which is noise. Leave free voxels unlisted.")
        return prediction

    def frame(self, frame_id: str, labelled: bool = True) -> Frame:
        frame = Frame(frame_id, self.scan(frame_id), None, self.cameras(frame_id), self.provenance)
        return frame.with_labels(self.truth(frame_id)) if labelled else frame

    def checked(self, frame: Frame, labelled: bool = True) -> Frame:
        """One of its frames, unless that is certainly wrong. The error names the method."""

        def require(method: str, task: TaskName | None, fault: str | None) -> None:
            if fault:
                source = self.source_of(method, task).__qualname__
                raise DataError(f"For the frame {frame.id}, {source} gave {fault}.")

        frame = with_usual_dtypes(frame)
        require("scan", None, scan_fault(scan := frame.scan))
        in_sweeps = 0 if scan.origin is None else np.count_nonzero(scan.lag.numpy().view(np.int32))
        points = len(scan) - in_sweeps
        for task in self.benchmarks.keys() - frame.skipped if labelled else ():
            truth = frame.labels.get(task)
            require("truth", task, truth_fault(truth, self.benchmarks[task].label_space))
            if isinstance(truth, Tensor):
                require("truth", task, self._pairing_fault(frame, points, len(truth) - in_sweeps))
        if points < _FEWEST_POINTS_A_BEAM * self.sensor.beams:
            note_oddity(
                "nearly empty",
                f"The frame {frame.id} has only {points:,} point{'s' * (points != 1)}.",
            )
        return frame

    def _pairing_fault(self, frame: Frame, points: int, labels: int) -> str | None:
        """Whether the labels cannot be those of the key frame's points, one for one."""
        scan_method, truth_method = self.source_of("scan", None), self.source_of("truth", "seg")
        remedy = "Give one label for each point, in the same order"
        if labels != points:
            return f"{labels:,} labels, but {scan_method.__qualname__} {points:,} points. {remedy}"
        if _is_ours(truth_method) and not _is_ours(scan_method) and not self._order_checked:
            if self._reorders_points(frame):
                return f"the file's order, but {scan_method.__qualname__} another. {remedy}"
            self._order_checked = True
        return None

    def _reorders_points(self, frame: Frame) -> bool:
        """Whether a user's `scan` gave the points of the one that it overrides in another order."""
        reader = self.scan_reader
        methods = (vars(base).get("scan") for base in type(reader).__mro__)
        original = next(each for each in methods if each and _is_ours(each))(reader, frame.id)
        if original is None:  # it is the abstract one
            return False
        given, stored = frame.scan.key_frame(), original.key_frame()
        pairs = (given.xyz[:, 2], stored.xyz[:, 2]), (given.reflectivity, stored.reflectivity)
        return any(not a.equal(b) and a.sort()[0].equal(b.sort()[0]) for a, b in pairs)

    @property
    def scan_reader(self) -> "Reader":
        """What reads its scans."""
        return self

    def source_of(self, method: str, task: TaskName | None) -> Callable:
        """The method that makes a frame's `scan`, or its `truth` for a task."""
        reader = type(self.benchmarks[task] if task else self.scan_reader)
        return getattr(reader, method) if reader.frame is Reader.frame else reader.frame

    def screen(self, labelled: bool = True) -> list[Oddity]:
        """Read frames from all over the split, so that a fault shows before a run starts.

        It raises if one is certainly wrong or several are implausible, and returns their oddities.
        """

        def read(frame_id: str) -> None:
            scan = self.checked(self.frame(frame_id, labelled), labelled).scan
            if not _is_ours(self.source_of("scan", None)):
                _note_if_implausible(f"The frame {frame_id}", scan)

        found = screen(self.spread(SAMPLED_FRAMES).frame_ids, read)
        self._screened = True
        return found

    def with_oddities(self, read: Callable[[], Frame], labelled: bool = True) -> Frame:
        """The frame that `read` gives, with its oddities noted in it and not raised.

        The first implausible one has the split screened, in case all of it is like that.
        """
        with collecting_oddities() as oddities:
            frame = read()
        if any_implausible(oddities) and not self._screened:
            self.screen(labelled)
        return replace(frame, oddities=tuple(oddities)) if oddities else frame

    def training_frame(self, frame_id: str, rng: Generator, backwards: bool = False) -> Frame:
        """Before augmentation. With sweeps, `backwards` plays the drive in reverse."""
        return replace(
            self.for_training(rng, backwards).frame(frame_id), provenance=self.provenance
        )

    def for_training(self, rng: Generator, backwards: bool) -> Self:
        """Itself, or a copy that has the settings of one training frame."""
        if not (self.inputs and self.inputs.random_sweeps and rng.random() < 0.5):
            return self
        # The first few sweeps add the most, so few are drawn more often than many.
        reader, sweeps = copy.copy(self), int((self.inputs.sweeps + 1) ** rng.random()) - 1
        reader.inputs = replace(self.inputs, sweeps=sweeps)
        return reader

    @property
    def benchmarks(self) -> dict[TaskName, "Reader"]:
        """What scores and writes each task's predictions."""
        return {self.label_space.task: self}

    def __len__(self) -> int:
        return len(self.frame_ids)

    def __getitem__(self, index: int) -> Frame:
        """So that a reader is a torch dataset of labelled frames."""
        return self.with_oddities(lambda: self.checked(self.frame(self.frame_ids[index])))

    @property
    def provenance(self) -> Provenance:
        inputs = self.inputs or Inputs()
        period = self.sweep_period() if inputs.sweeps else None
        return Provenance(
            sensor=self.sensor, inputs=inputs, conventions=self.conventions, sweep_period=period
        )

    def sweep_period(self) -> float | None:
        """Seconds from one sweep to the next."""
        return None

    def announced(self) -> Self:
        """Itself, once its notes are printed."""
        for note in self.notes:
            print(note)
        return self

    def spread(self, count: int | None) -> Self:
        """The split, or if it is larger, `count` of its frames at even steps."""
        part = copy.copy(self)
        if count and count < len(self):
            part.frame_ids, part.subset = at_even_steps(self.frame_ids, count), True
        return part

    def submitted(self, folder: Path, frame_id: str) -> bytes:
        """The frame's file, as it goes into a leaderboard's zip."""
        return (folder / self.prediction_path(frame_id)).read_bytes()

    def submission_files(self, folder: Path) -> dict[str, str]:
        """What a leaderboard's zip needs besides the predictions in `folder`: text, by name."""
        return {}

    def report(self, scores: Scores, **facts: Any) -> Report:
        split = self.label_space.benchmark, self.split, self.expected_frames
        marks = self.synthetic, self.densified, self.subset, self.model_labelled, self.same_place
        rule = self.label_space.absent_scores_zero
        return Report(scores, *split, *marks, absent_scores_zero=rule, **facts)


def _note_if_implausible(source: str, scan: Scan) -> None:
    """A user's reader is only told, since its scans need not be a vehicle's."""
    try:
        require_one_scan(source, scan.xyz.numpy())
        require_intensity(source, "reflectivity", scan.reflectivity.numpy(), 1, 0)
    except DataError as error:
        note_oddity("implausible", without_remedy(error))


def _is_ours(method: Callable) -> bool:
    return method.__module__.startswith("ringvox.")


def at_even_steps(frame_ids: list[str], count: int) -> list[str]:
    total = len(frame_ids)
    count = min(count, total)
    return [frame_ids[(2 * n + 1) * total // (2 * count)] for n in range(count)]


def existing_folder(folder: str | Path) -> Path:
    path = Path(folder).expanduser()
    if not path.is_dir():
        raise DataError(f"{path} is not a folder. Give the folder that the dataset unpacked into.")
    return path.absolute()


def find_level(root: Path, usual: Iterable[Path], fits: Callable[[Path], object]) -> Path | None:
    """The first of the `usual` folders that `fits`, or else the only one a level below `root`."""
    if found := next(filter(fits, usual), None):
        return found
    below = [path for path in sorted(root.glob("[!.]*")) if os.access(path, os.X_OK) and fits(path)]
    if len({path.resolve() for path in below}) > 1:
        raise DataError(f"{root} holds both {below[0].name} and {below[1].name}. Give one of them.")
    return below[0] if below else None


def read_frame_list(split: str, official: Collection[str]) -> list[str]:
    """The ids in a text file, one a line, each once. Blank lines and # comments are skipped."""
    path = Path(split).expanduser()
    if not path.is_file():
        raise DataError(
            f"The split '{split}' is neither a file nor an official name. "
            f"Give a text file of frame ids, or one of: {', '.join(official)}."
        )
    try:
        lines = path.read_text(encoding="utf-8-sig").splitlines()
    except UnicodeDecodeError:
        raise DataError(f"{path} is not UTF-8 text. Save it as UTF-8, one id a line.") from None
    frame_ids = [frame_id for line in lines if (frame_id := line.partition("#")[0].strip())]
    if not frame_ids:
        raise DataError(f"{path} lists no frames. Write one frame id on each line.")
    return list(dict.fromkeys(frame_ids))


def claim_for_densified(folder: Path, labels: str = "") -> None:
    """Mark its subfolder `labels` as ours. It must be new or ours, so no download is replaced."""
    marker = folder / labels / DENSIFIED_MARKER
    if not marker.is_file() and any(folder.glob("[!.]*")):
        raise ConfigError(
            f"{folder} holds files that densify did not write. Give a new or empty --out."
        )
    write_file(marker, "Made by `ringvox densify`. These are not the benchmark's labels.\n")
