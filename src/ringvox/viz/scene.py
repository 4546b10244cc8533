"""What a picture shows: panels of coloured points, with one legend."""

from dataclasses import dataclass

import numpy as np
import torch
from matplotlib import colormaps
from numpy.typing import NDArray
from torch import Tensor

from ringvox.io.files import readable
from ringvox.structures import FREE, NOISE, Colour, Labels, LabelSpace, Occupancy

_VERDICTS: list[tuple[str, Colour]] = [
    ("right", (205, 205, 205)),
    ("wrong class", (213, 50, 30)),
    ("missed", (0, 114, 178)),
    ("spurious", (240, 170, 0)),
]
_HEIGHT_BANDS = 10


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

    def colours(self, panel: Panel) -> NDArray[np.uint8]:
        return np.array([colour for _, colour in self.legend], np.uint8)[panel.entries]

    def shown_entries(self) -> list[int]:
        return np.unique(np.concatenate([panel.entries for panel in self.panels])).tolist()


def bare_scene(title: str, xyz: Tensor) -> Scene:
    """A scan without labels, coloured by height."""
    heights = xyz[:, 2].numpy()
    low, high = np.quantile(heights, [0.02, 0.98]) if len(heights) else (0, 1)
    edges = np.linspace(low, high, _HEIGHT_BANDS + 1)
    shades = colormaps["viridis"](np.linspace(0, 1, _HEIGHT_BANDS), bytes=True).tolist()
    legend = [
        (f"z from {z:.1f}", (r, g, b)) for z, (r, g, b, _) in zip(edges, shades, strict=False)
    ]
    panel = Panel("height", xyz.numpy(), np.digitize(heights, edges[1:-1]))
    return Scene(readable(title), [panel], legend)


def labelled_scene(
    title: str,
    xyz: Tensor,
    prediction: Labels | None,
    truth: Labels | None,
    label_space: LabelSpace,
) -> Scene:
    """Whichever of the two there are, and with both, the errors. Points are at (N, 3) `xyz`."""
    given = {"prediction": prediction, "truth": truth}
    parts = {name: _placed(xyz, labels) for name, labels in given.items() if labels is not None}
    if not parts:
        return bare_scene(title, xyz)
    if prediction is not None and truth is not None:
        places, verdicts = _errors(xyz, prediction, truth)
        parts["errors"] = places, verdicts + len(label_space.names)
    panels = [Panel(name, a.cpu().numpy(), b.cpu().numpy()) for name, (a, b) in parts.items()]
    legend = zip(["unlabelled", *label_space.names[1:]], label_space.colours, strict=True)
    grid = label_space.grid
    return Scene(readable(title), panels, [*legend, *_VERDICTS], grid.voxel_size if grid else None)


def _placed(xyz: Tensor, labels: Labels) -> tuple[Tensor, Tensor]:
    if isinstance(labels, Tensor):
        return xyz, labels
    real = labels.labels != NOISE
    return labels.grid.centres(labels.voxels[real]), labels.labels[real]


def _errors(xyz: Tensor, prediction: Labels, truth: Labels) -> tuple[Tensor, Tensor]:
    """What the metric scores, and a place in `_VERDICTS` for each."""
    if isinstance(prediction, Occupancy) and isinstance(truth, Occupancy):
        guess, actual = prediction.dense(), truth.dense()
        scored = (actual != NOISE) & ((actual != FREE) | (guess != FREE))
        guess, actual = guess[scored], actual[scored]
        verdicts = (guess != actual).long() + (guess == FREE) + 2 * (actual == FREE)
        return truth.grid.centres(scored.nonzero()), verdicts
    assert isinstance(prediction, Tensor) and isinstance(truth, Tensor)
    return xyz[truth > 0], torch.ne(prediction, truth)[truth > 0].long()
