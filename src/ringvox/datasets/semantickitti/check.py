"""The check of SemanticKITTI's scans, point labels and scene-completion voxels."""

from contextlib import suppress
from pathlib import Path

from torch import Tensor

from ringvox.datasets.findings import Findings, class_counts, require_alignment, require_sound
from ringvox.datasets.semantickitti.completion import SemanticKittiCompletionReader
from ringvox.datasets.semantickitti.drive import scans_in
from ringvox.datasets.semantickitti.points import MISNAMED, SPLITS, SemanticKittiReader
from ringvox.errors import DataError
from ringvox.io.clouds import SUFFIXES


def check(sequences: Path, occupancy_root: str | None) -> Findings:
    findings = Findings(f"SemanticKITTI in {sequences}")
    for split in ("train", "val", "test"):
        try:
            reader = SemanticKittiReader(sequences, split)
        except DataError:
            findings.splits.append((split, 0, SPLITS[split][1]))
            continue
        findings.count_split(reader)
        _check_points(reader, findings)
        with suppress(DataError):  # the voxels are a download of their own
            _check_voxels(SemanticKittiCompletionReader(sequences, split, occupancy_root), findings)
    _check_names(sequences, findings)
    if not findings.faults and not any(found for _, found, _ in findings.splits):
        findings.faults.add(f"{sequences} has no scans. Unpack KITTI's odometry scans there.")
    if not any("voxels" in name for name, _, _ in findings.splits):
        findings.notes.append("there are no scene-completion voxels, which only occupancy needs.")
    return findings


def _check_names(sequences: Path, findings: Findings) -> None:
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
            require_sound(reader.drive, frame_id)
        return None if reader.split == "test" else class_counts(reader.point_labels(frame_id))

    # A label file tells of a scan that should be there.
    labelled = {
        f"{sequence}/{path.stem}"
        for sequence in {frame_id[:2] for frame_id in reader.frame_ids}
        for path in (reader.sequences / sequence / "labels").glob("[0-9]" * 6 + ".label")
    }
    if counts := findings.each(reader.split, sorted({*reader.frame_ids, *labelled}), inspect):
        findings.count_classes(reader.label_space, counts)


def _check_voxels(reader: SemanticKittiCompletionReader, findings: Findings) -> None:
    def inspect(frame_id: str) -> Tensor | None:
        scan = reader.scan(frame_id)
        if reader.split == "test":
            reader.require_unshifted(frame_id)
            return None
        truth = reader.truth(frame_id)
        real = truth.map(lambda column: column[truth.labels < len(reader.label_space.names)])
        require_alignment(scan, real, reader.truth_path(frame_id))
        return class_counts(truth.labels)

    findings.count_split(reader, ", voxels")
    if counts := findings.each(f"{reader.split} voxels", reader.frame_ids, inspect):
        findings.count_classes(reader.label_space, counts)
