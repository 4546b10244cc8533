"""A block of your own for the U-Net: `--model.network.unet.block bottleneck_block.Bottleneck`."""

from torch import nn

from ringvox.nn.sparse_layers import conv_norm
from ringvox.sparse import SparseTensor


class Bottleneck(nn.Module):
    """A residual block whose 3x3x3 convolution has `reduction` times fewer channels."""

    def __init__(self, in_channels: int, channels: int, reduction: int = 2) -> None:
        super().__init__()
        narrow = channels // reduction
        self.body = nn.Sequential(
            conv_norm(in_channels, narrow, kernel=1),
            conv_norm(narrow, narrow, kernel=3),
            conv_norm(narrow, channels, kernel=1, relu=False),
        )
        self.shortcut = nn.Linear(in_channels, channels, bias=False)

    def forward(self, x: SparseTensor) -> SparseTensor:
        return x.with_features((self.body(x).features + self.shortcut(x.features)).relu())
