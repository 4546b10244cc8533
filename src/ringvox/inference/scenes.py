"""What `ringvox show` draws: a benchmark's frame, or files and bags that may have been labelled."""

import math
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Literal

import numpy as np
import torch

from ringvox.datasets import NuScenesReader, Reader
from ringvox.datasets.nuscenes.classes import OPENOCCUPANCY, SURROUNDOCC
from ringvox.datasets.predictions import predictions_in
from ringvox.drives.bag_frames import BagFrames
from ringvox.drives.mount import nearest_axis
from ringvox.drives.recording import (
    Recording,
    group_files,
    open_recordings,
    require_bag_for_topic,
)
from ringvox.drives.trajectory import travel_of
from ringvox.errors import DataError
from ringvox.inference.sidecars import (
    CLASSES,
    classes_beside,
    classes_for,
    voxel_size_of,
    with_written_ids,
)
from ringvox.io.clouds import SUFFIXES, Cloud, find_clouds, is_bag
from ringvox.io.clouds.cloud import has_return
from ringvox.io.pose_files import POSES, as_matrices, read_rows
from ringvox.io.voxel_rows import Axes, read_occupancy
from ringvox.scans.conventions import AXES
from ringvox.scans.plausibility import (
    USUAL_SPREAD,
    collecting_oddities,
    likely_units,
    middle_and_spread,
)
from ringvox.sensors import UNITS, Axis
from ringvox.structures import LabelSpace
from ringvox.viz.scene import (
    Scene,
    bare_scene,
    coarsened,
    confidence_scene,
    heading_of,
    labelled_scene,
)

Colouring = Literal["class", "confidence"]

_FAR = 100.0  # from the origin; beyond it things are drawn nearer, or float32 would show as steps
_USUAL_VOXEL = 0.3  # metres
_GRID_NAMES = tuple(f"{suffix}.npy" for suffix in SUFFIXES)  # as `label` names them
_MOST_FRAMES, _MOST_ITEMS = 300, 15_000_000  # in a page, which a browser holds whole
_MOST_VOXELS = 2_000_000  # in a picture; a long drive's map has many more


def frame_scene(reader: Reader, frame_id: str | None, predictions: Path | None = None) -> Scene:
    frame_id = frame_id or reader.frame_ids[0]
    if frame_id not in reader.frame_ids:
        raise DataError(f"The split {reader.split} has no frame {frame_id}. Give its --split.")
    with collecting_oddities() as oddities:  # an odd frame is one that users want to look at
        scan = reader.scan(frame_id)
        truth = None if reader.split == "test" else reader.truth(frame_id)
    for oddity in oddities:
        print(oddity.description)
    folder = predictions and predictions_in(predictions, reader.label_space.task)
    prediction = reader.read_prediction(folder, frame_id) if folder else None
    title = f"{reader.label_space.benchmark} {frame_id}{' (synthetic)' * reader.synthetic}"
    space = reader.label_space
    return labelled_scene(
        title, scan.xyz, prediction, truth, space, heading_of(space, reader.sensor)
    )


@dataclass(frozen=True)
class Showing:
    """A recording's scans or grids. `forward` is by default the direction of its travel."""

    recording: Recording
    truth_field: str | None = None
    colouring: Colouring = "class"
    forward: Axis | None = None
    units: str | None = None  # by default as the size of voxels, or of a labelled scan, shows

    def frames(self, first: int = 0) -> Iterator[tuple[float, Scene]]:
        """With their times; and of a long drive, as many at even steps as a page can hold."""
        recording, step, heading = self.recording, 0, self._heading()
        for number, read in recording.clouds(None, range(first, len(recording))):
            if step and (number - first) % step:
                continue
            path, read = recording.path(number), cache(read)
            try:
                scene = self._grid_scene(path) or self._cloud_scene(path, read)
            except DataError as error:
                if number == first:
                    raise
                print(f"Left out: {error}", file=sys.stderr)
                continue
            items = (len(recording) - first) * sum(len(panel.xyz) for panel in scene.panels)
            step = step or math.ceil(
                max((len(recording) - first) / _MOST_FRAMES, items / _MOST_ITEMS)
            )
            scene = scene if heading is None else replace(scene, heading=heading)
            yield float(recording.seconds[number]), scene

    def _heading(self) -> float | None:
        recording, ahead = self.recording, self.forward and AXES[self.forward]
        with suppress(DataError, ValueError):  # a picture does not depend on it
            if ahead is None and recording.bags:
                stated = (r for r in BagFrames(recording).readings(None) if not r.in_map)
                ahead = next((travel_of(each.poses) for each in stated if each.stated), None)
            elif ahead is None and (path := _poses_above(recording.paths[0])):
                ahead = travel_of(as_matrices(read_rows(path)))
        if ahead is None or np.linalg.norm(ahead) < 1:
            return None
        x, y, _ = AXES[nearest_axis(ahead, besides="z")]
        return math.atan2(y, x)

    def _grid_scene(self, path: Path) -> Scene | None:
        label_space = classes_beside(path) if path.name.endswith(_GRID_NAMES) else None
        axes: Axes = "zyx"
        if path.suffix == ".npz":
            raise DataError(
                f"{path} is no scan. For Occ3D's files, give: show occ3d ROOT PREDICTIONS."
            )
        if path.suffix == ".npy" and path.parent.name == "occupancy":
            label_space = label_space or OPENOCCUPANCY
        elif (
            path.name.endswith(".pcd.bin.npy") and path.parent.name == "samples" and not label_space
        ):
            label_space, axes = SURROUNDOCC, "xyz"
        if not (label_space and label_space.grid):
            return None
        if self.colouring == "confidence" or self.truth_field:
            raise DataError(
                f"{path} is a grid, which has only classes. Leave out --colour and --truth."
            )
        voxels = read_occupancy(path, "Give a grid that ringvox wrote.", label_space, axes)
        grid = voxels.grid
        scale = self._scale(grid.voxel_size, _USUAL_VOXEL)
        size, corner = grid.voxel_size * scale, np.array(grid.origin) * scale
        if far := np.abs(corner).max() > _FAR:
            corner = -size * np.array(grid.shape) / 2
        voxels = replace(voxels, grid=replace(grid, origin=tuple(corner.tolist()), voxel_size=size))
        scene = labelled_scene(path.name, torch.zeros(0, 3), voxels, None, label_space)
        return replace(
            scene, voxel_size=size, heading=_usual_heading(label_space), shifted=bool(far)
        )

    def _scale(self, length: float, usual: float) -> float:
        """To metres, from the file's units; in which something that is `usual` has this length."""
        return UNITS[self.units or likely_units(length, usual)]

    def _cloud_scene(self, path: Path, read: Callable[[], Cloud]) -> Scene:
        cloud, truth_field = read(), self.truth_field
        title = cloud.source.replace(str(path), path.name)
        columns = {name.lower(): column for name, column in cloud.columns.items()}
        if missing := [
            name for name in [*"xyz", truth_field] if name and name.lower() not in columns
        ]:
            raise DataError(
                f"{path} has no field {missing[0]}. It has: {', '.join(cloud.columns)}."
            )
        stored = np.stack([columns[axis] for axis in "xyz"], 1).astype(np.float64)
        returned = has_return(stored)

        def ours(field: str) -> str | None:
            return next((n for n in reversed(columns) if n.replace("ringvox_", "") == field), None)

        def classes(name: str, ids: LabelSpace) -> torch.Tensor:
            found = ids.classes_of(columns[name.lower()][returned])
            if (found < 0).any():
                raise DataError(
                    f"{path} has ids in {name} that its classes.csv lacks. Add them there."
                )
            return found

        label, confidence = ours("label"), ours("confidence")
        label_space = classes_for(cloud, path) if label else None
        stored, voxel_size = stored[returned], voxel_size_of(cloud)
        middle, spread = middle_and_spread(stored) if len(stored) else (np.zeros(3), 0.0)
        scale = UNITS[self.units or "m"]  # an unlabelled file may be a survey, of any size
        if voxel_size:
            scale = self._scale(voxel_size, _USUAL_VOXEL)
        elif label_space and spread:
            scale = self._scale(spread, USUAL_SPREAD)
        far = np.abs(middle).max() * scale > _FAR
        xyz = torch.from_numpy((stored - middle * far) * scale).float()
        if self.colouring == "confidence":
            if confidence is None:
                raise DataError(f"{path} has no confidence. Leave out --colour.")
            scene = confidence_scene(title, xyz, columns[confidence][returned])
        elif label and label_space:
            truth = classes(truth_field, label_space) if truth_field else None
            prediction = classes(label, with_written_ids(label_space))
            scene = labelled_scene(title, xyz, prediction, truth, label_space)
        elif truth_field:
            raise DataError(f"{path} has no labels with a classes.csv. Run `ringvox label` first.")
        else:
            scene = bare_scene(title, xyz)
        size, heading = voxel_size and voxel_size * scale, _usual_heading(label_space)
        scene = replace(scene, voxel_size=size, heading=heading, shifted=bool(far))
        return coarsened(scene, _MOST_VOXELS)


@contextmanager
def first_recording(path: Path, topic: str | None) -> Iterator[Recording]:
    """Of a folder, its first drive or scan; of a bag, its first topic, or else that one's grids."""
    group = group_files([path] if is_bag(path) else find_clouds(path)[0] or [path])[0]
    require_bag_for_topic([group], topic)
    with open_recordings(group, path if path.is_dir() else None, topic) as (recording, *_):
        described = list(recording.bags[0].remarks) if recording.bags and not topic else []
        yield replace(recording, topic=described[0]) if described else recording


def _poses_above(path: Path) -> Path | None:
    """Those that `label` wrote, which lie no higher than just above its class table."""
    table = next((up for up in path.absolute().parents if (up / CLASSES).is_file()), None)
    folders = (
        [path.parent, table, *[table.parent] * (table.name in ("seg", "occ"))] if table else []
    )
    return next((each / POSES for each in folders if (each / POSES).is_file()), None)


def _usual_heading(label_space: LabelSpace | None) -> float:
    nuscenes = NuScenesReader.label_space
    alike = label_space and label_space.names[1 : len(nuscenes.names)] == nuscenes.names[1:]
    return heading_of(nuscenes, NuScenesReader.sensor) if alike else 0.0
