"""Channel attention, which fuses the coordinate, reflectivity and RAPiD features."""

import torch
from torch import Tensor, nn


class ChannelAttention(nn.Module):
    """Scales each channel by a gate computed from its own scan, never from the batch."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        hidden = max(channels // 8, 4)
        squeeze = nn.Linear(channels, hidden)
        # Normalised features average near 0, so a unit with a negative bias would never fire.
        nn.init.constant_(squeeze.bias, 0.5)
        self.gate = nn.Sequential(squeeze, nn.ReLU(), nn.Linear(hidden, channels), nn.Sigmoid())

    def forward(self, features: Tensor, frame: Tensor, num_frames: int) -> Tensor:
        """(V, C) to (V, C); `frame` (V,) says which scan each voxel is in."""
        # The sums over a scan, here and in the gradient, are too long for half precision.
        with torch.autocast(features.device.type, enabled=False):
            member = (frame[:, None] == torch.arange(num_frames, device=frame.device)).float()
            features = features.float()
            means = member.T @ features / member.sum(0).clamp(min=1)[:, None]
            gates = self.gate(means)
            return features * (gates if num_frames == 1 else member @ gates)
