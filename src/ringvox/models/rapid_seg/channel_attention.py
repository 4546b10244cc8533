"""Channel attention, which fuses the coordinate, reflectivity and RAPiD features."""

from torch import Tensor, nn

from ringvox.nn.pooling import group_mean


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
        return features * self.gate(group_mean(features, frame, num_frames)).index_select(0, frame)
