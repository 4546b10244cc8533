"""Drawing a scene as a PNG or a PDF, without a display."""

import math
from typing import BinaryIO

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Patch
from matplotlib.patheffects import withStroke

from ringvox.viz.camera import HEIGHT, WIDTH, Camera, View, camera_for, render
from ringvox.viz.charts import STYLE
from ringvox.viz.scene import Scene

_DPI = 100
_ARROW = 45  # the length of the heading arrow, in pixels
_INSET = 20  # pixels from a panel's edge to the scale bar


def write(scene: Scene, file: BinaryIO, view: View = "behind", format: str = "png") -> None:
    """Write a scene to `file` as `png` or `pdf`, with its panels side by side above one legend."""
    camera = camera_for(scene, view)
    count = len(scene.panels)
    entries = [scene.legend[entry] for entry in scene.shown_entries()]
    columns = 4 * count
    legend_rows = math.ceil(len(entries) / columns)
    inches = count * WIDTH / _DPI + 0.3, HEIGHT / _DPI + 0.9 + 0.22 * legend_rows
    with matplotlib.rc_context(STYLE):
        figure = Figure(figsize=inches, dpi=_DPI, layout="constrained")
        (row,) = figure.subplots(1, count, squeeze=False)
        for axes, panel in zip(row, scene.panels, strict=True):
            colours = scene.colours(panel)
            image = render(panel.xyz, colours, scene.voxel_size, camera, (WIDTH, HEIGHT))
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
        figure.savefig(file, format=format)


def _draw_scale_and_heading(axes: Axes, camera: Camera, shifted: bool) -> None:
    """Add a scale bar, and an arrow ahead: from the sensor if it is visible, else in a corner."""
    outlined = [withStroke(linewidth=3, foreground="white")]
    scale = HEIGHT / 2 / camera.half_height  # pixels per metre
    most = WIDTH / 4 / scale
    power = 10 ** math.floor(math.log10(most))
    metres = max(n * power for n in (1, 2, 5) if n * power <= most)
    axes.plot([_INSET, _INSET + metres * scale], [_INSET, _INSET], "k-|", path_effects=outlined)
    axes.text(_INSET, _INSET + 10, f"{metres:,g} m", path_effects=outlined)

    x, y = -camera.axes[:2] @ camera.target * scale + [WIDTH / 2, HEIGHT / 2]
    if shifted or not (0 < x < WIDTH and 0 < y < HEIGHT - _ARROW):
        x, y = WIDTH - 3 * _INSET, _INSET
    axes.arrow(x, y, 0, _ARROW, width=4, fc="black", ec="white", length_includes_head=True)
    axes.text(x + 9, y + _ARROW / 2, "ahead", path_effects=outlined)
