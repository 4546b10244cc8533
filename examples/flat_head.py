"""An occupancy head of your own for PVP: `--model.network.head flat_head.FlatHead`."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from ringvox.models import OccupancyHead
from ringvox.models.pvp.head import BackboneFeatures, HeadLayout, Samples
from ringvox.structures import NOISE, Occupancy

CHUNK = 2**18  # voxels that a prediction classifies at once


class FlatHead(OccupancyHead):
    """Classifies every voxel from the features at its centre, with no coarse stage."""

    def __init__(self, layout: HeadLayout, width: int = 32, samples: int = 32768) -> None:
        super().__init__(layout)
        self.samples = samples
        self.layers = nn.Sequential(
            nn.Linear(layout.volume_channels, width),
            nn.ReLU(),
            nn.Linear(width, 1 + layout.num_classes),  # column 0 is free
        )

    def logits(self, volume: Tensor, offsets: Tensor) -> Tensor:
        """Classify one frame's voxels at (Q,) offsets into the flattened label grid."""
        centres = self.grid.centres(self.grid.unflatten(offsets))
        return self.layers(self.sample(volume, centres))

    def forward(self, features: BackboneFeatures) -> list[Occupancy]:
        chunks = torch.arange(self.grid.size, device=features.volume.device).split(CHUNK)
        predictions = []
        for volume in features.volume:
            labels = torch.cat([self.logits(volume, chunk).argmax(1) for chunk in chunks])
            predictions.append(Occupancy.from_dense(self.grid, labels))
        return predictions

    def training_samples(
        self, features: BackboneFeatures, truths: Sequence[Occupancy]
    ) -> list[Samples]:
        logits, labels = [], []
        for volume, truth in zip(features.volume, truths, strict=True):
            every_label = truth.dense().flatten()
            offsets = torch.randint(self.grid.size, (self.samples,), device=volume.device)
            offsets = offsets[every_label[offsets] != NOISE]
            logits.append(self.logits(volume, offsets))
            labels.append(every_label[offsets])
        return [(torch.cat(logits), torch.cat(labels))]

    def class_layers(self) -> list[nn.Module]:
        return [self.layers[-1]]
