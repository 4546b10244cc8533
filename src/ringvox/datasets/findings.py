"""What a check gathers."""

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field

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


@dataclass
class Findings:
    title: str
    splits: list[tuple[str, int, int]] = field(default_factory=list)  # frames found, and expected
    classes: dict[LabelSpace, Tensor] = field(default_factory=dict)  # counts of each
    notes: list[str] = field(default_factory=list)
    faults: set[str] = field(default_factory=set)

    @contextmanager
    def noting_faults(self) -> Iterator[None]:
        try:
            yield
        except DataError as error:
            self.faults.add(str(error))

    def each(self, what: str, items: Sequence, inspect: Callable) -> list:
        """What `inspect` gives for each item that is sound."""

        def attempt(item: object) -> object:
            with self.noting_faults():
                return inspect(item)
            return None

        with ThreadPoolExecutor(os.cpu_count()) as pool:
            results = tqdm(pool.map(attempt, items), what, len(items), False, disable=None)
            return [result for result in results if result is not None]

    def count_split(self, reader: Reader, suffix: str = "") -> None:
        self.splits.append((reader.split + suffix, len(reader.frame_ids), reader.official_frames))

    def count_classes(self, label_space: LabelSpace, counts: Iterable[Tensor]) -> None:
        self.classes[label_space] = sum(counts, self.classes.get(label_space, class_counts()))

    def print(self) -> None:
        console = Console(markup=False, emoji=False, highlight=False)
        console.print(self.title, soft_wrap=True)
        table = Table(
            "split", Column("frames", justify="right"), Column("official", justify="right")
        )
        for name, found, expected in self.splits:
            table.add_row(name, f"{found:,}", f"{expected:,}")
        if self.splits:
            console.print(table)
        if self.classes:
            console.print(self._frequencies())
        if any(found < expected for _, found, expected in self.splits):
            console.print("Note: this is a subset, so its scores will not be the benchmark's.")
        for note in self.notes:
            console.print(f"Note: {note}", soft_wrap=True)
        for fault in sorted(self.faults):
            console.print(f"Fault: {fault}", soft_wrap=True)

    def _frequencies(self) -> Table:
        units = [
            f"% of voxels\n{space.benchmark}" if space.grid else "% of points"
            for space in self.classes
        ]
        names = max((space.names for space in self.classes), key=len)
        table = Table("class", *(Column(unit, justify="right") for unit in units))
        shares = [100 * counts / counts.sum().clamp(min=1) for counts in self.classes.values()]
        for label, name in enumerate(["ignored", *names[1:]]):
            table.add_row(name, *(f"{share[label]:.2f}" for share in shares))
        return table


def class_counts(labels: Tensor | None = None) -> Tensor:
    """Of each class, with noise as class 0."""
    labels = torch.zeros(0, dtype=torch.long) if labels is None else labels
    return torch.bincount(labels.masked_fill(labels == NOISE, 0), minlength=NOISE)


def require_sound(drive: Drive, key: object) -> None:
    if not len(drive.scan(key)):
        raise DataError(f"{drive.scan_path(key)} is empty. Unpack or download it again.")
    require_width(drive.scan_path(key), len(drive.fields))


def require_alignment(scan: Scan, occupancy: Occupancy, path: object) -> None:
    """Swapped x and y columns stay inside a square grid; only the scan gives them away."""
    voxels, labelled = occupancy.grid.locate(scan.xyz), occupancy.dense() != 0
    voxels = voxels[occupancy.grid.contains(voxels)].unique(dim=0)
    x, y, z = voxels.unbind(1)
    as_given, swapped = (int(labelled[a, b, z].sum()) for a, b in ((x, y), (y, x)))
    if len(voxels) > 100 and swapped > max(len(voxels) / 2, 1.5 * as_given):
        raise DataError(
            f"{path} has x and y swapped: {as_given / len(voxels):.0%} of the scan lies in it, and "
            f"{swapped / len(voxels):.0%} once they are exchanged. Unpack the original labels."
        )
