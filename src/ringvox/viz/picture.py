"""A scene as a PNG, seen obliquely from above. It needs no display."""

import math
from typing import BinaryIO

import matplotlib
import numpy as np
from matplotlib.figure import Figure
from matplotlib.patches import Patch
from numpy.typing import NDArray
from scipy.spatial.transform import Rotation

from ringvox.viz.scene import Scene

_VIEW = Rotation.from_euler("zx", [35, -50], degrees=True).as_matrix()  # to right, up and nearer
_WIDTH, _HEIGHT = 720, 520  # pixels of a panel


def write(scene: Scene, file: BinaryIO) -> None:
    views = [panel.xyz @ _VIEW.T for panel in scene.panels]
    everything = np.concatenate([np.zeros((0, 3)), *views])[:, :2]
    low, high = np.quantile(everything, [0.02, 0.98], 0) if len(everything) else np.eye(2)
    scale = 0.9 / max(*((high - low) / [_WIDTH, _HEIGHT]), 1e-3)  # pixels a metre
    dot = min(math.ceil(1.2 * scale * scene.voxel_size), 12) if scene.voxel_size else 2

    with matplotlib.rc_context({"text.parse_math": False}):  # names are text
        size = len(views) * _WIDTH / 100 + 0.3, _HEIGHT / 100 + 1.6
        figure = Figure(figsize=size, dpi=100, layout="constrained")
        all_axes = figure.subplots(1, len(views), squeeze=False)[0]
        for axes, panel, view in zip(all_axes, scene.panels, views, strict=True):
            pixels = (view[:, :2] - (low + high) / 2) * scale + [_WIDTH / 2, _HEIGHT / 2]
            axes.imshow(_painted(pixels, view[:, 2], scene.colours(panel), dot), origin="lower")
            axes.set(title=panel.title, xticks=[], yticks=[])
        entries = [scene.legend[entry] for entry in scene.shown_entries()]
        figure.legend(
            [Patch(color=f"#{bytes(colour).hex()}") for _, colour in entries],
            [name for name, _ in entries],
            loc="outside lower center",
            ncols=4 * len(views),
            frameon=False,
        )
        figure.suptitle(scene.title)
        figure.savefig(file, format="png")


def _painted(pixels: NDArray, nearness: NDArray, colours: NDArray, dot: int) -> NDArray[np.uint8]:
    """(height, width, 3) with the nearest point in each pixel, darkened below a step in depth."""
    order = nearness.argsort()
    square = np.indices((dot, dot)).reshape(2, -1).T
    x, y = (np.floor(pixels[order].clip(-99, 9999)).astype(int)[:, None] + square).reshape(-1, 2).T
    inside = (x >= 0) & (x < _WIDTH) & (y >= 0) & (y < _HEIGHT)
    x, y, point = x[inside], y[inside], order.repeat(len(square))[inside]
    image, depth = np.full((_HEIGHT, _WIDTH, 3), 255.0), np.full((_HEIGHT, _WIDTH), np.nan)
    image[y, x], depth[y, x] = colours[point], nearness[point]
    hidden = sum(
        np.nan_to_num(np.roll(depth, s, a) - depth - 0.3).clip(0, 1)
        for s in (1, -1)
        for a in (0, 1)
    )
    return (image * (1 - 0.3 * np.minimum(hidden, 1.5))[..., None]).astype(np.uint8)
