"""Scenes, the contents of a picture or page: panels of coloured points that share a legend."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from itertools import pairwise

import numpy as np
import torch
from matplotlib import colormaps
from numpy.typing import NDArray
from torch import Tensor

from ringvox.io.files import readable
from ringvox.sensors import Sensor
from ringvox.structures import FREE, NOISE, Colour, Labels, LabelSpace, Occupancy

# The legend of an errors panel. Its colours are far from those of every benchmark's classes.
VERDICTS: list[tuple[str, Colour]] = [
    ("right", (185, 235, 195)),
    ("wrong class", (60, 0, 15)),
    ("missed", (30, 195, 255)),
    ("spurious", (255, 150, 180)),
]
_RIGHT, _WRONG, _MISSED, _SPURIOUS = range(len(VERDICTS))
_BANDS = 10  # the number of colours for height or confidence


@dataclass(frozen=True)
class Panel:
    """One set of coloured points in a scene, such as the prediction or the truth."""

    title: str
    xyz: NDArray[np.float32]  # (N, 3) metres
    entries: NDArray[np.int64]  # (N,) each point's index in the scene's legend


@dataclass(frozen=True)
class Scene:
    """Panels that are drawn side by side, with the name and colour of each legend entry."""

    title: str
    panels: list[Panel]
    legend: list[tuple[str, Colour]]
    voxel_size: float | None = None  # metres; set if the points are the centres of voxels
    heading: float = 0.0  # radians from x to the vehicle's forward direction; z is up
    shifted: bool = False  # whether the origin is somewhere other than the sensor

    def colours(self, panel: Panel) -> NDArray[np.uint8]:
        """Return the (N, 3) RGB colours of a panel's points."""
        return np.array([colour for _, colour in self.legend], np.uint8)[panel.entries]

    def shown_entries(self) -> list[int]:
        """List the indices of the legend entries that any panel uses, in order."""
        return np.unique(np.concatenate([panel.entries for panel in self.panels])).tolist()


def coarsened(scene: Scene, most: int) -> Scene:
    """Double a scene's voxel size until no panel has more than `most` voxels."""
    size = scene.voxel_size
    panels = scene.panels
    title = scene.title
    while size and any(len(panel.xyz) > most for panel in panels):
        size *= 2
        panels = [_merged(panel, size) for panel in panels]
        title = f"{scene.title}, in voxels of {size:g} m"
    return replace(scene, title=title, panels=panels, voxel_size=size)


def _merged(panel: Panel, voxel_size: float) -> Panel:
    """Merge a panel's voxels into larger ones, each coloured like the first voxel inside it."""
    corner = panel.xyz.min(0) - voxel_size / 4
    cells = ((panel.xyz - corner) / voxel_size).astype(np.int64)
    _, kept = np.unique(np.ravel_multi_index(tuple(cells.T), cells.max(0) + 1), return_index=True)
    centres = corner + (cells[kept] + 0.5) * voxel_size
    return Panel(panel.title, centres.astype(np.float32), panel.entries[kept])


def bare_scene(title: str, xyz: Tensor) -> Scene:
    """Make a scene of (N, 3) unlabelled points, coloured by height."""
    heights = xyz[:, 2].numpy()
    low, high = np.quantile(heights, [0.02, 0.98]) if len(heights) else (0, 1)
    edges = np.linspace(low, high, _BANDS + 1)
    panel = Panel("height", xyz.numpy(), np.digitize(heights, edges[1:-1]))
    return Scene(readable(title), [panel], _bands([f"z from {z:.1f}" for z in edges[:-1]]))


def confidence_scene(title: str, xyz: Tensor, confidence: NDArray) -> Scene:
    """Make a scene of (N, 3) points, coloured by their (N,) confidence from 0 to 1."""
    edges = np.linspace(0, 1, _BANDS + 1)
    panel = Panel("confidence", xyz.numpy(), np.digitize(confidence, edges[1:-1]))
    legend = _bands([f"{low:.0%} to {high:.0%}" for low, high in pairwise(edges)])
    return Scene(readable(title), [panel], legend)


def _bands(names: list[str]) -> list[tuple[str, Colour]]:
    colours = colormaps["viridis"](np.linspace(0, 1, len(names)), bytes=True).tolist()
    return [(name, (r, g, b)) for name, (r, g, b, _) in zip(names, colours, strict=True)]


def labelled_scene(
    title: str,
    xyz: Tensor,
    prediction: Labels | None,
    truth: Labels | None,
    label_space: LabelSpace,
    heading: float = 0.0,
) -> Scene:
    """Make a scene with a panel for the prediction, the truth and, given both, the errors.

    Point labels are drawn at the (N, 3) `xyz`. With no labels, points are coloured by height.
    """
    given = {"prediction": prediction, "truth": truth}
    labels = {name: each for name, each in given.items() if each is not None}
    if not labels:
        return replace(bare_scene(title, xyz), heading=heading)
    scene = side_by_side(title, xyz, labels, label_space, heading)
    if prediction is None or truth is None:
        return scene
    positions, verdicts = (each.cpu().numpy() for each in _errors(xyz, prediction, truth))
    errors = Panel("errors", positions, verdicts + len(label_space.names))
    return replace(scene, panels=[*scene.panels, errors])


def side_by_side(
    title: str, xyz: Tensor, labels: Mapping[str, Labels], label_space: LabelSpace, heading: float
) -> Scene:
    """Make a scene with a panel for each set of `labels`, by its title. Points are at `xyz`."""
    parts = {name: _positions_and_classes(xyz, each) for name, each in labels.items()}
    panels = [Panel(name, a.cpu().numpy(), b.cpu().numpy()) for name, (a, b) in parts.items()]
    legend = zip(["unlabelled", *label_space.names[1:]], label_space.colours, strict=True)
    size = label_space.grid.voxel_size if label_space.grid else None
    return Scene(readable(title), panels, [*legend, *VERDICTS], size, heading)


def heading_of(label_space: LabelSpace, sensor: Sensor) -> float:
    """Return the angle from x to the vehicle's forward direction in a benchmark, in radians."""
    if sensor.forward == "y" and label_space.grid_from_lidar is None:
        return math.pi / 2
    return 0.0  # a grid with a frame of its own has x ahead


def _positions_and_classes(xyz: Tensor, labels: Labels) -> tuple[Tensor, Tensor]:
    if isinstance(labels, Tensor):
        return xyz, labels
    real = labels.labels != NOISE
    return labels.grid.centres(labels.voxels[real]), labels.labels[real]


def _errors(xyz: Tensor, prediction: Labels, truth: Labels) -> tuple[Tensor, Tensor]:
    """Return the positions of the scored points or voxels, and each one's index in `VERDICTS`."""
    if isinstance(prediction, Occupancy) and isinstance(truth, Occupancy):
        guess, actual = prediction.dense(), truth.dense()
        scored = (actual != NOISE) & ((actual != FREE) | (guess != FREE))
        guess, actual = guess[scored], actual[scored]
        verdicts = torch.where(guess == actual, _RIGHT, _WRONG)
        verdicts.masked_fill_(guess == FREE, _MISSED).masked_fill_(actual == FREE, _SPURIOUS)
        return truth.grid.centres(scored.nonzero()), verdicts
    assert isinstance(prediction, Tensor) and isinstance(truth, Tensor)
    return xyz[truth > 0], torch.where(prediction == truth, _RIGHT, _WRONG)[truth > 0]
