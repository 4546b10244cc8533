"""`Reader`: one split of a benchmark, with its frames, labels and prediction format."""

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
from ringvox.errors import DataError
from ringvox.geometry import Pose
from ringvox.io.documents import map_npy
from ringvox.io.files import npy_bytes, write_file
from ringvox.io.voxels import Axes, read_occupancy, write_occupancy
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
from ringvox.sensors import Conventions, Inputs, Provenance, Sensor
from ringvox.structures import NOISE, Cameras, Frame, Labels, LabelSpace, Occupancy, Oddity, Scan
from ringvox.task_names import TaskName

SYNTHETIC_MARKER = "SYNTHETIC.txt"
"""The file that the sample generator leaves beside its data, so that scores on it are marked."""

DENSIFIED_MARKER = "DENSIFIED.txt"
"""The file that `ringvox densify` leaves beside its labels, so that scores on them are marked."""

PREDICT_AGAIN = "Run `ringvox predict` on this split, or name the split that was predicted."

_FEWEST_POINTS_A_BEAM = 16  # a real scan has hundreds
_FEWER_SWEEPS_PROBABILITY = 0.5  # for a training frame, with `random_sweeps`


class Reader(ABC):
    """One split of a benchmark, which is also a torch dataset of its labelled frames.

    A subclass sets `label_space` and `sensor`, takes `(root, split)`, and defines `scan` and
    `truth`. The other methods have defaults.

    Args:
        split: The split's name, for reports.
        frame_ids: The frames that are on disk.
        expected_frames: How many frames the whole split has.
        folder: The folder in which the generated sample would have left its marker file.
    """

    label_space: LabelSpace
    sensor: Sensor
    conventions = Conventions()
    inputs: Inputs | None = None  # sweeps and cameras; None gives each scan as it is stored
    whole_key_frame = True  # `min_distance` spares the key frame, whose points are to be labelled
    notes: Sequence[str] = ()  # sentences about files under the root that the split leaves out

    # These facts go into a report of scores.
    densified = False  # `ringvox densify` made the labels
    subset = False  # the frames were picked from all over the split, to save time
    model_labelled = False  # the labels come from a model's predictions
    same_place = False  # the labels overlap those of the training split

    supports_ray_iou = False  # the constructor takes `ray_iou`
    voxel_axes: Axes = "zyx"  # the order of the index columns in an occupancy's .npy
    has_leaderboard = False  # `ringvox submit` can make a zip for the benchmark
    submission_folder = ""  # the folder in that zip that holds the predictions
    leaderboard_caveat = ""  # why a ringvox model should not be entered

    _screened = False
    _order_checked = False

    def __init__(
        self, split: str, frame_ids: list[str], expected_frames: int, folder: Path
    ) -> None:
        self.split = split
        self.frame_ids = frame_ids
        self.synthetic = (folder / SYNTHETIC_MARKER).is_file()
        self.official_frames = expected_frames
        self.expected_frames = len(frame_ids) if self.synthetic else expected_frames

    @classmethod
    def open(cls, root: Path, split: str, **options: Any) -> Self:
        """Construct a subclass, each of which takes a root and a split before its own options."""
        constructor: Callable[..., Self] = cls
        return constructor(root, split, **options)

    def __len__(self) -> int:
        return len(self.frame_ids)

    def __getitem__(self, index: int) -> Frame:
        return self.with_oddities(lambda: self.checked(self.frame(self.frame_ids[index])))

    # Reading frames

    @abstractmethod
    def scan(self, frame_id: str) -> Scan:
        """Read the frame's points without labels, in metres, with reflectivity from 0 to 1."""

    @abstractmethod
    def truth(self, frame_id: str) -> Labels:
        """Read the frame's labels: (N,) classes of its points with 0 ignored, or an `Occupancy`."""

    def xyz(self, frame_id: str) -> Tensor:
        """Read the (N, 3) positions of the points that are scored, relative to their sensor."""
        return self.scan(frame_id).key_frame().rays()

    def cameras(self, frame_id: str) -> Cameras | None:
        """Read the frame's images, if the model takes any."""
        return None

    def frame(self, frame_id: str, labelled: bool = True) -> Frame:
        """Read the frame's scan and images, and its truth if `labelled`."""
        frame = Frame(frame_id, self.scan(frame_id), None, self.cameras(frame_id), self.provenance)
        return frame.with_labels(self.truth(frame_id)) if labelled else frame

    def has_truth(self, frame_id: str) -> bool:
        """Say whether the frame has labels. In joint training, a frame may lack one kind."""
        return True

    def frame_key(self, frame_id: str) -> Hashable:
        """Return a cheap value that identifies the frame, in whichever split it is listed."""
        return frame_id

    def sweep_period(self) -> float | None:
        """Return the seconds from one sweep to the next, if known."""
        return None

    @property
    def provenance(self) -> Provenance:
        """The sensor, input options and file conventions, which a checkpoint records."""
        inputs = self.inputs or Inputs()
        period = self.sweep_period() if inputs.sweeps else None
        return Provenance(
            sensor=self.sensor, inputs=inputs, conventions=self.conventions, sweep_period=period
        )

    def print_notes(self) -> None:
        """Print what the split leaves out of the root."""
        for note in self.notes:
            print(note)

    def spread(self, count: int | None) -> Self:
        """Return a copy with at most `count` frames, taken at even steps over the split."""
        part = copy.copy(self)
        if count and count < len(self):
            part.frame_ids = at_even_steps(self.frame_ids, count)
            part.subset = True
        return part

    # Training

    def training_frame(self, frame_id: str, rng: Generator, backwards: bool = False) -> Frame:
        """Read a frame for training, before augmentation. `backwards` makes sweeps later scans."""
        frame = self.for_training(rng, backwards).frame(frame_id)
        return replace(frame, provenance=self.provenance)

    def for_training(self, rng: Generator, backwards: bool) -> Self:
        """Return this reader, or a copy that has the random settings of one training frame."""
        if not (self.inputs and self.inputs.random_sweeps):
            return self
        if rng.random() >= _FEWER_SWEEPS_PROBABILITY:
            return self
        # The first few sweeps add the most, so the number is drawn log-uniformly.
        sweeps = int((self.inputs.sweeps + 1) ** rng.random()) - 1
        reader = copy.copy(self)
        reader.inputs = replace(self.inputs, sweeps=sweeps)
        return reader

    def require_held_out(self, training: "Reader") -> None:
        """Raise if this validation split is only a stand-in that overlaps the `training` split."""
        return None

    # Hooks for a reader of several tasks; see `JointReader`

    @property
    def benchmarks(self) -> dict[TaskName, "Reader"]:
        """The reader that scores and writes each task's predictions."""
        return {self.label_space.task: self}

    @property
    def scan_reader(self) -> "Reader":
        """The reader whose `scan` method gives the points."""
        return self

    def count_labels(self) -> str | None:
        """Say how many frames have each task's labels; or None, if there is only one task."""
        return None

    def frame_kinds(self) -> Sequence[bool]:
        """Say for each frame whether it has voxel labels; or nothing, if all frames are alike."""
        return ()

    def with_voxels(self) -> Self:
        """Return a reader without the frames that lack the voxel labels that others have."""
        return self

    def for_mixing(
        self, frame_id: str, rng: Generator, points_only: float
    ) -> tuple[Self, Pose | None]:
        """Return the reader of a training frame and of the frames that may be mixed into it.

        The second result is the (4, 4) pose to apply while the points are augmented, if any.
        `points_only` is the probability of leaving out the voxels of a frame with both labels.
        """
        return self, None

    # Checking frames

    def check_files(self, frame_id: str, labelled: bool) -> Sequence[Path] | None:
        """Raise the `DataError` that reading the frame would, as far as file names and sizes tell.

        It may return the frame's files, by which a resumed run recognises its data.
        """
        return None

    def checked(self, frame: Frame, labelled: bool = True) -> Frame:
        """Return the frame with the usual dtypes, or raise if it is certainly wrong.

        The error names the method that gave the wrong value.
        """

        def refuse(fault: str | None, method: str, task: TaskName | None = None) -> None:
            if fault:
                source = self._method(method, task).__qualname__
                raise DataError(f"For the frame {frame.id}, {source} gave {fault}.")

        frame = with_usual_dtypes(frame)
        scan = frame.scan
        refuse(scan_fault(scan), "scan")
        in_sweeps = 0 if scan.origin is None else np.count_nonzero(scan.lag.numpy().view(np.int32))
        points = len(scan) - in_sweeps
        if labelled:
            for task in self.benchmarks.keys() - frame.skipped:
                truth = frame.labels.get(task)
                refuse(truth_fault(truth, self.benchmarks[task].label_space), "truth", task)
                if isinstance(truth, Tensor):
                    labels = len(truth) - in_sweeps
                    refuse(self._pairing_fault(frame, points, labels), "truth", task)
        if points < _FEWEST_POINTS_A_BEAM * self.sensor.beams:
            noun = "point" if points == 1 else "points"
            note_oddity("nearly empty", f"The frame {frame.id} has only {points:,} {noun}.")
        return frame

    def screen(self, labelled: bool = True) -> list[Oddity]:
        """Read a few frames from all over the split, and return their oddities.

        Raises if one is certainly wrong or several are implausible, before a run starts on them.
        """

        def read(frame_id: str) -> None:
            scan = self.checked(self.frame(frame_id, labelled), labelled).scan
            if not _is_built_in(self._method("scan")):
                _note_if_implausible(f"The frame {frame_id}", scan)

        oddities = screen(self.spread(SAMPLED_FRAMES).frame_ids, read)
        self._screened = True
        return oddities

    def with_oddities(self, read: Callable[[], Frame], labelled: bool = True) -> Frame:
        """Call `read`, and store any oddities in its frame instead of raising them.

        The first implausible frame has the split screened, in case all of it is like that.
        """
        with collecting_oddities() as oddities:
            frame = read()
        if any_implausible(oddities) and not self._screened:
            self.screen(labelled)
        return replace(frame, oddities=tuple(oddities)) if oddities else frame

    def _method(self, name: str, task: TaskName | None = None) -> Callable:
        """Return the method that gives a frame's `scan`, or its `truth` for a task."""
        owner = type(self.benchmarks[task] if task else self.scan_reader)
        return getattr(owner, name) if owner.frame is Reader.frame else owner.frame

    def _pairing_fault(self, frame: Frame, points: int, labels: int) -> str | None:
        """Say why the labels cannot belong to the key frame's points one for one, or None."""
        scan_method = self._method("scan")
        remedy = "Give one label for each point, in the same order"
        if labels != points:
            return f"{labels:,} labels, but {scan_method.__qualname__} {points:,} points. {remedy}"
        if self._order_checked or _is_built_in(scan_method):
            return None
        if _is_built_in(self._method("truth", "seg")):
            if self._reorders_points(frame):
                return f"the file's order, but {scan_method.__qualname__} another. {remedy}"
            self._order_checked = True
        return None

    def _reorders_points(self, frame: Frame) -> bool:
        """Say whether a user's `scan` changed the order of the built-in `scan`'s points."""
        reader = self.scan_reader
        methods = (vars(base).get("scan") for base in type(reader).__mro__)
        built_in = next(method for method in methods if method and _is_built_in(method))
        original = built_in(reader, frame.id)
        if original is None:  # the abstract method
            return False
        given, stored = frame.scan.key_frame(), original.key_frame()
        pairs = (given.xyz[:, 2], stored.xyz[:, 2]), (given.reflectivity, stored.reflectivity)
        return any(not a.equal(b) and a.sort()[0].equal(b.sort()[0]) for a, b in pairs)

    # Predictions and scores

    def prediction_path(self, frame_id: str) -> Path:
        """Return the frame's prediction file, relative to a predictions folder."""
        return Path(f"{frame_id}.npy")

    def write_prediction(self, folder: Path, frame_id: str, prediction: Labels) -> None:
        """Write a prediction in the benchmark's format; by default, a .npy file."""
        path = folder / self.prediction_path(frame_id)
        if isinstance(prediction, Occupancy):
            write_occupancy(path, prediction, self.voxel_axes)
        else:
            write_file(path, npy_bytes(prediction.byte().cpu().numpy()))

    def read_prediction(self, folder: Path, frame_id: str) -> Labels:
        """Read and check a file in the format that `write_prediction` writes."""
        path = folder / self.prediction_path(frame_id)
        if self.label_space.grid is None:
            classes = torch.tensor(map_npy(path, PREDICT_AGAIN)).long()
            points, last = len(self.xyz(frame_id)), self.label_space.num_classes
            if classes.shape != (points,) or not classes.equal(classes.clamp(0, last)):
                raise DataError(f"{path} is not {points:,} classes up to {last}. {PREDICT_AGAIN}")
            return classes
        prediction = read_occupancy(path, PREDICT_AGAIN, self.label_space, self.voxel_axes)
        if (prediction.labels == NOISE).any():
            raise DataError(f"{path} predicts class 0, which is noise. Leave free voxels unlisted.")
        return prediction

    def submission_bytes(self, folder: Path, frame_id: str) -> bytes:
        """Return the content of the frame's file in a leaderboard's zip."""
        return (folder / self.prediction_path(frame_id)).read_bytes()

    def submission_files(self, folder: Path) -> dict[str, str]:
        """Return the text files, by name, that a leaderboard's zip needs besides predictions."""
        return {}

    def report(self, scores: Scores, **facts: Any) -> Report:
        """Combine scores on this split with the facts that are needed to compare them."""
        return Report(
            scores,
            self.label_space.benchmark,
            self.split,
            self.expected_frames,
            synthetic=self.synthetic,
            densified=self.densified,
            subset=self.subset,
            model_labelled=self.model_labelled,
            same_place=self.same_place,
            absent_scores_zero=self.label_space.absent_scores_zero,
            **facts,
        )


def _note_if_implausible(source: str, scan: Scan) -> None:
    """Note an implausible scan of a user's reader. It never raises, since it may be no car's."""
    try:
        require_one_scan(source, scan.xyz.numpy())
        require_intensity(source, "reflectivity", scan.reflectivity.numpy(), 1, 0)
    except DataError as error:
        note_oddity("implausible", without_remedy(error))


def _is_built_in(method: Callable) -> bool:
    return method.__module__.startswith("ringvox.")


def at_even_steps(frame_ids: list[str], count: int) -> list[str]:
    """Cut the list into `count` equal parts, and return the middle id of each."""
    total = len(frame_ids)
    count = min(count, total)
    return [frame_ids[(2 * n + 1) * total // (2 * count)] for n in range(count)]


def existing_folder(folder: str | Path) -> Path:
    """Return a dataset's folder as an absolute path, or raise if there is no such folder."""
    path = Path(folder).expanduser()
    if not path.is_dir():
        raise DataError(f"{path} is not a folder. Give the folder that the dataset unpacked into.")
    return path.absolute()


def find_folder(root: Path, usual: Iterable[Path], fits: Callable[[Path], object]) -> Path | None:
    """Return the first `usual` folder that `fits`, or else the one in `root` that does."""
    if found := next(filter(fits, usual), None):
        return found
    below = [path for path in sorted(root.glob("[!.]*")) if os.access(path, os.X_OK) and fits(path)]
    if len({path.resolve() for path in below}) > 1:
        raise DataError(f"{root} holds both {below[0].name} and {below[1].name}. Give one of them.")
    return below[0] if below else None


def read_frame_list(split: str, official: Collection[str]) -> list[str]:
    """Read the frame ids in a text file, one a line, without repeats, blank lines and # comments.

    If `split` is no file, the error lists the `official` split names.
    """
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
