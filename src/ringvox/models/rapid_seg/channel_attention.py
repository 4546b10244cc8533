"""Channel attention, which fuses the coordinate, reflectivity and RAPiD features."""

import torch
from torch import Tensor, nn

_REDUCTION = 8  # the gate's hidden layer is this many times narrower than the features
_MIN_HIDDEN_WIDTH = 4


class ChannelAttention(nn.Module):
    """Scales each channel by a gate that is computed from the mean features of the voxel's scan."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        hidden = max(channels // _REDUCTION, _MIN_HIDDEN_WIDTH)
        squeeze = nn.Linear(channels, hidden)
        # Normalised features average near 0, so a unit with a negative bias would never fire.
        nn.init.constant_(squeeze.bias, 0.5)
        self.gate = nn.Sequential(squeeze, nn.ReLU(), nn.Linear(hidden, channels), nn.Sigmoid())

    def forward(self, features: Tensor, frame: Tensor, num_frames: int) -> Tensor:
        """Scale (V, C) voxel features. `frame` (V,) is the index of each voxel's scan."""
        # The sums over a scan, here and in the gradient, are too long for half precision.
        with torch.autocast(features.device.type, enabled=False):
            in_scan = (frame[:, None] == torch.arange(num_frames, device=frame.device)).float()
            features = features.float()
            scan_means = in_scan.T @ features / in_scan.sum(0).clamp(min=1)[:, None]
            gates = self.gate(scan_means)
            return features * (gates if num_frames == 1 else in_scan @ gates)
