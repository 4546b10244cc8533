"""SemanticKITTI, with its segmentation and scene-completion benchmarks, and its `ringvox check`."""

from contextlib import suppress
from pathlib import Path

from torch import Tensor

from ringvox.datasets.check import (
    Findings,
    class_counts,
    require_sound_scan,
    require_unswapped_axes,
)
from ringvox.datasets.dataset import Dataset
from ringvox.datasets.semantickitti import densify, sample
from ringvox.datasets.semantickitti.readers import (
    MISNAMED,
    SIX_DIGITS,
    SPLITS,
    SemanticKittiCompletionReader,
    SemanticKittiReader,
    find_sequences,
    scans_in,
)
from ringvox.errors import DataError
from ringvox.io.clouds import SUFFIXES


def _check_files(sequences: Path, occupancy_root: str | None) -> Findings:
    findings = Findings(f"SemanticKITTI in {sequences}")
    for split in ("train", "val", "test"):
        try:
            reader = SemanticKittiReader(sequences, split)
        except DataError:
            findings.splits.append((split, 0, SPLITS[split][1]))
            continue
        _check_points(reader, findings)
        with suppress(DataError):  # the voxels are a download of their own
            _check_voxels(SemanticKittiCompletionReader(sequences, split, occupancy_root), findings)
    _check_names(sequences, findings)
    findings.require_frames(f"{sequences} has no scans. Unpack KITTI's odometry scans there.")
    if not any("voxels" in name for name, _, _ in findings.splits):
        findings.notes.append("there are no scene-completion voxels, which only occupancy needs.")
    return findings


def _check_names(sequences: Path, findings: Findings) -> None:
    """Report the sequences and the files that the splits leave out because of their names."""
    official = {f"{number:02d}" for numbers, _ in SPLITS.values() for number in numbers}
    for sequence in sorted(folder.parent for folder in sequences.glob("[!.]*/velodyne")):
        if sequence.name not in official:
            findings.notes.append(
                f"{sequence} is left out, as the splits have the sequences 00 to 21. Give it one "
                "of those names, or with any two digits, list its frames in a split file."
            )
        for path in scans_in(sequence)[1]:
            if path.suffix.lower() in SUFFIXES:
                findings.faults.add(f"{path} is left out, as {MISNAMED}. Rename it and its labels.")
            else:
                findings.notes.append(f"{path} is left out, as it is not a scan.")


def _check_points(reader: SemanticKittiReader, findings: Findings) -> None:
    def inspect(frame_id: str) -> Tensor | None:
        with findings.noting_faults():
            require_sound_scan(reader.drive, frame_id)
        return None if reader.split == "test" else class_counts(reader.truth(frame_id))

    findings.count_split(reader)
    frame_ids = set(reader.frame_ids)
    # A label file reveals a scan that is missing.
    for sequence in {frame_id[:2] for frame_id in reader.frame_ids}:
        paths = (reader.sequences / sequence / "labels").glob(f"{SIX_DIGITS}.label")
        frame_ids.update(f"{sequence}/{path.stem}" for path in paths)
    if counts := findings.inspect_all(reader.split, sorted(frame_ids), inspect):
        findings.count_classes(reader.label_space, counts)


def _check_voxels(reader: SemanticKittiCompletionReader, findings: Findings) -> None:
    def inspect(frame_id: str) -> Tensor | None:
        scan = reader.scan(frame_id)
        if reader.split == "test":
            reader.require_unshifted(frame_id)
            return None
        truth = reader.truth(frame_id)
        is_class = truth.labels < len(reader.label_space.names)
        without_noise = truth.map(lambda column: column[is_class])
        require_unswapped_axes(scan, without_noise, reader.truth_path(frame_id))
        return class_counts(truth.labels)

    findings.count_split(reader, ", voxels")
    if counts := findings.inspect_all(f"{reader.split} voxels", reader.frame_ids, inspect):
        findings.count_classes(reader.label_space, counts)


DATASET = Dataset(
    name="semantickitti",
    readers=(SemanticKittiReader, SemanticKittiCompletionReader),
    splits=tuple(SPLITS),
    find=find_sequences,
    check_files=_check_files,
    make_occupancy=densify.make_occupancy,
    densified_folder="sequences",
    write_sample=sample.write,
)
