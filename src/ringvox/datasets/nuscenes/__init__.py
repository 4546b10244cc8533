"""nuScenes, with lidarseg, OpenOccupancy, Occ3D and SurroundOcc, and its `ringvox check`.

Sweeps, images and each kind of label are separate downloads. The check gives a note for one that
is wholly absent; if it is partly there, each missing file is a fault.
"""

from collections.abc import Sequence
from functools import partial
from pathlib import Path

from torch import Tensor

from ringvox.datasets.check import (
    Findings,
    class_counts,
    require_sound_scan,
    require_unswapped_axes,
)
from ringvox.datasets.dataset import Dataset
from ringvox.datasets.nuscenes import densify, sample
from ringvox.datasets.nuscenes.drive import (
    UNOFFICIAL,
    VERSIONS,
    KeyFrame,
    NuScenesDrive,
    find_tables,
    read_table,
    versions_in,
)
from ringvox.datasets.nuscenes.occupancy import OCCUPANCY_READERS, NuScenesOccupancyReader
from ringvox.datasets.nuscenes.readers import ALL, SPLITS, NuScenesReader
from ringvox.errors import DataError
from ringvox.io.images import read_image


def _check_files(root: Path, occupancy_root: str | None) -> Findings:
    findings = Findings(f"nuScenes in {root}")
    for version in versions_in(root):
        findings.inspect_all("tables", sorted((root / version).glob("[!.]*.json")), _check_table)
        with findings.noting_faults():
            drive = NuScenesDrive(root, version)
            if drive.on_disk([UNOFFICIAL]):
                _check_split(root, ALL, occupancy_root, findings)
                findings.notes.append(f"some scenes are in no official split; `{ALL}` has them.")
                continue
            for split, official in VERSIONS[version].items():
                if drive.on_disk([split]):
                    _check_split(root, split, occupancy_root, findings)
                else:
                    findings.splits.append((split, 0, official))
    findings.require_frames(f"{root} has no scans. Unpack the sensor data download there.")
    return findings


def _check_table(path: Path) -> None:
    records = read_table(path.parent, path.stem)
    has_lidarseg = (path.parents[1] / "lidarseg" / path.parent.name).is_dir()
    if path.stem == "category" and has_lidarseg and not all("index" in each for each in records):
        raise DataError(
            f"{path} is the one from before lidarseg, without class ids. "
            "Unpack the lidarseg download again, and let it replace this file."
        )


def _check_split(root: Path, split: str, occupancy_root: str | None, findings: Findings) -> None:
    """Check all files of the split's scenes that have at least one key frame on disk."""
    points = NuScenesReader(root, split)
    voxels = [each(root, split, occupancy_root, sweeps=0) for each in OCCUPANCY_READERS]
    drive = points.drive
    scenes = {points.key_frame(token).scene_token for token in points.frame_ids}
    frames = [frame for frame in drive.index.key_frames.values() if frame.scene_token in scenes]
    findings.count_split(points)
    keys = [frame.row for frame in frames]
    findings.inspect_all("key frames", keys, partial(require_sound_scan, drive))
    _check_images(drive, frames, findings)
    has_voxels = False
    if split != "test":
        tokens = [frame.token for frame in frames]
        has_voxels = _check_voxels(voxels, tokens, findings)
        _check_point_labels(points, tokens, findings, required=not has_voxels)
    _check_sweeps(drive, set(keys), findings, required=has_voxels)


def _check_images(drive: NuScenesDrive, frames: list[KeyFrame], findings: Findings) -> None:
    def inspect(row: int) -> None:
        read_image(drive.image_path(row), drive.index.image_sizes[row], (1, 1))

    rows = drive.index.image_rows[[frame.number for frame in frames]]
    listed = rows[rows >= 0].tolist()
    if any(drive.image_path(row).is_file() for row in listed):
        findings.inspect_all("images", listed, inspect)
    else:
        findings.notes.append("there are no images, which only the fusion recipes need.")


def _check_voxels(
    readers: Sequence[NuScenesOccupancyReader], tokens: list[str], findings: Findings
) -> bool:
    """Check each occupancy benchmark that has any labels, and say whether there is one."""

    def inspect(reader: NuScenesOccupancyReader, token: str) -> Tensor:
        path = reader.truth_path(token)
        labels, _ = reader.read_labels(path)
        require_unswapped_axes(reader.scan(token), labels, path)
        return class_counts(labels.labels)

    present = [reader for reader in readers if any(map(reader.has_truth, tokens))]
    for reader in present:
        counts = findings.inspect_all(reader.title, tokens, partial(inspect, reader))
        findings.count_classes(reader.label_space, counts)
    if not present:
        folders = ", ".join(dict.fromkeys(str(reader.occupancy_root) for reader in readers))
        findings.notes.append(f"there are no occupancy labels in {folders}.")
    return bool(present)


def _check_point_labels(
    reader: NuScenesReader, tokens: list[str], findings: Findings, required: bool
) -> None:
    if any(map(reader.has_truth, tokens)):
        counts = findings.inspect_all("labels", tokens, lambda t: class_counts(reader.truth(t)))
        findings.count_classes(reader.label_space, counts)
    elif required:
        with findings.noting_faults():
            reader.truth(tokens[0])  # one fault, which names a missing file
    else:
        findings.notes.append("there are no lidarseg labels, which only segmentation needs.")


def _check_sweeps(drive: NuScenesDrive, keys: set[int], findings: Findings, required: bool) -> None:
    """Check the scans that lead up to the key frames `keys`."""

    def inspect(row: int) -> None:
        drive.require_sweep(row)
        require_sound_scan(drive, row)

    sweeps = []
    for row in keys:
        while (row := int(drive.index.previous[row])) >= 0 and row not in keys:
            sweeps.append(row)
    if required or any(drive.scan_path(row).is_file() for row in sweeps):
        findings.inspect_all("sweeps", sweeps, inspect)
    elif sweeps:
        findings.notes.append("there are no sweeps, which only occupancy needs.")


DATASET = Dataset(
    name="nuscenes",
    readers=(NuScenesReader, *OCCUPANCY_READERS),
    splits=(*SPLITS, ALL),
    find=find_tables,
    check_files=_check_files,
    make_occupancy=densify.make_occupancy,
    write_sample=sample.write,
)
