"""A folder of the user's own labelled scans. A frame id is a file's path under the root."""

import re
from dataclasses import replace
from pathlib import Path

import numpy as np
from torch import Tensor
from tqdm import tqdm

from ringvox.datasets.own.conventions import adapt, find_column
from ringvox.datasets.reader import Reader, existing_folder, read_frame_list
from ringvox.datasets.semantickitti import SemanticKittiReader
from ringvox.errors import ConfigError, DataError
from ringvox.io.binary import read_ids, require_file
from ringvox.io.clouds import Cloud, find_clouds, is_bag, read_clouds
from ringvox.sensors import Conventions
from ringvox.structures import Frame, Labels, LabelSpace, Scan


class FolderReader(Reader):
    """A split is a subfolder of the root, or a text file of paths under it."""

    label_space = SemanticKittiReader.label_space  # until the user's classes replace it
    sensor = SemanticKittiReader.sensor  # scans are brought into its frame

    def __init__(
        self,
        root: str | Path,
        split: str,
        label_space: LabelSpace,
        conventions: Conventions,
        label_field: str | None,
    ) -> None:
        self.root, self.label_space = existing_folder(root), label_space
        self.conventions, self.label_field = conventions, label_field
        if (self.root / split).is_dir():
            frame_ids = [
                (split / path.relative_to(self.root / split)).as_posix()
                for path in find_clouds(self.root / split)
            ]
        else:
            listing = self.root / split if (self.root / split).is_file() else Path(split)
            if not listing.expanduser().is_file():
                raise DataError(
                    f"{self.root} has no folder {split}. Put scans in its train/ and val/, or "
                    "give a text file of their paths as the split."
                )
            frame_ids = read_frame_list(str(listing), ())
        if not frame_ids:
            raise DataError(f"{self.root / split} holds no scan files. Put the scans there.")
        super().__init__(split, frame_ids, len(frame_ids), self.root)

    def check_files(self, frame_id: str, labelled: bool) -> list[Path]:
        if is_bag(path := self.root / frame_id):
            raise DataError(f"{path} is a bag. `ringvox label` makes a file of each of its scans.")
        require_file(path, "Take it off the list.")
        return [path, *filter(Path.exists, [path.with_suffix(".label")])]

    def require_every_class(self) -> None:
        """Read the whole split. A class without a point means that the ids are not as listed."""
        frames = tqdm(self.frame_ids, "Reading", leave=False, disable=None, delay=2)
        seen = {int(label) for frame_id in frames for label in self.truth(frame_id).unique()}
        for label, name in enumerate(self.label_space.names):
            if label and label not in seen:
                raise DataError(
                    f"No point of the split {self.split} has the class {name}, whose ids are "
                    f"{list(self.label_space.raw_ids[label])}. Give each class its own, like "
                    '--data.classes "{ground: [0], car: [1]}", and check --data.label_field.'
                )

    def frame(self, frame_id: str, labelled: bool = True, backwards: bool = False) -> Frame:
        cloud = self._cloud(frame_id)
        try:
            scan, _ = adapt(
                cloud.columns, self.conventions, self.sensor, cloud.source, cloud.intensity_bits
            )
        except DataError as error:  # which names the options as `ringvox label` has them
            raise DataError(
                re.sub(" --(?=origin|units|intensity_)", " --data.conventions.", str(error))
            ) from None
        labels = self._classes(cloud)[scan.source_index] if labelled else None
        return Frame(frame_id, replace(scan, labels=labels), provenance=self.provenance)

    def scan(self, frame_id: str) -> Scan:
        return self.frame(frame_id, labelled=False).scan

    def truth(self, frame_id: str) -> Tensor:
        labels = self.frame(frame_id).scan.labels
        assert labels is not None
        return labels

    def write_prediction(self, folder: Path, frame_id: str, prediction: Labels) -> None:
        raise ConfigError("A folder of scans has no benchmark's format. Use `ringvox label`.")

    def _cloud(self, frame_id: str) -> Cloud:
        return next(read_clouds(self.root / frame_id))

    def _classes(self, cloud: Cloud) -> Tensor:
        """From the named field, or a SemanticKITTI-style file beside it, or a usual field."""
        path, count = Path(cloud.source), len(next(iter(cloud.columns.values())))
        beside = path.with_suffix(".label").exists()
        usual = () if beside else ("label", "labels", "class", "classification")
        if field := find_column(cloud.columns, self.label_field, usual, cloud.source):
            ids = cloud.columns[field]
        else:
            remedy = (
                f"Put uint32 ids there, or name a field of {path.name} with --data.label_field."
            )
            ids = read_ids(path.with_suffix(".label"), "<u4", path, count, remedy).astype(np.uint16)
        classes = self.label_space.classes_of(ids)
        if (classes < 0).any():
            raise DataError(
                f"{path} has the label {ids[classes.numpy() < 0][0]:g}, which no class has. "
                "Add it to --data.classes or --data.ignored."
            )
        return classes
