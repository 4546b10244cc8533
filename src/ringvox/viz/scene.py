"""What a picture shows: panels of coloured points, with one legend."""

import math
from dataclasses import dataclass, replace
from itertools import pairwise

import numpy as np
import torch
from matplotlib import colormaps
from numpy.typing import NDArray
from torch import Tensor

from ringvox.io.files import readable
from ringvox.structures import FREE, NOISE, Colour, Labels, LabelSpace, Occupancy, Sensor

# As far as colours can be from those of every benchmark's classes, and of a user's own.
VERDICTS: list[tuple[str, Colour]] = [
    ("right", (185, 235, 195)),
    ("wrong class", (60, 0, 15)),
    ("missed", (30, 195, 255)),
    ("spurious", (255, 150, 180)),
]
_BANDS = 10  # of heights or of confidence


@dataclass(frozen=True)
class Panel:
    title: str
    xyz: NDArray[np.float32]  # (N, 3)
    entries: NDArray[np.int64]  # (N,) in the scene's legend


@dataclass(frozen=True)
class Scene:
    title: str
    panels: list[Panel]
    legend: list[tuple[str, Colour]]
    voxel_size: float | None = None  # if the points are voxels' centres
    heading: float = 0.0  # radians from x to where the vehicle points; z is up
    shifted: bool = False  # so that the sensor is not at the origin

    def colours(self, panel: Panel) -> NDArray[np.uint8]:
        return np.array([colour for _, colour in self.legend], np.uint8)[panel.entries]

    def shown_entries(self) -> list[int]:
        return np.unique(np.concatenate([panel.entries for panel in self.panels])).tolist()


def coarsened(scene: Scene, most: int) -> Scene:
    """With its voxels doubled in size until no panel has over `most`. Each keeps a part's entry."""
    size, panels, title = scene.voxel_size, scene.panels, scene.title
    while size and any(len(panel.xyz) > most for panel in panels):
        size *= 2
        panels = [_merged(panel, size) for panel in panels]
        title = f"{scene.title}, in voxels of {size:g} m"
    return replace(scene, title=title, panels=panels, voxel_size=size)


def _merged(panel: Panel, voxel_size: float) -> Panel:
    corner = panel.xyz.min(0) - voxel_size / 4
    cells = ((panel.xyz - corner) / voxel_size).astype(np.int64)
    _, kept = np.unique(np.ravel_multi_index(tuple(cells.T), cells.max(0) + 1), return_index=True)
    centres = corner + (cells[kept] + 0.5) * voxel_size
    return Panel(panel.title, centres.astype(np.float32), panel.entries[kept])


def bare_scene(title: str, xyz: Tensor) -> Scene:
    """A scan without labels, coloured by height."""
    heights = xyz[:, 2].numpy()
    low, high = np.quantile(heights, [0.02, 0.98]) if len(heights) else (0, 1)
    edges = np.linspace(low, high, _BANDS + 1)
    panel = Panel("height", xyz.numpy(), np.digitize(heights, edges[1:-1]))
    return Scene(readable(title), [panel], _bands([f"z from {z:.1f}" for z in edges[:-1]]))


def confidence_scene(title: str, xyz: Tensor, confidence: NDArray) -> Scene:
    edges = np.linspace(0, 1, _BANDS + 1)
    panel = Panel("confidence", xyz.numpy(), np.digitize(confidence, edges[1:-1]))
    return Scene(
        readable(title), [panel], _bands([f"{a:.0%} to {b:.0%}" for a, b in pairwise(edges)])
    )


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
    """Whichever of the two there are, and with both, the errors. Points are at (N, 3) `xyz`."""
    given = {"prediction": prediction, "truth": truth}
    parts = {name: _placed(xyz, labels) for name, labels in given.items() if labels is not None}
    if not parts:
        return replace(bare_scene(title, xyz), heading=heading)
    if prediction is not None and truth is not None:
        places, verdicts = _errors(xyz, prediction, truth)
        parts["errors"] = places, verdicts + len(label_space.names)
    panels = [Panel(name, a.cpu().numpy(), b.cpu().numpy()) for name, (a, b) in parts.items()]
    legend = zip(["unlabelled", *label_space.names[1:]], label_space.colours, strict=True)
    size = label_space.grid.voxel_size if label_space.grid else None
    return Scene(readable(title), panels, [*legend, *VERDICTS], size, heading)


def heading_of(label_space: LabelSpace, sensor: Sensor) -> float:
    """In a benchmark's frames. A grid that has a frame of its own has the vehicle's."""
    return math.pi / 2 * (sensor.forward == "y" and label_space.grid_from_lidar is None)


def _placed(xyz: Tensor, labels: Labels) -> tuple[Tensor, Tensor]:
    if isinstance(labels, Tensor):
        return xyz, labels
    real = labels.labels != NOISE
    return labels.grid.centres(labels.voxels[real]), labels.labels[real]


def _errors(xyz: Tensor, prediction: Labels, truth: Labels) -> tuple[Tensor, Tensor]:
    """What the metric scores, and a place in `VERDICTS` for each."""
    if isinstance(prediction, Occupancy) and isinstance(truth, Occupancy):
        guess, actual = prediction.dense(), truth.dense()
        scored = (actual != NOISE) & ((actual != FREE) | (guess != FREE))
        guess, actual = guess[scored], actual[scored]
        verdicts = (guess != actual).long() + (guess == FREE) + 2 * (actual == FREE)
        return truth.grid.centres(scored.nonzero()), verdicts
    assert isinstance(prediction, Tensor) and isinstance(truth, Tensor)
    return xyz[truth > 0], torch.ne(prediction, truth)[truth > 0].long()
