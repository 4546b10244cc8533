"""`ringvox densify` on a user's own drives."""

import re
from argparse import ArgumentParser, Namespace
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import torch
import yaml
from tqdm import tqdm

from ringvox.cli.drives import Progress, drive_options, typed_conventions
from ringvox.datasets import NuScenesReader, SemanticKittiReader
from ringvox.datasets.label_spaces import label_space_of
from ringvox.drives.densify import Densifier
from ringvox.drives.recorded import RecordedDrive
from ringvox.drives.recording import Recording, group_files, open_recordings, require_bag_for_topic
from ringvox.drives.targets import COMPLETION, have_raw_ids, target_for
from ringvox.errors import ConfigError, DataError
from ringvox.inference.sidecars import CLASSES, classes_for, voxel_size_of, with_written_ids
from ringvox.io.clouds import Cloud, find_clouds, is_bag
from ringvox.io.clouds.cloud import has_return
from ringvox.io.documents import parse_yaml
from ringvox.io.manifest import Manifest, made_within, state_of
from ringvox.scans.conventions import AXES, recorded_mount, sensor_xyz
from ringvox.scans.labels import (
    Truth,
    classes_of,
    label_file,
    read_any_labels,
    without_labels,
)
from ringvox.sensors import Conventions
from ringvox.structures import LabelSpace

_RAW_IDS = {"semantickitti": SemanticKittiReader, "nuscenes": NuScenesReader}


class Densifying(NamedTuple):
    frames: int
    written: Iterator[int]  # each frame's count of voxels
    recipe: str  # up to the folder's name
    unread: int = 0  # scans


def add_label_options(parser: ArgumentParser) -> None:
    add = parser.add_argument_group("the labels of your own drives").add_argument
    add("--range", type=float, nargs="+", help="metres each way; or the lowest and highest x y z")
    add("--voxel_size", type=float, help="in metres")
    add("--label_field", help="by default a .label file, `label`, or what `ringvox label` added")
    add(
        "--classes",
        help='names for the ids 1, 2, ...; or with ids: "{road: [40], car: [10]}"; or '
        + " or ".join(_RAW_IDS),
    )
    add("--ignored", help='ids that have no class, such as "[0, 99]"; by default 0')
    add("--movable", nargs="*", help="the classes that may move; by default told by their names")
    add("--overwrite", action="store_true", default=None, help="replace another run's labels")


def densify_drives(root: Path, manifest: Manifest, options: Namespace) -> Densifying:
    scans = root / "seg" if (root / "seg" / CLASSES).is_file() else root  # of a joint model
    paths, others = find_clouds(scans, [manifest.folder])
    if copies := made_within(root):
        print(f"Left out, since ringvox made them of the drive: {min(copies)} and its like.")
    paths = [path for path in paths if path not in copies]
    groups = group_files(paths or [scans], options.poses is not None)
    require_bag_for_topic(groups, options.topic)
    job = _Job(
        root, manifest, options, paths + [p for p in others if p.suffix in (".txt", ".label")]
    )
    files = sum(not is_bag(path) for group in groups for path in group)
    with tqdm(desc="Reading", total=files, leave=False, disable=None) as bar, _as_options():
        progress = Progress(bar)
        drives = [group for group in groups if group[1:] or is_bag(group[0])]
        for group in drives or groups[:1]:
            with open_recordings(group, None if drives[1:] else root, options.topic) as recordings:
                if (drives[1:] or recordings[1:]) and job.drive_options.pose_file:
                    raise ConfigError(f"{root} has several drives. With a file of poses, give one.")
                for recording in recordings:
                    job.read(recording, progress)
    if job.densifier is None:
        raise DataError(f"{root} holds no drive. Give a bag, or a folder of numbered scans.")
    if job.densifier.model_labelled:
        print("The scans are model-labelled, and scores on these labels will say so.")
    (splits, same_place), failed = job.densifier.splits(), progress.faults.total()
    if same_place:
        print("There is no room for a gap before the validation frames, and scores will say so.")
    recipe = "ringvox fit -c occ/finetune --init_from CKPT --data.root"
    return Densifying(sum(map(len, splits.values())), job.densifier.written(failed), recipe, failed)


class _Job:
    def __init__(
        self, root: Path, manifest: Manifest, options: Namespace, files: list[Path]
    ) -> None:
        self.root, self.manifest, self.options = root, manifest, options
        self.typed, self.drive_options = typed_conventions(options), drive_options(options)
        self.conventions = Conventions(**self.typed)
        stated = {n: v for n, v in vars(options).items() if n not in ("root", "out", "overwrite")}
        state = state_of([*files, *filter(None, [self.drive_options.pose_file])])
        self.facts = {"inputs": [manifest.relative(root)], "state": state, "options": stated}
        self.densifier: Densifier | None = None

    def read(self, recording: Recording, progress: Progress) -> None:
        options, columns = self.options, self.conventions.columns
        samples = recording.samples(columns, range(len(recording)))
        samples = samples or {n: read() for n, read in recording.clouds(columns, [0])}  # it raises
        if any(map(voxel_size_of, samples.values())):
            return
        recorded = recorded_mount(next(iter(samples.values())))
        self.conventions = Conventions(**recorded).updated(**self.typed)
        stated = {*recorded, *self.typed} - (set() if self.conventions.tilt else {"tilt"})
        space = self._label_space(recording, samples)
        target = target_for(
            space, options.movable, options.benchmark, options.range, options.voxel_size
        )
        if self.densifier and target != self.densifier.target:
            raise DataError(f"{recording} has other classes than the drives before it. Give one.")
        densifier = self.densifier or Densifier(
            self.manifest, self.facts, options.overwrite, target
        )
        drive = RecordedDrive(
            recording, target.sensor, self.conventions, stated, self.drive_options
        )
        if not drive.is_drive:
            progress.bar.write(f"{recording} is left out. {' '.join(drive.notes)}")
            return
        if self.densifier is None:
            progress.bar.write(str(target))
        self.densifier = densifier
        densifier.start_drive(drive.mount.conventions)
        for step in progress.steps(drive, drive.wanted):
            cloud, path, labels = step.cloud, recording.path(step.number), None
            if space is None:
                with progress.carrying_on(path, stops=True):
                    adapted = step.adapted(drive.mount, target.sensor)
                    densifier.add(adapted, torch.ones(len(adapted.scan)), step.fix)
                    progress.say_once(cloud.source, adapted.notes)
                continue
            with progress.carrying_on(path, stops=True), _as_options():
                if (labels := self._labels(cloud, path)) is None:
                    raise DataError(f"{cloud.source} has no labels, as the others do. Add them.")
            if labels is None:
                continue
            truth, predicted = labels
            ids = with_written_ids(space) if predicted and not options.classes else space
            inputs = replace(step, cloud=without_labels(cloud, truth, self.conventions))
            adapted = inputs.adapted(drive.mount, target.sensor)
            densifier.add(
                adapted, classes_of(cloud, truth, ids)[adapted.scan.source_index], step.fix
            )
            densifier.model_labelled |= predicted
            origin = f"labels are read from {truth.field or 'a .label file'}"
            progress.say_once(cloud.source, [origin, *adapted.notes])

    def _labels(self, cloud: Cloud, path: Path) -> tuple[Truth, bool] | None:
        file = None if cloud.envelope else label_file(path, self.root.parent)
        return read_any_labels(cloud, self.options.label_field, file)

    def _label_space(self, recording: Recording, samples: dict[int, Cloud]) -> LabelSpace | None:
        """As given; or by the table that `label` wrote; or a benchmark's, if the ids are its."""
        options, labelled, faults = self.options, dict[int, tuple[Truth, bool]](), []
        for number, cloud in samples.items():
            try:
                if found := self._labels(cloud, recording.path(number)):
                    labelled[number] = found
            except DataError as error:
                faults.append(error)
        if not labelled and (faults or options.classes or options.ignored):
            raise next(iter(faults), DataError(f"{recording} has no labels. Give --label_field."))
        if not labelled:
            return None
        ignored = list(_parsed(options.ignored, "ignored")) if options.ignored else [0]
        if not all(isinstance(each, int) for each in ignored):
            raise ConfigError(f'--ignored is {options.ignored}. Give ids, such as "[0, 99]".')
        if options.classes and options.classes not in _RAW_IDS:
            try:
                return label_space_of(_parsed(options.classes, "classes"), ignored)
            except TypeError:
                raise ConfigError(
                    'Give --classes each name\'s ids as a list: "{car: [10]}".'
                ) from None
        name = options.classes or (
            "semantickitti" if options.benchmark in (None, COMPLETION) else "nuscenes"
        )
        first = min(labelled)
        table = None if options.classes else classes_for(samples[first], recording.path(first))
        space = table or _RAW_IDS[name].label_space
        more = tuple(ignored) if options.ignored else ()
        classed = (tuple(n for n in each if n not in more) for each in space.raw_ids[1:])
        space = replace(space, raw_ids=(space.raw_ids[0] + more, *classed))
        scans = (
            (sensor_xyz(samples[n], self.conventions), t.ids) for n, (t, _) in labelled.items()
        )
        scans = ((xyz[has_return(xyz)], ids[has_return(xyz)]) for xyz, ids in scans)
        if (
            table
            or options.classes
            or (not labelled[first][1] and have_raw_ids(space, scans, AXES[self.conventions.up]))
        ):
            return space
        raise DataError(
            f"{recording} has ids that are not shown to be those of {name}. Name them, as in "
            f'--classes "{{road: [1], car: [2]}}"; or if they are, give --classes {name}.'
        )


def _parsed(text: str, option: str) -> list | dict:
    with suppress(yaml.YAMLError):
        if isinstance(value := parse_yaml(text, f"--{option}"), list | dict):
            return value
    raise ConfigError(f"--{option} is {text}. Give a list in brackets, as --help shows.")


@contextmanager
def _as_options() -> Iterator[None]:
    """The faults of labels name the options of `fit`, which are these with `data.` before them."""
    try:
        yield
    except (DataError, ConfigError) as error:
        raise type(error)(re.sub(r"(?<= )--data\.", "--", str(error))) from None
