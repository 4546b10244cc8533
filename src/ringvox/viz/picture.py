"""A scene as a PNG. It needs no display."""

import math
from typing import BinaryIO

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Patch
from matplotlib.patheffects import withStroke

from ringvox.viz.camera import Camera, View, camera_for
from ringvox.viz.raster import render
from ringvox.viz.scene import Scene

_WIDTH, _HEIGHT = 720, 520  # pixels of a panel
_ARROW = 45  # pixels


def write(scene: Scene, file: BinaryIO, view: View = "behind") -> None:
    camera, count = camera_for(scene, view), len(scene.panels)
    entries = [scene.legend[entry] for entry in scene.shown_entries()]
    columns = 4 * count
    with matplotlib.rc_context({"text.parse_math": False}):  # names are text
        size = (
            count * _WIDTH / 100 + 0.3,
            _HEIGHT / 100 + 0.9 + 0.22 * math.ceil(len(entries) / columns),
        )
        figure = Figure(figsize=size, dpi=100, layout="constrained")
        for axes, panel in zip(
            figure.subplots(1, count, squeeze=False)[0], scene.panels, strict=True
        ):
            colours = scene.colours(panel)
            image = render(panel.xyz, colours, scene.voxel_size, camera, (_WIDTH, _HEIGHT))
            axes.imshow(image, origin="lower", interpolation="nearest")
            axes.set(title=panel.title, xticks=[], yticks=[], autoscale_on=False)
            if view == "above":
                _draw_scale_and_heading(axes, camera, scene.shifted)
        figure.legend(
            [Patch(color=f"#{bytes(colour).hex()}") for _, colour in entries],
            [name for name, _ in entries],
            loc="outside lower center",
            ncols=columns,
            frameon=False,
        )
        figure.suptitle(scene.title)
        figure.savefig(file, format="png")


def _draw_scale_and_heading(axes: Axes, camera: Camera, shifted: bool) -> None:
    """The arrow starts at the sensor, if that is in the picture."""
    scale, outlined = (
        _HEIGHT / 2 / camera.half_height,
        [withStroke(linewidth=3, foreground="white")],
    )
    most = _WIDTH / 4 / scale
    power = 10 ** math.floor(math.log10(most))
    metres = max(n * power for n in (1, 2, 5) if n * power <= most)
    axes.plot([20, 20 + metres * scale], [20, 20], "k-|", path_effects=outlined)
    axes.text(20, 30, f"{metres:,g} m", path_effects=outlined)

    x, y = -camera.axes[:2] @ camera.target * scale + [_WIDTH / 2, _HEIGHT / 2]
    if shifted or not (0 < x < _WIDTH and 0 < y < _HEIGHT - _ARROW):
        x, y = _WIDTH - 60, 20
    axes.arrow(x, y, 0, _ARROW, width=4, fc="black", ec="white", length_includes_head=True)
    axes.text(x + 9, y + _ARROW / 2, "ahead", path_effects=outlined)
