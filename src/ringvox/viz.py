"""Pictures of labels in the benchmark's colours."""

import numpy as np
import torch
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from matplotlib.patches import Patch
from numpy.typing import NDArray

from ringvox.structures import NOISE, Grid, Labels, LabelSpace, Occupancy, Scan

_CANVAS = Grid((512, 512, 1), (-51.2, -51.2, -5000.0), 0.2)


def top_view(scan: Scan, labels: Labels, label_space: LabelSpace) -> NDArray[np.uint8]:
    """(512, 512, 3): the highest point or voxel of each 0.2 m column, x to the right, y up."""
    if isinstance(labels, Occupancy):
        shown = labels.labels != NOISE
        xyz, classes = labels.grid.centres(labels.voxels[shown]).cpu(), labels.labels[shown].cpu()
    else:
        xyz, classes = scan.xyz.cpu(), labels.cpu()
    pixels = _CANVAS.locate(xyz) * torch.tensor([1, 1, 0])
    order = xyz[:, 2].argsort()
    order = order[_CANVAS.contains(pixels)[order]]
    image = np.full((*_CANVAS.shape[:2], 3), 255, np.uint8)
    x, y, _ = pixels[order].numpy().T
    image[y, x] = np.array(label_space.colours)[classes[order].numpy()]
    return image[::-1]


def prediction_beside_truth(
    scan: Scan, prediction: Labels, truth: Labels, label_space: LabelSpace
) -> NDArray[np.uint8]:
    """(height, width, 3): two top views over a legend."""
    figure = Figure(figsize=(11, 6.6), dpi=100, layout="constrained")
    panels = {"prediction": prediction, "truth": truth}
    for axes, (title, labels) in zip(figure.subplots(1, 2), panels.items(), strict=True):
        axes.imshow(top_view(scan, labels, label_space), interpolation="nearest")
        axes.set(title=title, xticks=[], yticks=[])
    legend = [
        Patch(color=f"#{bytes(colour).hex()}", label=name.replace("$", r"\$"))
        for name, colour in zip(label_space.names[1:], label_space.colours[1:], strict=True)
    ]
    figure.legend(handles=legend, loc="outside lower center", ncols=7, frameon=False, fontsize=9)
    canvas = FigureCanvasAgg(figure)
    canvas.draw()
    return np.array(canvas.buffer_rgba())[..., :3]
