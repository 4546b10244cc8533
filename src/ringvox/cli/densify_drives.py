"""`ringvox densify` on a user's own drives."""

import re
from argparse import ArgumentParser, Namespace
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import yaml
from tqdm import tqdm

from ringvox.cli.drives import Progress, typed_conventions
from ringvox.datasets import READERS, NuScenesReader, Reader, SemanticKittiReader
from ringvox.datasets.label_spaces import label_space_of
from ringvox.datasets.own.densify import Densifier, movable_classes
from ringvox.datasets.own.playback import Playback
from ringvox.datasets.own.recording import (
    Recording,
    group_files,
    open_recordings,
    require_bag_for_topic,
)
from ringvox.datasets.own.truth import (
    Truth,
    classes_of,
    label_file,
    read_any_labels,
    without_labels,
)
from ringvox.errors import ConfigError, DataError
from ringvox.inference.sidecars import CLASSES, classes_for, voxel_size_of, with_written_ids
from ringvox.io.clouds import Cloud, find_clouds, is_bag
from ringvox.io.documents import parse_yaml
from ringvox.sensors import Conventions
from ringvox.structures import LabelSpace

_COMPLETION = "semantickitti-completion"


class Densifying(NamedTuple):
    frames: int
    written: Iterator[int]  # each frame's count of voxels
    recipe: str  # up to the folder's name
    unread: int = 0  # scans


def add_label_options(parser: ArgumentParser) -> None:
    add = parser.add_argument_group("the labels of your own drives").add_argument
    add("--label_field", help="by default a .label file, `label`, or what `ringvox label` added")
    add("--classes", help='names for the ids 1, 2, ...; or with ids: "{road: [40], car: [10]}"')
    add("--ignored", help='ids that have no class, such as "[0, 99]"; by default 0')
    add("--movable", nargs="*", help="the classes that may move; by default told by their names")


def densify_drives(root: Path, out: Path, options: Namespace) -> Densifying:
    scans = root / "seg" if (root / "seg" / CLASSES).is_file() else root  # of a joint model
    groups = group_files(find_clouds(scans, [out])[0] or [scans], options.poses is not None)
    require_bag_for_topic(groups, options.topic)
    job = _Job(root, out, options)
    files = sum(not is_bag(path) for group in groups for path in group)
    with tqdm(desc="Reading", total=files, leave=False, disable=None) as bar, _as_options():
        progress = Progress(bar)
        drives = [group for group in groups if group[1:] or is_bag(group[0])]
        for group in drives or groups[:1]:
            with open_recordings(group, None if drives[1:] else root, options.topic) as recordings:
                if (drives[1:] or recordings[1:]) and Path(options.poses or "").is_file():
                    raise ConfigError(f"{root} has several drives. With a file of poses, give one.")
                for recording in recordings:
                    job.read(recording, progress)
    if job.densifier is None:
        raise DataError(f"{root} holds no drive. Give a bag, or a folder of numbered scans.")
    if job.densifier.model_labelled:
        print("The scans are model-labelled, and scores on these labels will say so.")
    frames, written = sum(map(len, job.densifier.splits().values())), job.densifier.written()
    recipe = "ringvox fit -c occ/finetune --init_from CKPT --data.root"
    return Densifying(frames, written, recipe, progress.faults.total())


class _Job:
    def __init__(self, root: Path, out: Path, options: Namespace) -> None:
        self.root, self.out, self.options = root, out, options
        self.typed = typed_conventions(options)
        self.densifier: Densifier | None = None
        self._names: tuple[str, ...] = ()

    def read(self, recording: Recording, progress: Progress) -> None:
        conventions, path = Conventions(**self.typed), recording.paths[0]
        playback = Playback(recording, self.options.poses, conventions)
        if (first := playback.first) is None:
            first = next(recording.clouds(conventions.columns))()  # which raises
        if voxel_size_of(first):
            return
        space = self._label_space(first, path, self._labels(first, Path(first.source))[1])
        if not playback.is_drive:
            progress.bar.write(f"{recording} is left out. {' '.join(playback.notes)}")
            return
        densifier = self.densifier = self.densifier or self._new_densifier(space, progress)
        if space.names[1:] != self._names:
            raise DataError(f"{recording} has other classes than the drives before it. Give one.")
        mount = playback.mount(self.typed, densifier.sensor)
        densifier.start_drive(mount.conventions)
        for step in progress.steps(playback, mount.description):
            path, labels = recording.path(step.number), None
            with progress.carrying_on(path, stops=True), _as_options():
                labels = self._labels(step.cloud, path)
            if labels is None:
                continue
            truth, predicted = labels
            ids = with_written_ids(space) if predicted and not self.options.classes else space
            inputs = replace(step, cloud=without_labels(step.cloud, truth, conventions))
            adapted = inputs.adapted(mount, densifier.sensor)
            classes = classes_of(step.cloud, truth, ids)[adapted.scan.source_index]
            densifier.add(adapted, classes, step.fix)
            densifier.model_labelled |= predicted
            origin = f"labels are read from {truth.field or 'a .label file'}"
            progress.say_once(step.cloud.source, [origin, *adapted.notes])

    def _labels(self, cloud: Cloud, path: Path) -> tuple[Truth, bool]:
        file = None if cloud.envelope else label_file(path, self.root.parent)
        return read_any_labels(cloud, self.options.label_field, file)

    def _label_space(self, cloud: Cloud, path: Path, predicted: bool) -> LabelSpace:
        """As given; or by the table that `label` wrote; or with a benchmark's raw ids."""
        options = self.options
        ignored = list(_parsed(options.ignored, "ignored")) if options.ignored else [0]
        if options.classes:
            try:
                return label_space_of(_parsed(options.classes, "classes"), ignored)
            except TypeError:
                raise ConfigError(
                    'Give --classes each name\'s ids as a list: "{car: [10]}".'
                ) from None
        if (space := classes_for(cloud, path)) is None and predicted:
            raise DataError(f"{path} has no {CLASSES} beside it. Name the classes with --classes.")
        on_kitti = options.benchmark in (None, _COMPLETION)
        space = space or (SemanticKittiReader if on_kitti else NuScenesReader).label_space
        more = tuple(ignored) if options.ignored else ()
        classed = (tuple(n for n in each if n not in more) for each in space.raw_ids[1:])
        return replace(space, raw_ids=(space.raw_ids[0] + more, *classed))

    def _new_densifier(self, space: LabelSpace, progress: Progress) -> Densifier:
        self._names, options = space.names[1:], self.options
        on_kitti = self._names == SemanticKittiReader.label_space.names[1:]
        name = options.benchmark or (_COMPLETION if on_kitti else "openoccupancy")
        benchmark: type[Reader] = READERS[name]
        movable = movable_classes(space) if options.movable is None else options.movable
        progress.bar.write(
            f"The grid is that of {name}. The classes are {', '.join(self._names)}. "
            f"Of those, these may move: {', '.join(movable) or 'none'}."
        )
        return Densifier(self.out, benchmark, space, movable)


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
