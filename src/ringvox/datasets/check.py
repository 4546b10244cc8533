"""The parts of `ringvox check` that all datasets share."""

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import torch
from rich.console import Console
from rich.table import Column, Table
from torch import Tensor
from tqdm import tqdm

from ringvox.datasets.drive import Drive
from ringvox.datasets.reader import Reader
from ringvox.errors import DataError
from ringvox.io.binary import require_width
from ringvox.structures import NOISE, LabelSpace, Occupancy, Scan

_FEWEST_VOXELS_TO_JUDGE = 100  # that a scan must hit before its labels are called swapped
_SWAPPED_OVERLAP_RATIO = 1.5  # how much better the labels must fit with x and y exchanged


@dataclass
class Findings:
    """The result of checking one dataset: frame counts, class counts, notes and faults."""

    title: str
    splits: list[tuple[str, int, int]] = field(default_factory=list)  # name, found, official
    classes: dict[LabelSpace, Tensor] = field(default_factory=dict)  # points or voxels by class
    notes: list[str] = field(default_factory=list)
    faults: set[str] = field(default_factory=set)

    @contextmanager
    def noting_faults(self) -> Iterator[None]:
        """Record a `DataError` of the block as a fault, and carry on."""
        try:
            yield
        except DataError as error:
            self.faults.add(str(error))

    def inspect_all(self, title: str, items: Sequence, inspect: Callable) -> list:
        """Call `inspect` on each item in threads, and return its results other than None.

        A `DataError` is recorded as a fault. `title` labels the progress bar.
        """

        def attempt(item: object) -> object:
            with self.noting_faults():
                return inspect(item)
            return None

        with ThreadPoolExecutor(os.cpu_count()) as pool:
            results = tqdm(pool.map(attempt, items), title, len(items), leave=False, disable=None)
            return [result for result in results if result is not None]

    def count_split(self, reader: Reader, suffix: str = "") -> None:
        """Add a row for the reader's split to the table of frame counts."""
        self.splits.append((reader.split + suffix, len(reader), reader.official_frames))

    def count_classes(self, label_space: LabelSpace, counts: Iterable[Tensor]) -> None:
        """Add the `class_counts` of some frames to the totals of a label space."""
        zeros = torch.zeros(NOISE, dtype=torch.long)
        self.classes[label_space] = sum(counts, self.classes.get(label_space, zeros))

    def require_frames(self, fault: str) -> None:
        """Record `fault` if no split has a frame, unless another fault may explain that."""
        if not self.faults and not any(found for _, found, _ in self.splits):
            self.faults.add(fault)

    def print(self) -> None:
        """Print the tables, then the notes, then the faults."""
        console = Console(markup=False, emoji=False, highlight=False)
        console.print(self.title, soft_wrap=True)
        if self.splits:
            console.print(self._split_table())
        if self.classes:
            console.print(self._class_table())
        if any(found < official for _, found, official in self.splits):
            console.print("Note: this is a subset, so its scores will not be the benchmark's.")
        for note in dict.fromkeys(self.notes):
            console.print(f"Note: {note}", soft_wrap=True)
        for fault in sorted(self.faults):
            console.print(f"Fault: {fault}", soft_wrap=True)

    def _split_table(self) -> Table:
        table = Table("split", *(Column(name, justify="right") for name in ("frames", "official")))
        for name, found, official in self.splits:
            table.add_row(name, f"{found:,}", f"{official:,}")
        return table

    def _class_table(self) -> Table:
        table = Table("class")
        for space in self.classes:
            heading = f"% of voxels\n{space.benchmark}" if space.grid else "% of points"
            table.add_column(heading, justify="right")
        names = max((space.names for space in self.classes), key=len)
        percentages = [100 * counts / counts.sum().clamp(min=1) for counts in self.classes.values()]
        for label, name in enumerate(["ignored", *names[1:]]):
            table.add_row(name, *(f"{column[label]:.2f}" for column in percentages))
        return table


def check_through_readers(
    name: str,
    readers: Iterable[type[Reader]],
    splits: Sequence[str],
    root: Path,
    occupancy_root: str | None,
) -> Findings:
    """Check a dataset by reading every frame of each split with each of its readers.

    A split that does not open, or that has no labels at all, gets a note and is no fault.
    """
    findings = Findings(f"{name} in {root}")
    for reader_class in readers:
        space = reader_class.label_space
        options = {"occupancy_root": occupancy_root} if occupancy_root and space.grid else {}
        for split in splits:
            try:
                reader = reader_class.open(root, split, **options)
            except DataError as error:
                findings.notes.append(str(error))
                continue
            findings.count_split(reader, f", {space.benchmark}")
            labelled = any(map(reader.has_truth, reader.frame_ids))
            inspect = partial(_check_frame, reader, labelled)
            counts = findings.inspect_all(split, reader.frame_ids, inspect)
            if labelled:
                findings.count_classes(space, counts)
            else:
                findings.notes.append(f"the split {split} has no labels of {space.benchmark}.")
    findings.require_frames(f"{root} has no scans. Unpack the dataset there.")
    return findings


def _check_frame(reader: Reader, labelled: bool, frame_id: str) -> Tensor | None:
    """Read and check one frame, and return its class counts if it is labelled."""
    reader.check_files(frame_id, labelled)
    frame = reader.checked(reader.frame(frame_id, labelled), labelled)
    labels = frame.occupancy.labels if frame.occupancy else frame.scan.labels
    return None if labels is None else class_counts(labels)


def class_counts(labels: Tensor) -> Tensor:
    """Count (N,) labels by class, with noise counted as class 0. Returns (255,)."""
    return torch.bincount(labels.masked_fill(labels == NOISE, 0), minlength=NOISE)


def require_sound_scan(drive: Drive, key: object) -> None:
    """Raise if a scan's file is empty, damaged, implausible, or has other columns."""
    if not len(drive.scan(key)):
        raise DataError(f"{drive.scan_path(key)} is empty. Unpack or download it again.")
    require_width(drive.scan_path(key), len(drive.fields))


def require_unswapped_axes(scan: Scan, occupancy: Occupancy, path: Path) -> None:
    """Raise if the labels read from `path` fit the scan much better with x and y exchanged.

    Swapped columns stay inside a square grid, so only the scan can reveal them.
    """
    voxels = occupancy.grid.locate(scan.xyz)
    voxels = voxels[occupancy.grid.contains(voxels)].unique(dim=0)
    if len(voxels) <= _FEWEST_VOXELS_TO_JUDGE:
        return
    x, y, z = voxels.unbind(1)
    labelled = occupancy.dense() != 0
    as_given = int(labelled[x, y, z].sum())
    swapped = int(labelled[y, x, z].sum())
    if swapped > max(len(voxels) / 2, _SWAPPED_OVERLAP_RATIO * as_given):
        raise DataError(
            f"{path} has x and y swapped: {as_given / len(voxels):.0%} of the scan lies in it, and "
            f"{swapped / len(voxels):.0%} once they are exchanged. Unpack the original labels."
        )
