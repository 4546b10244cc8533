"""PVP on LiDAR: polar cells, a sparse backbone, GRP, a dense backbone and the Cartesian head."""

import math

import torch
from torch import Tensor, nn

from ringvox.errors import ConfigError
from ringvox.models.network import OccupancyNetwork
from ringvox.models.pvp.dense_encoder import DenseEncoder
from ringvox.models.pvp.grp import GRP
from ringvox.models.pvp.head import BLOCK, CartesianHead, PolarFeatures
from ringvox.models.pvp.lidar_encoder import CellEncoder, LidarEncoder, make_dense
from ringvox.models.pvp.pd_conv import Stacking
from ringvox.models.pvp.polar_grid import PolarGrid
from ringvox.models.pvp.returns import Returns
from ringvox.models.pvp.targets import coarse_occupancy, draw, occupancy_losses
from ringvox.sparse import Shape, SparseTensor
from ringvox.structures import FREE, Batch, LabelSpace, Occupancy


class PVP(OccupancyNetwork):
    """PVP, reconstructed from its abstract and supplement.

    Args:
        label_space: The benchmark's classes and grid.
        polar_shape: Cells in r, theta and z.
        z_strides: Each sparse stage's stride in z; in r and theta it is 2.
        stacking: How PD-Conv combines its three planes; `3d` is a plain convolution.
        lidar_widths: The sparse backbone's widths at strides 1, 2, 4 and 8.
        dense_widths: The dense backbone's widths, from stride 8 on.
        blocks: Residual blocks in each stage of both backbones.
        block_depth: PD-Convs in a residual block.
        grp_blocks: How many GRP blocks there are; 0 switches it off.
        grp_window: GRP's window in r, theta and z, in cells at stride 8.
        head_width: The width of the head's hidden layers.
        split_threshold: Refine the blocks that hold a return, or are likelier occupied than this.
        trained_blocks: The share of each frame's blocks that a training step samples.
        trained_voxels: How many voxels of each frame's split blocks a training step samples.
        cross_entropy_weight: The other three losses have weight 1. They reward confident guesses,
            so a larger value here makes the model more cautious about what it has not seen.
    """

    class_weights: Tensor

    def __init__(
        self,
        label_space: LabelSpace,
        polar_shape: tuple[int, int, int] = (1024, 1024, 80),
        z_strides: tuple[int, int, int] = (2, 2, 2),
        stacking: Stacking = "serial",
        lidar_widths: tuple[int, int, int, int] = (16, 32, 64, 128),
        dense_widths: tuple[int, ...] = (80, 160, 320, 640),
        blocks: int = 2,
        block_depth: int = 2,
        grp_blocks: int = 1,
        grp_window: tuple[int, int, int] = (4, 4, 2),
        head_width: int = 128,
        split_threshold: float = 0.3,
        trained_blocks: float = 1.0,
        trained_voxels: int = 262144,
        cross_entropy_weight: float = 1.0,
    ) -> None:
        super().__init__(label_space)
        assert label_space.grid is not None
        self.trained_blocks, self.trained_voxels = trained_blocks, trained_voxels
        self.cross_entropy_weight = cross_entropy_weight
        self.polar = PolarGrid.covering(label_space.grid, polar_shape)
        self.cell_encoder = CellEncoder(self.polar, lidar_widths[0])
        self.lidar_encoder = LidarEncoder(lidar_widths, z_strides, blocks, block_depth, stacking)

        channels, strides = dense_widths[0], self.lidar_encoder.strides
        _check_sizes(
            polar_shape, strides[-1], dense_widths, grp_window if grp_blocks else (1, 1, 1)
        )
        self.volume_grid = self.polar.coarsened(strides[-1])
        self.to_volume = nn.Linear(lidar_widths[-1], channels)
        self.grp = nn.Sequential(
            *(GRP(channels, self.volume_grid, grp_window) for _ in range(grp_blocks))
        )
        self.dense_encoder = DenseEncoder(dense_widths, channels, blocks, block_depth, stacking)
        self.head = CartesianHead(
            self.polar,
            label_space.grid,
            strides,
            channels,
            lidar_widths[:3],
            head_width,
            label_space.num_classes,
            split_threshold,
        )
        counts = torch.tensor(label_space.voxel_counts, dtype=torch.float64)
        self.register_buffer("class_weights", (1 / counts.log()).float(), persistent=False)

    def backbone(self, cells: SparseTensor, num_frames: int) -> PolarFeatures:
        *finer, last = self.lidar_encoder(cells)
        last = last.with_features(self.to_volume(last.features))
        volume = make_dense(last, num_frames, self.volume_grid)
        return self.head.features(self.dense_encoder(self.grp(volume)), finer)

    def forward(self, batch: Batch) -> list[Occupancy]:
        features = self.backbone(self.cell_encoder(batch), len(batch))
        returns = Returns(batch, self.head.grid)
        return [self.head.predict(features, returns, index) for index in range(len(batch))]

    def losses(self, batch: Batch) -> dict[str, Tensor]:
        """Each of the four terms is the sum of its values on the blocks and on their voxels."""
        assert batch.occupancy is not None
        head, features = self.head, self.backbone(self.cell_encoder(batch), len(batch))
        returns = Returns(batch, head.grid)
        block_logits, block_labels, voxel_logits, voxel_labels = [], [], [], []
        for index, truth in enumerate(batch.occupancy):
            blocks = head.all_blocks(truth.voxels.device)
            blocks = blocks[torch.rand(len(blocks), device=blocks.device) < self.trained_blocks]
            block_logits.append(head.block_logits(features, returns, index, blocks))
            block_labels.append(coarse_occupancy(truth, BLOCK).dense()[blocks.unbind(1)])

            # Voxels are learnt in the blocks that prediction would split, and those it should.
            split = head.splits(returns, index, blocks, block_logits[-1]) | (
                block_labels[-1] != FREE
            )
            corners = draw(blocks[split], self.trained_voxels) * BLOCK
            voxels = corners + torch.randint_like(corners, BLOCK)
            voxel_logits.append(head.voxel_logits(features, returns, index, voxels))
            voxel_labels.append(truth.dense()[voxels.unbind(1)])

        coarse = occupancy_losses(
            torch.cat(block_logits), torch.cat(block_labels), self.class_weights
        )
        fine = occupancy_losses(
            torch.cat(voxel_logits), torch.cat(voxel_labels), self.class_weights
        )
        terms = {name: coarse[name] + fine[name] for name in coarse}
        return terms | {"cross_entropy": self.cross_entropy_weight * terms["cross_entropy"]}


def _check_sizes(shape: Shape, stride: Shape, dense_widths: tuple[int, ...], window: Shape) -> None:
    multiples = [step * size for step, size in zip(stride, window, strict=True)]
    multiples[1] = math.lcm(multiples[1], stride[1] * 2 ** (len(dense_widths) - 1))
    if any(size % multiple for size, multiple in zip(shape, multiples, strict=True)):
        raise ConfigError(
            f"polar_shape is {list(shape)}. For these z_strides, dense_widths and grp_window, "
            f"give multiples of {multiples}."
        )
    if dense_widths[0] % 4:
        raise ConfigError("GRP has 4 heads. Make the first of dense_widths a multiple of 4.")
