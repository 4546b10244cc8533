"""A network and a dataset of your own, plugged in by `class_path`. See docs/extending.md."""

from dataclasses import replace
from pathlib import Path
from typing import ClassVar

import numpy as np
import torch
from torch import Tensor, nn

from ringvox.datasets import Reader
from ringvox.datasets.label_spaces import own_classes
from ringvox.losses import cross_entropy
from ringvox.models import SegmentationNetwork
from ringvox.structures import Batch, Labels, LabelSpace, Scan, Sensor
from ringvox.training import LidarData


class PointMLP(SegmentationNetwork):
    """Labels each point by its height and reflectivity alone."""

    def __init__(self, label_space: LabelSpace, width: int = 32) -> None:
        super().__init__(label_space)
        self.layers = nn.Sequential(
            nn.Linear(2, width), nn.ReLU(), nn.Linear(width, label_space.num_classes)
        )

    def forward(self, batch: Batch) -> Tensor:
        return self.layers(torch.column_stack([batch.points.xyz[:, 2], batch.points.reflectivity]))

    def losses(self, batch: Batch) -> dict[str, Tensor]:
        labels = batch.points.labels
        return {"cross_entropy": cross_entropy(self(batch)[labels > 0], labels[labels > 0] - 1)}


class NpzReader(Reader):
    """Reads ROOT/SPLIT/*.npz, with the arrays `points` (N, 4), `rings` (N,) and `labels` (N,)."""

    label_space = replace(own_classes(["ground", "obstacle"]), benchmark="npz")
    sensor = Sensor(beams=64, height=1.73, forward="x", max_intensity=1.0, elevation=(-25.0, 3.0))

    def __init__(self, root: Path, split: str) -> None:
        self.folder = root / split
        frame_ids = sorted(path.stem for path in self.folder.glob("*.npz"))
        super().__init__(split, frame_ids, len(frame_ids), root)

    def scan(self, frame_id: str) -> Scan:
        points = self._array(frame_id, "points").float()
        return Scan.from_sensor(points[:, :3], points[:, 3], self._array(frame_id, "rings").long())

    def truth(self, frame_id: str) -> Labels:
        return self._array(frame_id, "labels").long()

    def _array(self, frame_id: str, name: str) -> Tensor:
        return torch.from_numpy(np.load(self.folder / f"{frame_id}.npz")[name])


class NpzData(LidarData):
    """The data module that a recipe names. It reads segmentation labels with `NpzReader`."""

    readers: ClassVar = {"seg": NpzReader}
