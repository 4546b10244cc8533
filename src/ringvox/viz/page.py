"""Writing scenes as one offline HTML page, on which they can be rotated, zoomed and played."""

import json
import zlib
from base64 import b64encode
from collections.abc import Iterable
from dataclasses import asdict
from html import escape
from importlib.resources import files
from string import Template
from typing import Any, BinaryIO, get_args

import numpy as np

from ringvox.viz.camera import ASPECT, EDGE_LIGHT, FACE_LIGHT, View, camera_for
from ringvox.viz.scene import Panel, Scene

_POINT_STEP = 0.01  # points are rounded to this many metres, unless the scene is too large
_LEVELS = 2**16  # the values that a stored coordinate can take


def write(frames: Iterable[tuple[float, Scene]], file: BinaryIO, view: View = "behind") -> None:
    """Write (seconds, scene) `frames` to `file` as a page. All use the first scene's legend."""
    packed = []
    shown: set[int] = set()
    first = None
    for time, scene in frames:
        first = first or scene
        shown.update(scene.shown_entries())
        panels = [_packed(panel, scene.voxel_size) for panel in scene.panels]
        packed.append({"time": time, "title": scene.title, "panels": panels})
    assert first is not None
    content = {
        "frames": packed,
        "titles": [panel.title for panel in first.panels],
        "legend": [[entry, *first.legend[entry]] for entry in sorted(shown)],
        "voxelSize": first.voxel_size or 0,
        "heading": first.heading,
        "shifted": first.shifted,
        "cameras": {name: asdict(camera_for(first, name)) for name in get_args(View)},
        "view": view,
        "aspect": ASPECT,
        "light": [*FACE_LIGHT, EDGE_LIGHT],
    }
    page = Template(files(__package__).joinpath("page.html").read_text("utf-8"))
    script = files(__package__).joinpath("page.js").read_text("utf-8")
    text = json.dumps(content).replace("<", "\\u003c")  # so that no name can close the <script>
    file.write(page.substitute(title=escape(first.title), content=text, script=script).encode())


def _packed(panel: Panel, voxel_size: float | None) -> dict[str, Any]:
    """Compress a panel for page.js, as four uint16 columns: x, y, z and the legend entry.

    Coordinates count steps from a corner. Each column is stored as differences between successive
    rows, which compress well; voxels are sorted first.
    """
    xyz = panel.xyz.astype(np.float64)
    middle = np.quantile(xyz, 0.5, 0, method="lower") if len(xyz) else np.zeros(3)
    reach = np.quantile(np.abs(xyz - middle), 0.999) if len(xyz) else 0.0
    step = max(voxel_size or _POINT_STEP, 2.5 * float(reach) / _LEVELS)
    corner = middle - _LEVELS // 2 * step
    cells = np.round((xyz - corner) / step)
    rows = np.column_stack([cells, panel.entries])[((cells >= 0) & (cells < _LEVELS)).all(1)]
    rows = rows.astype("<u2")
    if voxel_size:
        rows = rows[np.lexsort(rows.T[[2, 1, 0]])]
    differences = np.diff(rows, axis=0, prepend=np.zeros((1, 4), "<u2")).T
    content = b64encode(zlib.compress(differences.tobytes(), 3)).decode()
    return {"corner": corner.tolist(), "step": step, "content": content}
