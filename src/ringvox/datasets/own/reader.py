"""A folder of the user's own labelled scans. A frame id is a file's path under the root."""

import zlib
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from tqdm import tqdm

from ringvox.datasets.reader import Reader, existing_folder, read_frame_list
from ringvox.datasets.semantickitti.readers import SemanticKittiReader
from ringvox.errors import ConfigError, DataError
from ringvox.io.binary import require_file
from ringvox.io.clouds import Cloud, find_clouds, is_bag, left_out_notes, read_cloud
from ringvox.scans.conventions import AdaptedScan, adapt_scan, options_spelled, with_recorded_mount
from ringvox.scans.labels import RawLabels, classes_of, label_file, read_truth, without_labels
from ringvox.scans.plausibility import screen
from ringvox.sensors import Conventions, Sensor
from ringvox.structures import Frame, Labels, LabelSpace, Oddity, Scan

_OPTION = "--data.conventions.{}"  # how messages spell a convention's option here
_SAMPLED_SCANS = 16  # read to tell which ids the files use, and who labelled them
_KEY_BYTES = 4096  # of a file, hashed to recognise its copies


class FolderReader(Reader):
    """One split of a folder of labelled scans, in any format that `ringvox label` reads.

    A split is a subfolder of the root, or a text file of paths under the root. Scans are converted
    from the user's `conventions` into the frame of `sensor`.
    """

    # Placeholders; each instance is given its own.
    label_space = SemanticKittiReader.label_space
    sensor = SemanticKittiReader.sensor

    def __init__(
        self,
        root: str | Path,
        split: str,
        label_space: LabelSpace,
        conventions: Conventions,
        label_field: str | None,
        sensor: Sensor = SemanticKittiReader.sensor,
    ) -> None:
        self.root = existing_folder(root)
        self.label_space = label_space
        self.sensor = sensor
        self.label_field = label_field
        self.conventions = self._stated = conventions
        if (folder := self.root / split).is_dir():
            scans, others = find_clouds(folder)
            frame_ids = [(split / path.relative_to(folder)).as_posix() for path in scans]
            self.notes = left_out_notes(path for path in others if path.suffix != ".label")
        else:
            listing = folder if folder.is_file() else Path(split)
            if not listing.expanduser().is_file():
                raise DataError(
                    f"{self.root} has no folder {split}. Put scans in its train/ and val/, or "
                    "give a text file of their paths as the split."
                )
            frame_ids = read_frame_list(str(listing), ())
        if not frame_ids:
            raise DataError(" ".join([f"{folder} holds no scans. Put them there.", *self.notes]))
        super().__init__(split, frame_ids, len(frame_ids), self.root)
        with suppress(DataError):  # reading the split reports it
            self.conventions = with_recorded_mount(conventions, self._cloud(frame_ids[0]))

    def check_files(self, frame_id: str, labelled: bool) -> list[Path]:
        if is_bag(path := self.root / frame_id):
            raise DataError(f"{path} is a bag. `ringvox label` makes a file of each of its scans.")
        require_file(path, "Take it off the list.")
        return [path, *filter(None, [label_file(path, self.root)])]

    def frame_key(self, frame_id: str) -> tuple[int, int]:
        """Return the file's size and a hash of its middle, since a copy has another path."""
        path = self.root / frame_id
        size = require_file(path, "Take it off the list.")
        with path.open("rb") as file:
            file.seek(size // 2)
            return size, zlib.crc32(file.read(_KEY_BYTES))

    def survey(self) -> tuple[dict[str, Path], list[str], list[Oddity]]:
        """Read and check every frame of the split.

        Returns the notes on what was inferred about the files, each with the first scan that it
        applies to; the names of the classes that no point has; and the oddities.
        """
        inferred: dict[str, Path] = {}
        seen = torch.zeros(len(self.label_space.names), dtype=torch.bool)

        def read(frame_id: str) -> None:
            scan, notes, *_ = self._read(frame_id, labelled=True)
            self.checked(Frame(frame_id, scan))
            inferred.setdefault("; ".join(notes), self.root / frame_id)
            seen[scan.labels] = True

        oddities = screen(tqdm(self.frame_ids, "Reading", leave=False, disable=None, delay=2), read)
        names = self.label_space.names
        absent = [name for name, had in zip(names[1:], seen[1:], strict=True) if not had]
        return inferred, absent, oddities

    def likely_ids(self) -> tuple[tuple[int, ...], ...]:
        """Guess which ids the files use for each class of `label_space`.

        They are either the label space's raw ids, or the ids 0, 1, ... that `ringvox label` writes.
        If both fit, .label files and a user's own classes are taken to have raw ids.
        """
        raw = self.label_space.raw_ids
        written = tuple((label,) for label in range(len(raw)))
        found: set[float] = set()
        for frame_id in self.spread(_SAMPLED_SCANS).frame_ids:
            cloud = self._cloud(frame_id)
            ids, field = self._truth(cloud)
            if field in cloud.predicted:
                return written
            found.update(np.unique(ids[ids > 0]).tolist())
        prefers_raw = field is None or self.label_space.benchmark == "folder"
        candidates = [raw, written] if prefers_raw else [written, raw]
        return min(candidates, key=lambda ids: len(found.difference(*ids)))

    @cached_property
    def model_labelled(self) -> bool:  # type: ignore[override]
        """True if a sampled file holds ringvox's own predictions, without corrections."""
        with suppress(DataError):  # reading the split reports it
            clouds = map(self._cloud, self.spread(_SAMPLED_SCANS).frame_ids)
            return any(_is_uncorrected_prediction(cloud, self._truth(cloud)) for cloud in clouds)
        return False

    def frame(self, frame_id: str, labelled: bool = True) -> Frame:
        return Frame(frame_id, self._read(frame_id, labelled).scan, provenance=self.provenance)

    def scan(self, frame_id: str) -> Scan:
        return self.frame(frame_id, labelled=False).scan

    def truth(self, frame_id: str) -> Tensor:
        labels = self.frame(frame_id).scan.labels
        assert labels is not None
        return labels

    def write_prediction(self, folder: Path, frame_id: str, prediction: Labels) -> None:
        raise ConfigError("A folder of scans has no benchmark's format. Use `ringvox label`.")

    def _cloud(self, frame_id: str) -> Cloud:
        with options_spelled(_OPTION):
            return read_cloud(self.root / frame_id, self.conventions.columns)

    def _truth(self, cloud: Cloud) -> RawLabels:
        return read_truth(cloud, self.label_field, label_file(Path(cloud.source), self.root))

    def _read(self, frame_id: str, labelled: bool) -> AdaptedScan:
        """Read a file into the sensor's frame, with notes on what was inferred about it."""
        cloud = self._cloud(frame_id)
        truth = self._truth(cloud) if labelled or self.label_field in cloud.columns else None
        with options_spelled(_OPTION):
            inputs = cloud if truth is None else without_labels(cloud, truth, self.conventions)
            conventions = with_recorded_mount(self._stated, cloud)
            adapted = adapt_scan(inputs, conventions, self.sensor)
        if conventions != self._stated:
            adapted.notes.append("the mount is the one that `label` used")
        if truth is None or not labelled:
            return adapted
        classes = classes_of(cloud, truth, self.label_space)[adapted.scan.source_index]
        origin = f"labels are read from {truth.field or 'a .label file'}"
        if _is_uncorrected_prediction(cloud, truth):
            origin += ", which is ringvox's own prediction, UNCORRECTED"
        scan = replace(adapted.scan, labels=classes)
        return adapted._replace(scan=scan, notes=[origin, *adapted.notes])


def _is_uncorrected_prediction(cloud: Cloud, truth: RawLabels) -> bool:
    return truth.field in cloud.predicted and cloud.is_unedited_copy
