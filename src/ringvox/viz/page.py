"""A scene as one HTML file, which can be rotated and zoomed offline."""

from html import escape
from typing import BinaryIO

import numpy as np
from plotly.graph_objects import Scatter3d
from plotly.subplots import make_subplots

from ringvox.viz.scene import Scene

_PAGE = """<!doctype html>
<html lang="en">
<meta charset="utf-8">
<title>{title}</title>
<body style="margin: 0; height: 100vh">{plot}</body>
</html>
"""
# Rotating one panel rotates the others.
_TOGETHER = """
const plot = document.getElementById("scene");
const scenes = Object.keys(plot.layout).filter(key => key.startsWith("scene"));
plot.on("plotly_relayout", change => {
  const moved = scenes.filter(name => change[name + ".camera"]);
  if (moved.length === 1 && scenes.length > 1) {
    const camera = change[moved[0] + ".camera"];
    Plotly.relayout(plot, Object.fromEntries(scenes.map(name => [name + ".camera", camera])));
  }
});
"""


def write(scene: Scene, file: BinaryIO) -> None:
    count, listed = len(scene.panels), set()
    titles = [panel.title for panel in scene.panels]
    figure = make_subplots(
        1,
        count,
        specs=[[{"type": "scene"}] * count],
        subplot_titles=titles,
        horizontal_spacing=0.01,
    )
    for column, panel in enumerate(scene.panels, start=1):
        for entry in np.unique(panel.entries).tolist():
            (name, colour), (x, y, z) = scene.legend[entry], panel.xyz[panel.entries == entry].T
            marker = {"size": 2.5 if scene.voxel_size else 1.5, "color": f"#{bytes(colour).hex()}"}
            # plotly reads some HTML in its text.
            points = Scatter3d(
                x=x, y=y, z=z, mode="markers", marker=marker, name=escape(name, False)
            )
            points.update(legendgroup=entry, legendrank=entry, showlegend=entry not in listed)
            figure.add_trace(points, 1, column)
            listed.add(entry)

    # One box for all the panels, which a stray point does not stretch.
    everything = np.concatenate([panel.xyz for panel in scene.panels])
    low, high = np.quantile(everything, [0.001, 0.999], 0) if len(everything) else np.zeros((2, 3))
    low, high = low - 0.2 * (high - low) - 1, high + 0.2 * (high - low) + 1
    for axis, *extent in zip("xyz", low, high, strict=True):
        figure.update_scenes({f"{axis}axis": {"visible": False, "range": extent}})
    ratio = dict(zip("xyz", 3 * (high - low) / (high - low).max(), strict=True))
    figure.update_scenes(
        aspectmode="manual", aspectratio=ratio, camera_eye={"x": -0.8, "y": -1.1, "z": 1.1}
    )
    figure.update_layout(
        title=escape(scene.title, False),
        legend={"itemsizing": "constant"},
        showlegend=True,
        margin={"l": 0, "r": 0, "b": 0},
    )
    plot = figure.to_html(
        {"displaylogo": False}, full_html=False, div_id="scene", post_script=_TOGETHER
    )
    file.write(_PAGE.format(title=escape(scene.title), plot=plot).encode())
