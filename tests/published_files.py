"""Checkpoints with other toolboxes' names and shapes, and seeded weights.

Each file in published/ has the `shapes` of a tiny network of that toolbox, and the `logits` that
the toolbox's own code gave with these weights, for every 20th point of `points()`.
"""

import json
import zlib
from pathlib import Path

import numpy as np
import torch

FOLDER = Path(__file__).parent / "published"


def points():
    """Return (4000, 4) rows of x, y, z and intensity on a bumpy patch, rounded to 0.001."""
    rng = np.random.RandomState(0)
    x, y = rng.uniform(3, 7.4, 4000), rng.uniform(-2, 2.1, 4000)
    z = 0.6 * np.sin(2 * x) * np.cos(3 * y) + rng.normal(-1, 0.05, 4000)
    return np.column_stack([x, y, z, rng.rand(4000)]).round(3).astype(np.float32)


def seeded(name, shape):
    """Make a plausible weight tensor whose values depend only on its name and shape."""
    values = np.random.RandomState(zlib.crc32(name.encode())).uniform(-1, 1, shape)
    if len(shape) > 1:
        fan_in = np.prod(shape[:-1] if name.endswith("kernel") else shape[1:])
        return torch.tensor(values * 3 / fan_in**0.5).float()
    if not shape:
        return torch.tensor(1)
    return torch.tensor(0.3 * values + name.endswith(("weight", "var"))).float()


def state_dict(layout):
    shapes = json.loads(str(np.load(FOLDER / f"{layout}.npz")["shapes"]))
    return {name: seeded(name, shape) for name, shape in shapes.items()}


def save(layout, path, **others):
    """Write a checkpoint as the toolbox `layout` would, with `others` as extra top-level keys."""
    key = "model_state" if layout == "openpcseg" else "state_dict"
    torch.save({key: state_dict(layout), **others}, path)
    return path
