"""The check of nuScenes' tables, scans, images and lidarseg labels, and of its occupancy labels.

Sweeps, images and each kind of label are downloads of their own. Having none of one is a note;
having some makes each one that is missing a fault.
"""

from functools import partial
from pathlib import Path

from torch import Tensor

from ringvox.datasets.findings import Findings, class_counts, require_alignment, require_sound
from ringvox.datasets.nuscenes.benchmarks import OCCUPANCY_READERS
from ringvox.datasets.nuscenes.classes import NUSCENES
from ringvox.datasets.nuscenes.drive import NuScenesDrive, versions_in
from ringvox.datasets.nuscenes.index import UNOFFICIAL, VERSIONS
from ringvox.datasets.nuscenes.lidarseg import ALL
from ringvox.datasets.nuscenes.occupancy import NuScenesOccupancyReader
from ringvox.datasets.nuscenes.tables import read_table
from ringvox.errors import DataError
from ringvox.io.images import read_image


def check(root: Path, occupancy_root: str | None) -> Findings:
    findings = Findings(f"nuScenes in {root}")
    for version in versions_in(root):
        findings.each("tables", sorted((root / version).glob("[!.]*.json")), _check_table)
        with findings.noting_faults():
            drive = NuScenesDrive(root, version)
            if drive.on_disk([UNOFFICIAL]):
                _Split(root, ALL, occupancy_root, findings).check()
                findings.notes.append(f"some scenes are in no official split; `{ALL}` has them.")
                continue
            for split, official in VERSIONS[version].items():
                if drive.on_disk([split]):
                    _Split(root, split, occupancy_root, findings).check()
                else:
                    findings.splits.append((split, 0, official))
    if not findings.faults and not any(found for _, found, _ in findings.splits):
        findings.faults.add(f"{root} has no scans. Unpack the sensor data download there.")
    findings.notes = list(dict.fromkeys(findings.notes))
    return findings


def _check_table(path: Path) -> None:
    records = read_table(path.parent, path.stem)
    lidarseg = (path.parents[1] / "lidarseg" / path.parent.name).is_dir()
    if path.stem == "category" and lidarseg and not all("index" in record for record in records):
        raise DataError(
            f"{path} is the one from before lidarseg, without class ids. "
            "Unpack the lidarseg download again, and let it replace this file."
        )


class _Split:
    """The scenes of a split that have any key frame on disk."""

    def __init__(
        self, root: Path, split: str, occupancy_root: str | None, findings: Findings
    ) -> None:
        self.readers = [each(root, split, occupancy_root, sweeps=0) for each in OCCUPANCY_READERS]
        self.reader = reader = self.readers[0]
        self.findings = findings
        self.drive, self.index = reader.drive, reader.drive.index
        scenes = {self.index.key_frames[token].scene_token for token in reader.frame_ids}
        self.frames = {t: f for t, f in self.index.key_frames.items() if f.scene_token in scenes}

    def check(self) -> None:
        reader, findings = self.reader, self.findings
        findings.count_split(reader)
        findings.each("key frames", [frame.row for frame in self.frames.values()], self._scan)
        self._check_images()
        occupancy = reader.split != "test" and self._check_labels()
        sweeps = self._sweeps()
        if occupancy or any(self.drive.scan_path(row).is_file() for row in sweeps):
            findings.each("sweeps", sweeps, self._sweep)
        elif sweeps:
            findings.notes.append("there are no sweeps, which only occupancy needs.")

    def _check_labels(self) -> bool:
        """Whether there are any for occupancy."""
        reader, findings, tokens = self.reader, self.findings, list(self.frames)
        present = [r for r in self.readers if any(r.truth_path(t).is_file() for t in tokens)]
        for each in present:
            counts = findings.each(each.title, tokens, partial(_count_voxels, each))
            findings.count_classes(each.label_space, counts)
        if not (occupancy := bool(present)):
            folders = ", ".join(dict.fromkeys(str(each.occupancy_root) for each in self.readers))
            findings.notes.append(f"there are no occupancy labels in {folders}.")
        if any(reader.label_path(token).is_file() for token in tokens):
            counts = findings.each("labels", tokens, lambda t: class_counts(reader.point_labels(t)))
            findings.count_classes(NUSCENES, counts)
        elif occupancy:
            findings.notes.append("there are no lidarseg labels, which only segmentation needs.")
        else:
            with findings.noting_faults():
                reader.point_labels(tokens[0])
        return occupancy

    def _check_images(self) -> None:
        rows = self.index.image_rows[[frame.number for frame in self.frames.values()]]
        images = [
            (
                self.reader.root / self.index.image_filenames[row].decode(),
                self.index.image_sizes[row],
            )
            for row in rows[rows >= 0]
        ]
        if any(path.is_file() for path, _ in images):
            self.findings.each("images", images, lambda i: bool(read_image(i[0], i[1], (1, 1))))
        else:
            self.findings.notes.append("there are no images, which only the fusion recipes need.")

    def _sweeps(self) -> list[int]:
        keys = {frame.row for frame in self.frames.values()}
        sweeps = []
        for row in keys:
            while (row := int(self.index.previous[row])) >= 0 and row not in keys:
                sweeps.append(row)
        return sweeps

    def _scan(self, row: int) -> None:
        require_sound(self.drive, row)

    def _sweep(self, row: int) -> None:
        self.drive.require_sweep(row)
        self._scan(row)


def _count_voxels(reader: NuScenesOccupancyReader, token: str) -> Tensor:
    labels, _ = reader.read_labels(path := reader.truth_path(token))
    require_alignment(reader.scan(token), labels, path)
    return class_counts(labels.labels)
