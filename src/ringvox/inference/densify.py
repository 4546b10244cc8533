"""`ringvox.densify`: make occupancy labels for a dataset, or for a user's own drives."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple, Unpack

import torch
import yaml
from tqdm import tqdm

from ringvox.datasets import DATASETS, READERS, NuScenesReader, SemanticKittiReader, recognise
from ringvox.datasets.label_spaces import label_space_of
from ringvox.drives.densify import COMPLETION, Densifier, have_raw_ids, target_for
from ringvox.drives.drive import DriveScan, RecordedDrive
from ringvox.drives.recording import Recording
from ringvox.errors import ConfigError, DataError
from ringvox.inference.inputs import (
    ScanOptions,
    ScanWalker,
    checked_option,
    checked_scan_options,
    require_choice,
)
from ringvox.inference.outputs import (
    CLASSES,
    OutputManifest,
    classes_for,
    voxel_size_of,
    with_written_ids,
)
from ringvox.io.clouds import Cloud, find_clouds, is_bag
from ringvox.io.clouds.cloud import has_return
from ringvox.io.documents import parse_yaml
from ringvox.io.manifest import Manifest, made_within, state_of
from ringvox.options import plain
from ringvox.scans.conventions import AXES, recorded_mount, sensor_xyz
from ringvox.scans.labels import RawLabels, classes_of, label_file, read_any_labels, without_labels
from ringvox.sensors import Conventions
from ringvox.structures import LabelSpace

GRID_BENCHMARKS = [name for name, reader in READERS.items() if reader.label_space.grid]
RAW_ID_READERS = {"semantickitti": SemanticKittiReader, "nuscenes": NuScenesReader}


@dataclass(frozen=True)
class DensifyResult:
    """The counts and failures of one call of `ringvox.densify`."""

    out: Path
    voxels: list[int]  # the number of occupied voxels in each frame that was written
    recipe: str  # the options that train on the labels, when `out` is put after them
    failed_scans: int = 0  # scans that could not be read, and were left out
    failed: dict[Path, str] = field(default_factory=dict)  # each such input's first error

    @property
    def frames(self) -> int:
        """The number of frames that were written."""
        return len(self.voxels)


def densify(
    root: str | Path,
    out: str | Path,
    *,
    split: str | Path | None = None,
    benchmark: str | None = None,
    range: float | Sequence[float] | None = None,
    voxel_size: float | None = None,
    label_field: str | None = None,
    classes: str | Sequence[str] | Mapping[str, Sequence[int]] | None = None,
    ignored: str | Sequence[int] | None = None,
    movable: Sequence[str] | None = None,
    overwrite: bool = False,
    **options: Unpack[ScanOptions],
) -> DensifyResult:
    """Make occupancy labels by superimposing scans, as the command `ringvox densify` does.

    Progress, and what is inferred about the scans, is printed. The options after `benchmark` are
    for your own drives. Giving one reads even a dataset's folder as such drives.

    Args:
        root: nuScenes with lidarseg, SemanticKITTI, or your own drives: a bag or a folder.
        out: A new folder for the labels.
        split: The frames of a dataset: an official split's name, or a file of frame ids.
        benchmark: The occupancy benchmark whose frame and grid to use. For your own drives, the
            default is a grid that reaches all round the sensor.
        range: The grid's extent in metres: one distance each way, or the lowest x, y and z and
            then the highest.
        voxel_size: The side of a voxel in metres.
        label_field: The field with the class ids. By default a .label file is read, or `label`,
            or the field that `ringvox.label` added.
        classes: Names for the ids 1, 2, ...; or each name's ids, such as `{"road": [40]}`; or
            `semantickitti` or `nuscenes` for that dataset's raw ids.
        ignored: The ids that have no class. The default is 0.
        movable: The names of the classes that may move. By default their names decide.
        overwrite: Replace the labels that another run wrote, if they are unedited.
        **options: `topic`, `poses`, `extrinsic`, `start`, `end`, `every` and the sensor's
            conventions, as `ringvox.label` takes them.

    Returns:
        The number of voxels in each frame, and the scans that were left out.

    Raises:
        ConfigError: An option cannot work, or `out` holds files that may not be replaced. The
            message spells options as the command line does.
        DataError: `root` holds no dataset or drive, or its labels do not fit the classes.
        WriteError: A file cannot be written.
    """
    root, out = Path(root).expanduser(), Path(out).expanduser()
    split = checked_option("split", split)
    require_choice("benchmark", benchmark, GRID_BENCHMARKS)
    if isinstance(movable, str):
        movable = [movable]
    drive_options = {
        "range": checked_option("range", range),
        "voxel_size": checked_option("voxel_size", voxel_size),
        "label_field": checked_option("label_field", label_field),
        "classes": _as_text(classes),
        "ignored": _as_text(ignored),
        "movable": None if movable is None else list(movable),
        **checked_scan_options(options),
    }
    asks_for_drives = overwrite or any(value is not None for value in drive_options.values())
    is_dataset = root.is_dir() and any(dataset.find(root) for dataset in DATASETS)
    if is_dataset and not asks_for_drives:
        return _densify_dataset(root, out, split or "trainval", benchmark)
    if split:
        raise ConfigError("--split is only for a dataset, with no option for drives. Leave it out.")
    with OutputManifest(out) as manifest:
        recorded = {"split": split, "benchmark": benchmark, **drive_options}
        return _DensifyJob(root, manifest, recorded, overwrite).run()


def _densify_dataset(root: Path, out: Path, split: str, benchmark: str | None) -> DensifyResult:
    """Write a dataset's labels in the layout of one of its benchmarks, by default the first."""
    dataset, *_ = recognise(root)
    own = {each.label_space.benchmark: each for each in dataset.readers if each.label_space.grid}
    if not own:
        raise ConfigError(f"{root} is {dataset.name}, which has no occupancy reader. Add one.")
    name = benchmark or next(iter(own))
    if name not in own:
        raise ConfigError(f"{root} is {dataset.name}. Give --benchmark {' or '.join(own)}.")
    frames, written = dataset.densify(own[name], str(root), split, out)
    recipe = f"-c occ/{name.removesuffix('-completion')} --data.occupancy_root"
    return DensifyResult(out, _write_frames(written, frames), recipe)


def _write_frames(written: Iterator[int], frames: int) -> list[int]:
    """Run an iterator that writes frames, with a progress bar. Return each frame's voxel count."""
    return list(tqdm(written, "Densifying", frames, leave=False, disable=None))


class _ScanLabels(NamedTuple):
    """The class ids that a scan's file holds."""

    truth: RawLabels
    predicted: bool  # a model made them


class _SampledRecording(Recording):
    """A recording that reads its sample scans once, though its classes and its poses need them."""

    def __init__(self, recording: Recording) -> None:
        vars(self).update(vars(recording))
        self._samples_read: dict[tuple, dict[int, Cloud]] = {}

    def samples(self, columns: str | None, numbers: Sequence[int]) -> dict[int, Cloud]:
        key = columns, *numbers
        if key not in self._samples_read:
            self._samples_read[key] = super().samples(columns, numbers)
        return self._samples_read[key]


class _DensifyJob:
    """One call of `densify` on a user's drives. `options` has its checked options by name."""

    def __init__(
        self, root: Path, manifest: Manifest, options: dict[str, Any], overwrite: bool
    ) -> None:
        self.root = root
        self.manifest = manifest
        self.options = options
        self.overwrite = overwrite
        scans = root / "seg" if (root / "seg" / CLASSES).is_file() else root  # of a joint model
        paths, others = find_clouds(scans, [manifest.folder])
        if copies := made_within(root):
            print(f"Left out, since ringvox made them of the drive: {min(copies)} and its like.")
        paths = [path for path in paths if path not in copies]
        self.walker = ScanWalker(paths or [scans], options, options["poses"] is not None)
        self.conventions = Conventions(**self.walker.stated)
        files = paths + [path for path in others if path.suffix in (".txt", ".label")]
        if self.walker.pose_file:
            files.append(self.walker.pose_file)
        inputs = [manifest.relative(root)]
        self.job = {"inputs": inputs, "state": state_of(files), "options": options}
        self.densifier: Densifier | None = None  # the first drive makes it

    def run(self) -> DensifyResult:
        """Read every drive, and then write the labels of all."""
        walker = self.walker
        drives = [group for group in walker.groups if len(group) > 1 or is_bag(group[0])]
        several = len(drives) > 1
        with walker.progress_bar("Reading"), _without_data_prefix():
            for group in drives or walker.groups[:1]:
                with walker.open(group, None if several else self.root) as recordings:
                    if (several or len(recordings) > 1) and walker.pose_file:
                        raise ConfigError(
                            f"{self.root} has several drives. With a file of poses, give one."
                        )
                    for recording in recordings:
                        self._read_recording(_SampledRecording(recording))
        if self.densifier is None:
            raise DataError(
                f"{self.root} holds no drive. Give a bag, or a folder of numbered scans."
            )
        if self.densifier.model_labelled:
            print("The scans are model-labelled, and scores on these labels will say so.")
        splits, same_place = self.densifier.splits()
        if same_place:
            print(
                "There is no room for a gap before the validation frames, and scores will say so."
            )
        failures = walker.failures.total()
        voxels = _write_frames(self.densifier.write(failures), sum(map(len, splits.values())))
        recipe = "ringvox fit -c occ/finetune --init_from CKPT --data.root"
        return DensifyResult(self.manifest.folder, voxels, recipe, failures, walker.failed)

    def _read_recording(self, recording: Recording) -> None:
        """Find a recording's classes, poses and mount, and hand its scans to the densifier."""
        options, walker, columns = self.options, self.walker, self.conventions.columns
        samples = recording.samples(columns, range(len(recording)))
        if not samples:  # none can be read, so let the first one raise its error
            samples = {number: read() for number, read in recording.clouds(columns, [0])}
        if any(map(voxel_size_of, samples.values())):  # grids that `label` wrote, and not scans
            return
        recorded = recorded_mount(next(iter(samples.values())))
        self.conventions = Conventions(**recorded).updated(**walker.stated)
        stated = {*recorded, *walker.stated}
        if not self.conventions.tilt:  # stating other axes drops a recorded tilt
            stated.discard("tilt")

        space = self._label_space(recording, samples)
        target = target_for(
            space, options["movable"], options["benchmark"], options["range"], options["voxel_size"]
        )
        if self.densifier and target != self.densifier.target:
            raise DataError(f"{recording} has other classes than the drives before it. Give one.")
        densifier = self.densifier or Densifier(self.manifest, self.job, self.overwrite, target)
        drive = walker.drive(recording, target.sensor, self.conventions, stated)
        if not drive.is_drive:
            walker.bar.write(f"{recording} is left out. {' '.join(drive.notes)}")
            return
        if self.densifier is None:
            walker.bar.write(str(target))
        self.densifier = densifier
        densifier.start_drive(drive.mount.conventions)
        for scan in walker.scans(drive, drive.wanted):
            if space is None:
                self._add_unlabelled(densifier, drive, scan)
            else:
                self._add_labelled(densifier, drive, scan, space)

    def _add_unlabelled(self, densifier: Densifier, drive: RecordedDrive, scan: DriveScan) -> None:
        """Add a scan whose points all get the one class, `occupied`."""
        with self.walker.catching_errors(drive.recording.path(scan.number), only_data=True):
            adapted = scan.adapted(drive.mount, drive.sensor)
            densifier.add(adapted, torch.ones(len(adapted.scan)), scan.stamped)
            self.walker.say_once(scan.cloud.source, adapted.notes)

    def _add_labelled(
        self, densifier: Densifier, drive: RecordedDrive, scan: DriveScan, space: LabelSpace
    ) -> None:
        """Add a scan with its labels. Missing labels fail the scan; an unknown id ends the run."""
        cloud, path = scan.cloud, drive.recording.path(scan.number)
        labels = None
        with self.walker.catching_errors(path, only_data=True), _without_data_prefix():
            labels = self._labels(cloud, path)
            if labels is None:
                raise DataError(f"{cloud.source} has no labels, as the others do. Add them.")
        if labels is None:
            return
        if labels.predicted and not self.options["classes"]:
            space = with_written_ids(space)
        scan = replace(scan, cloud=without_labels(cloud, labels.truth, self.conventions))
        adapted = scan.adapted(drive.mount, drive.sensor)
        classes = classes_of(cloud, labels.truth, space)[adapted.scan.source_index]
        densifier.add(adapted, classes, scan.stamped)
        densifier.model_labelled |= labels.predicted
        origin = f"labels are read from {labels.truth.field or 'a .label file'}"
        self.walker.say_once(cloud.source, [origin, *adapted.notes])

    def _labels(self, cloud: Cloud, path: Path) -> _ScanLabels | None:
        """Read a scan's true labels, or else a model's; None if it has neither."""
        file = None if cloud.envelope else label_file(path, self.root.parent)
        found = read_any_labels(cloud, self.options["label_field"], file)
        return _ScanLabels(*found) if found else None

    def _label_space(self, recording: Recording, samples: dict[int, Cloud]) -> LabelSpace | None:
        """Decide what a recording's ids mean; None if its sample scans have no labels.

        The classes are those that the user gave, or those of the table that `label` wrote, or a
        benchmark's if the ground bears out that the ids are its raw ones.
        """
        classes, ignored = self.options["classes"], self.options["ignored"]
        labelled = self._sample_labels(recording, samples)
        if not labelled:
            if classes or ignored:
                raise DataError(f"{recording} has no labels. Give --label_field.")
            return None
        ignored_ids = tuple(_parse_option("ignored", ignored)) if ignored else ()
        if not all(isinstance(each, int) for each in ignored_ids):
            raise ConfigError(f'--ignored is {ignored}. Give ids, such as "[0, 99]".')
        if classes in RAW_ID_READERS:
            return _ignoring(RAW_ID_READERS[classes].label_space, ignored_ids)
        if classes:
            named = _parse_option("classes", classes)
            try:
                return label_space_of(named, ignored_ids if ignored else [0])
            except TypeError:
                raise ConfigError(
                    'Give --classes each name\'s ids as a list: "{car: [10]}".'
                ) from None

        first = min(labelled)
        if table := classes_for(samples[first], recording.path(first)):
            return _ignoring(table, ignored_ids)
        name = "semantickitti" if self.options["benchmark"] in (None, COMPLETION) else "nuscenes"
        space = _ignoring(RAW_ID_READERS[name].label_space, ignored_ids)
        if not labelled[first].predicted:
            scans = []
            for number, labels in labelled.items():
                xyz = sensor_xyz(samples[number], self.conventions)
                returns = has_return(xyz)
                scans.append((xyz[returns], labels.truth.ids[returns]))
            if have_raw_ids(space, scans, AXES[self.conventions.up]):
                return space
        raise DataError(
            f"{recording} has ids that are not shown to be those of {name}. Name them, as in "
            f'--classes "{{road: [1], car: [2]}}"; or if they are, give --classes {name}.'
        )

    def _sample_labels(
        self, recording: Recording, samples: dict[int, Cloud]
    ) -> dict[int, _ScanLabels]:
        """Read the labels of the sample scans. An error is raised only if none can be read."""
        labelled, errors = {}, []
        for number, cloud in samples.items():
            try:
                if labels := self._labels(cloud, recording.path(number)):
                    labelled[number] = labels
            except DataError as error:
                errors.append(error)
        if errors and not labelled:
            raise errors[0]
        return labelled


def _ignoring(space: LabelSpace, ignored: tuple[int, ...]) -> LabelSpace:
    """Return the label space with these raw ids moved from their classes to class 0."""
    kept = (tuple(raw for raw in ids if raw not in ignored) for ids in space.raw_ids[1:])
    return replace(space, raw_ids=(space.raw_ids[0] + ignored, *kept))


def _as_text(value: object) -> str | None:
    """Write a list or a dict as the YAML text that the command line takes for it."""
    return value if isinstance(value, str | None) else json.dumps(plain(value), ensure_ascii=False)


def _parse_option(name: str, text: str) -> list | dict:
    """Parse an option's YAML text, which must be a list or a mapping."""
    with suppress(yaml.YAMLError):
        value = parse_yaml(text, f"--{name}")
        if isinstance(value, list | dict):
            return value
    raise ConfigError(f"--{name} is {text}. Give a list in brackets, as --help shows.")


@contextmanager
def _without_data_prefix() -> Iterator[None]:
    """Rewrite `--data.NAME` as `--NAME` in errors, since the label readers name `fit`'s options."""
    try:
        yield
    except (DataError, ConfigError) as error:
        raise type(error)(re.sub(r"(?<= )--data\.", "--", str(error))) from None
