"""`Dataset`: what a dataset's folder gives to the commands, and the loop of `ringvox densify`."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from ringvox.datasets.check import Findings, check_through_readers
from ringvox.datasets.reader import DENSIFIED_MARKER, Reader
from ringvox.errors import ConfigError
from ringvox.io.files import write_file
from ringvox.structures import Occupancy


class DensifiedFrame(NamedTuple):
    """The occupancy labels that were made for one frame."""

    occupancy: Occupancy
    write: Callable[[Path], None]  # writes them under a labels folder, in the benchmark's layout


@dataclass(frozen=True)
class Dataset:
    """A built-in dataset. Each folder defines one, and `DATASETS` lists them.

    Args:
        name: The dataset's name, in lower case.
        readers: A reader class for each benchmark. The first for a task is that task's default.
        splits: The names of the official splits.
        find: Returns the dataset's top folder at or near a root, or None if it is not there.
        check_files: Checks the top folder and an optional occupancy root for `ringvox check`. By
            default every frame is read through the readers.
        make_occupancy: Makes the labels for `ringvox densify`. It takes an occupancy reader class,
            a root and a split, and returns the number of frames and an iterator over them.
        densified_folder: The subfolder of densify's `--out` that is the labels folder.
        write_sample: Writes the generated sample into a folder, with its root at `folder / name`.
    """

    name: str
    readers: tuple[type[Reader], ...]
    splits: tuple[str, ...]
    find: Callable[[Path], Path | None]
    check_files: Callable[[Path, str | None], Findings] | None = None
    make_occupancy: Callable[..., tuple[int, Iterable[DensifiedFrame]]] | None = None
    densified_folder: str = ""
    write_sample: Callable[[Path], None] | None = None

    def check(self, root: Path, occupancy_root: str | None = None) -> Findings:
        """Read every file under the dataset's top folder, and return the counts and faults."""
        if self.check_files:
            return self.check_files(root, occupancy_root)
        return check_through_readers(self.name, self.readers, self.splits, root, occupancy_root)

    def densify(
        self, benchmark: type[Reader], root: str, split: str, out: Path
    ) -> tuple[int, Iterator[int]]:
        """Make a benchmark's occupancy labels for a split, in the folder `out`.

        Returns the number of frames, and an iterator that writes one frame at each step and
        yields its number of voxels that are not free.
        """
        if self.make_occupancy is None:
            raise ConfigError(f"ringvox cannot make labels for {self.name}. Download its own.")
        count, frames = self.make_occupancy(benchmark, root, split)
        return count, self._write_frames(frames, out)

    def _write_frames(self, frames: Iterable[DensifiedFrame], out: Path) -> Iterator[int]:
        folder = out / self.densified_folder
        for number, frame in enumerate(frames):
            if number == 0:  # only now, so that a fault in the inputs leaves no folder behind
                _mark_as_densified(out, folder / DENSIFIED_MARKER)
            frame.write(folder)
            yield len(frame.occupancy.labels)


def _mark_as_densified(out: Path, marker: Path) -> None:
    """Write the marker. `out` must be empty or marked already, so that no download is replaced."""
    if not marker.is_file() and any(out.glob("[!.]*")):
        raise ConfigError(
            f"{out} holds files that densify did not write. Give a new or empty --out."
        )
    write_file(marker, "Made by `ringvox densify`. These are not the benchmark's labels.\n")
