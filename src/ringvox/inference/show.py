"""`ringvox.show`: draw a benchmark's frame, or files and bags that may have been labelled."""

import math
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal, get_args

import numpy as np
import torch
from numpy.typing import NDArray

from ringvox.datasets import NuScenesReader, Reader, open_benchmark
from ringvox.datasets.nuscenes.classes import OPENOCCUPANCY, SURROUNDOCC
from ringvox.datasets.predictions import predictions_in
from ringvox.drives.mount import nearest_axis
from ringvox.drives.recording import Recording, group_files, open_recordings, require_bag_for_topic
from ringvox.drives.tf import BagFrames, travel_in_body_frame
from ringvox.errors import ConfigError, DataError
from ringvox.inference.inputs import require_choice
from ringvox.inference.outputs import (
    class_table_folder,
    classes_beside,
    classes_for,
    voxel_size_of,
    with_written_ids,
)
from ringvox.io.clouds import SUFFIXES, Cloud, find_clouds, is_bag
from ringvox.io.clouds.cloud import Columns, has_return
from ringvox.io.files import readable, replacing
from ringvox.io.pose_files import POSES, as_matrices, read_rows
from ringvox.io.voxels import Axes, read_occupancy
from ringvox.scans.conventions import AXES
from ringvox.scans.plausibility import (
    USUAL_SPREAD,
    collecting_oddities,
    likely_units,
    middle_and_spread,
)
from ringvox.sensors import UNITS
from ringvox.structures import LabelSpace
from ringvox.viz import page, picture
from ringvox.viz.camera import View
from ringvox.viz.scene import (
    Scene,
    bare_scene,
    coarsened,
    confidence_scene,
    heading_of,
    labelled_scene,
    side_by_side,
)

Colouring = Literal["class", "confidence"]
LevelAxis = Literal["x", "y", "-x", "-y"]

_FAR = 100.0  # metres; a scene further out is moved to the origin, or float32 would round visibly
_USUAL_VOXEL_SIZE = 0.3  # metres
_GRID_ENDINGS = tuple(f"{suffix}.npy" for suffix in SUFFIXES)  # as `label` names grids
_MAX_PAGE_FRAMES = 300  # a browser holds a whole page in memory
_MAX_PAGE_POINTS = 15_000_000
_MAX_VOXELS = 2_000_000  # in a picture; a long drive's map has many more


def show(
    source: str | Path,
    out: str | Path | Sequence[str | Path],
    *,
    view: View = "behind",
    frame: int | str | None = None,
    colour: Colouring | None = None,
    truth: str | None = None,
    topic: str | None = None,
    forward: LevelAxis | None = None,
    units: str | None = None,
    root: str | Path | None = None,
    predictions: str | Path | Sequence[str | Path] | None = None,
    split: str | Path | None = None,
    occupancy_root: str | Path | None = None,
) -> list[Path]:
    """Draw a scan, a grid, a map or a drive, as the command `ringvox show` does.

    The options from `colour` to `units` are only for files, and the later ones for a benchmark.

    Args:
        source: A file, a folder or a bag; or with `root`, a benchmark or a `Reader`'s import path.
        out: One or more files that end in `.png`, `.pdf` or `.html`. A page plays a whole drive.
        view: Where to look from: `behind` or `above`.
        frame: A benchmark's frame id, or the number of a drive's scan from 0. By default the first.
        colour: Colour the points by `class` (the default) or by `confidence`.
        truth: The field that has the true ids, as the model's training files had them.
        topic: The topic to read from a bag. By default it is the first.
        forward: The axis that points ahead. By default it is the direction of travel.
        units: The units of x, y and z. By default m, or for labelled files what their size shows.
        root: The folder of the benchmark's dataset.
        predictions: A folder of predictions or a run directory, to draw beside the truth. Several
            are drawn side by side.
        split: The split that has the frame: an official name or a file of ids. By default `val`.
        occupancy_root: The folder of the occupancy labels, if they are not in their usual place.

    Returns:
        The files that were written.

    Raises:
        ConfigError: An option cannot work. The message spells it as the command line does.
        DataError: The source cannot be read, or lacks what an option asks for.
        WriteError: A file cannot be written.
    """
    paths = _as_paths(out)
    if unknown := [path for path in paths if path.suffix.lower() not in (".png", ".pdf", ".html")]:
        raise ConfigError(f"--out is {unknown[0]}. Give a name that ends in .png, .pdf or .html.")
    require_choice("view", view, get_args(View))
    require_choice("colour", colour, get_args(Colouring))
    require_choice("forward", forward, get_args(LevelAxis))
    require_choice("units", units, UNITS)

    if root is not None:
        _refuse("files", truth=truth, colour=colour, topic=topic, forward=forward, units=units)
        labels = str(occupancy_root) if occupancy_root else None
        reader = open_benchmark(str(source), str(root), str(split or "val"), labels)
        scene = _frame_scene(reader, frame, _as_paths(predictions or []))
        return _write(lambda: iter([(0.0, scene)]), paths, view)

    _refuse("a benchmark", split=split, occupancy_root=occupancy_root, predictions=predictions)
    if truth and colour == "confidence":
        raise ConfigError("--truth is for classes. Leave it out, or --colour.")
    with first_recording(Path(source).expanduser(), topic) as recording:
        first = str(frame or 0)
        if not first.isdecimal() or int(first) >= len(recording):
            raise ConfigError(
                f"--frame is {first}. For {recording}, give 0 to {len(recording) - 1}."
            )
        scenes = RecordingScenes(recording, truth, colour or "class", forward, units)
        return _write(lambda: scenes.frames(int(first)), paths, view)


def _as_paths(given: str | Path | Sequence[str | Path]) -> list[Path]:
    return [Path(each) for each in ([given] if isinstance(given, str | os.PathLike) else given)]


def _refuse(only_for: str, **options: object) -> None:
    """Raise if one of these options is given, since they are for another kind of source."""
    if given := [name for name, value in options.items() if value]:
        raise ConfigError(f"--{given[0]} is only for {only_for}. Leave it out.")


def _write(
    frames: Callable[[], Iterator[tuple[float, Scene]]], paths: list[Path], view: View
) -> list[Path]:
    """Write the first of the timed scenes to each picture, and all of them to each HTML page."""
    paths = [path.expanduser() for path in paths]
    for path in paths:
        with replacing(path) as file:
            if path.suffix.lower() == ".html":
                page.write(frames(), file, view)
            else:
                picture.write(next(frames())[1], file, view, path.suffix.lower()[1:])
    return paths


def _frame_scene(reader: Reader, frame: int | str | None, predictions: list[Path]) -> Scene:
    """Make the scene of a benchmark's frame, with its truth and any predictions."""
    frame_id = str(frame or reader.frame_ids[0])
    if frame_id not in reader.frame_ids:
        raise DataError(f"The split {reader.split} has no frame {frame_id}. Give its --split.")
    with collecting_oddities() as oddities:  # an odd frame is one that users want to look at
        scan = reader.scan(frame_id)
        truth = None if reader.split == "test" else reader.truth(frame_id)
    for oddity in oddities:
        print(oddity.description)
    space = reader.label_space
    predicted = {
        readable(str(path)): reader.read_prediction(predictions_in(path, space.task), frame_id)
        for path in predictions
    }
    title = f"{space.benchmark} {frame_id}"
    if reader.synthetic:
        title += " (synthetic)"
    heading = heading_of(space, reader.sensor)
    if len(predicted) > 1:
        panels = predicted if truth is None else predicted | {"truth": truth}
        return side_by_side(title, scan.xyz, panels, space, heading)
    prediction = next(iter(predicted.values()), None)
    return labelled_scene(title, scan.xyz, prediction, truth, space, heading)


@contextmanager
def first_recording(path: Path, topic: str | None) -> Iterator[Recording]:
    """Open a file, a folder's first drive or scan, or a bag's topic.

    The default topic is the first that `label` gave classes, or else the first of point clouds.
    """
    group = group_files([path] if is_bag(path) else find_clouds(path)[0] or [path])[0]
    require_bag_for_topic([group], topic)
    with open_recordings(group, path if path.is_dir() else None, topic) as (recording, *_):
        labelled = list(recording.bags[0].remarks) if recording.bags and not topic else []
        yield replace(recording, topic=labelled[0]) if labelled else recording


@dataclass(frozen=True)
class RecordingScenes:
    """Makes scenes of a recording's scans or grids. The other fields are options of `show`."""

    recording: Recording
    truth_field: str | None = None
    colouring: Colouring = "class"
    forward: LevelAxis | None = None
    units: str | None = None

    def frames(self, first: int = 0) -> Iterator[tuple[float, Scene]]:
        """Yield each scan's time and scene, from `first` on, thinned to what a page can hold."""
        recording = self.recording
        heading = self._heading()
        count = len(recording) - first
        step = 1  # until the first scene shows how large they are
        for number, read in recording.clouds(None, range(first, len(recording))):
            if (number - first) % step:
                continue
            path = recording.path(number)
            try:
                scene = self._grid_scene(path) or self._cloud_scene(path, read())
            except DataError as error:
                if number == first:
                    raise
                print(f"Left out: {error}", file=sys.stderr)
                continue
            if number == first:
                points = count * sum(len(panel.xyz) for panel in scene.panels)
                step = math.ceil(max(count / _MAX_PAGE_FRAMES, points / _MAX_PAGE_POINTS))
            if heading is not None:
                scene = replace(scene, heading=heading)
            yield float(recording.seconds[number]), scene

    def _heading(self) -> float | None:
        """Return the angle from x to `forward` or to the direction of travel, in radians."""
        recording = self.recording
        ahead = AXES[self.forward] if self.forward else None
        with suppress(DataError, ValueError):  # a picture can do without it
            if ahead is None and recording.bags:
                candidates = BagFrames(recording).pose_candidates(None)
                declared = (each for each in candidates if each.declared and not each.in_map)
                ahead = next((travel_in_body_frame(each.poses) for each in declared), None)
            elif ahead is None and (path := _written_poses(recording.paths[0])):
                ahead = travel_in_body_frame(as_matrices(read_rows(path)))
        if ahead is None or np.linalg.norm(ahead) < 1:
            return None
        x, y, _ = AXES[nearest_axis(ahead, besides="z")]
        return math.atan2(y, x)

    def _grid_scene(self, path: Path) -> Scene | None:
        """Make the scene of a .npy of voxels, ours or a benchmark's; None for any other file."""
        label_space = classes_beside(path) if path.name.endswith(_GRID_ENDINGS) else None
        if path.suffix == ".npz":
            raise DataError(
                f"{path} is no scan. For Occ3D's files, give: show occ3d ROOT PREDICTIONS."
            )
        axes: Axes = "zyx"
        if not label_space and path.suffix == ".npy" and path.parent.name == "occupancy":
            label_space = OPENOCCUPANCY
        if not label_space and path.name.endswith(".pcd.bin.npy") and path.parent.name == "samples":
            label_space = SURROUNDOCC
            axes = "xyz"
        if not (label_space and label_space.grid):
            return None
        if self.colouring == "confidence" or self.truth_field:
            raise DataError(
                f"{path} is a grid, which has only classes. Leave out --colour and --truth."
            )
        voxels = read_occupancy(path, "Give a grid that ringvox wrote.", label_space, axes)
        grid = voxels.grid
        scale = self._metres_per_unit(grid.voxel_size, _USUAL_VOXEL_SIZE)
        size, corner = grid.voxel_size * scale, np.array(grid.origin) * scale
        far = bool(np.abs(corner).max() > _FAR)
        if far:
            corner = -size * np.array(grid.shape) / 2
        voxels = replace(voxels, grid=replace(grid, origin=tuple(corner.tolist()), voxel_size=size))
        scene = labelled_scene(path.name, torch.zeros(0, 3), voxels, None, label_space)
        return replace(scene, voxel_size=size, heading=_usual_heading(label_space), shifted=far)

    def _cloud_scene(self, path: Path, cloud: Cloud) -> Scene:
        """Make the scene of a cloud of points or of voxel centres, in metres near the origin."""
        columns = {name.lower(): column for name, column in cloud.columns.items()}
        for name in filter(None, [*"xyz", self.truth_field]):
            if name.lower() not in columns:
                raise DataError(f"{path} has no field {name}. It has: {', '.join(cloud.columns)}.")
        stored = np.stack([columns[axis] for axis in "xyz"], 1).astype(np.float64)
        returns = has_return(stored)
        stored = stored[returns]
        label, confidence = _added_field(columns, "label"), _added_field(columns, "confidence")
        label_space = classes_for(cloud, path) if label else None

        voxel_size = voxel_size_of(cloud)
        middle, spread = middle_and_spread(stored) if len(stored) else (np.zeros(3), 0.0)
        if voxel_size:
            scale = self._metres_per_unit(voxel_size, _USUAL_VOXEL_SIZE)
        elif label_space and spread:
            scale = self._metres_per_unit(spread, USUAL_SPREAD)
        else:
            scale = UNITS[self.units or "m"]  # an unlabelled file may be a survey, of any size
        far = bool(np.abs(middle).max() * scale > _FAR)
        xyz = torch.from_numpy((stored - middle if far else stored) * scale).float()

        title = cloud.source.replace(str(path), path.name)
        if self.colouring == "confidence":
            if confidence is None:
                raise DataError(f"{path} has no confidence. Leave out --colour.")
            scene = confidence_scene(title, xyz, columns[confidence][returns])
        elif label and label_space:
            truth = None
            if field := self.truth_field:
                truth = _classes(columns[field.lower()][returns], label_space, path, field)
            written = with_written_ids(label_space)
            prediction = _classes(columns[label][returns], written, path, label)
            scene = labelled_scene(title, xyz, prediction, truth, label_space)
        elif self.truth_field:
            raise DataError(f"{path} has no labels with a classes.csv. Run `ringvox label` first.")
        else:
            scene = bare_scene(title, xyz)
        size = voxel_size * scale if voxel_size else None
        scene = replace(scene, voxel_size=size, heading=_usual_heading(label_space), shifted=far)
        return coarsened(scene, _MAX_VOXELS)

    def _metres_per_unit(self, length: float, usual_metres: float) -> float:
        """Return the metres in `units`, or else in the unit that brings `length` nearest usual."""
        return UNITS[self.units or likely_units(length, usual_metres)]


def _added_field(columns: Columns, name: str) -> str | None:
    """Find the last column with this name, which `label` may have prefixed with `ringvox_`."""
    matching = [each for each in columns if each.replace("ringvox_", "") == name]
    return matching[-1] if matching else None


def _classes(ids: NDArray, label_space: LabelSpace, path: Path, field: str) -> torch.Tensor:
    """Map the (N,) ids in a file's field to classes, or raise if one has no class."""
    classes = label_space.classes_of(ids)
    if (classes < 0).any():
        raise DataError(f"{path} has ids in {field} that its classes.csv lacks. Add them there.")
    return classes


def _written_poses(path: Path) -> Path | None:
    """Find the poses.txt that `label` wrote for a copy: beside it, or at the output's top."""
    top = class_table_folder(path)
    if top is None:
        return None
    folders = [path.parent, top]
    if top.name in ("seg", "occ"):  # a joint model's
        folders.append(top.parent)
    return next((each / POSES for each in folders if (each / POSES).is_file()), None)


def _usual_heading(label_space: LabelSpace | None) -> float:
    """Return the heading in radians of the benchmark that has these classes; by default along x."""
    nuscenes = NuScenesReader.label_space
    alike = label_space and label_space.names[1 : len(nuscenes.names)] == nuscenes.names[1:]
    return heading_of(nuscenes, NuScenesReader.sensor) if alike else 0.0
