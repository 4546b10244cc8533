"""PVP: LiDAR in polar cells, cameras lifted into them, fusion, GRP, and the Cartesian head."""

import math
from collections.abc import Mapping
from typing import ClassVar, Literal

import torch
from torch import Tensor, nn

from ringvox.devices import constant
from ringvox.errors import ConfigError
from ringvox.models.network import OccupancyNetwork
from ringvox.models.pvp.additions import Additions
from ringvox.models.pvp.camera_branch import CameraBranch, CameraOptions
from ringvox.models.pvp.cartesian_grid import CartesianGrid
from ringvox.models.pvp.cell_grid import CellGrid, as_cells
from ringvox.models.pvp.dense_encoder import DenseEncoder
from ringvox.models.pvp.fusion import GatedFusion
from ringvox.models.pvp.grp import GRP
from ringvox.models.pvp.head import CartesianHead, Evidence
from ringvox.models.pvp.lidar_encoder import (
    CellEncoder,
    Downsampling,
    LidarEncoder,
    Pooling,
    make_dense,
)
from ringvox.models.pvp.painting import Painting
from ringvox.models.pvp.pd_conv import Stacking
from ringvox.models.pvp.polar_grid import PolarGrid
from ringvox.models.pvp.rules import RULES
from ringvox.models.pvp.targets import coarse_labels, draw, occupancy_losses
from ringvox.sparse import Shape
from ringvox.structures import FREE, NOISE, Batch, LabelSpace, Occupancy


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
        split_threshold: Refine the blocks that are likelier occupied than this.
        trained_blocks: The share of each frame's blocks that a training step samples.
        trained_voxels: How many voxels of each frame's split blocks a training step samples.
        cross_entropy_weight: The other three losses have weight 1. They reward confident guesses,
            so a larger value here makes the model more cautious about what it has not seen.
        cells: `cartesian` has as many cells as `polar_shape`, in x, y and z.
        refine: Without it, each voxel takes the class of its block.
        occupied_threshold: Call a voxel occupied if that is likelier than this. With `argmax` it
            takes the likeliest of free and the classes.
        return_spreads: Ours: the head sees how dense the returns are within each of these many
            voxels, layer by layer.
        camera: The camera branch, which is off until it names a backbone.
        point_widths: The layers of the MLP on each point. By default one of `lidar_widths[0]`.
        point_pooling: How the points of a cell are pooled.
        downsampling: `tiled` has a kernel as large as the stride. `spreading` has 3 in r and
            theta, and reaches empty cells. `padded` is `tiled` with `conv3d`'s padding, which
            leaves cells out if a z stride is above 2; older checkpoints have it.
        drop_path: The probability that a frame skips a branch of a GRP block in training.
        block_size: Voxels along each edge of a coarse block. `auto` is 4, or 2 if they are 0.3 m
            or more.
        additions: If false, the model is the paper's: each option marked as ours is off.
        fine_features: Ours: the head samples the sparse levels, and the volume unfolded in z.
        returns_around: Ours: a voxel sees the returns in the 27 around it, and a block that holds
            one is always refined.
        line_of_travel: Ours: the head sees where it is by the vehicle's line of travel.
    """

    option_rules: ClassVar = RULES

    def __init__(
        self,
        label_space: LabelSpace,
        polar_shape: tuple[int, int, int] = (1024, 1024, 80),
        z_strides: tuple[int, int, int] = (2, 2, 2),
        stacking: Stacking = "serial",
        lidar_widths: tuple[int, int, int, int] = (16, 32, 64, 128),
        dense_widths: tuple[int, ...] = (64, 128, 256, 512),
        blocks: int = 2,
        block_depth: int = 2,
        grp_blocks: int = 2,
        grp_window: tuple[int, int, int] = (4, 4, 2),
        head_width: int = 128,
        split_threshold: float = 0.3,
        trained_blocks: float = 1.0,
        trained_voxels: int = 196608,
        cross_entropy_weight: float = 1.0,
        cells: Literal["polar", "cartesian"] = "polar",
        refine: bool = True,
        occupied_threshold: float | Literal["argmax"] = "argmax",
        return_spreads: tuple[int, ...] = (),
        camera: CameraOptions = CameraOptions(),
        point_widths: tuple[int, ...] = (32, 64),
        point_pooling: Pooling = "max",
        downsampling: Downsampling = "spreading",
        drop_path: float = 0.1,
        block_size: int | Literal["auto"] = "auto",
        additions: bool = True,
        fine_features: bool = True,
        returns_around: bool = True,
        line_of_travel: bool = False,
    ) -> None:
        super().__init__(label_space)
        if label_space.grid is None:
            raise ConfigError(
                'PVP needs classes with a grid. Take them from a data module that has task="occ".'
            )
        if block_size == "auto":
            block_size = 4 if label_space.grid.voxel_size < 0.3 else 2
        if block_size < 1 or any(size % block_size for size in label_space.grid.shape):
            raise ConfigError(
                f"The sides of the grid, {list(label_space.grid.shape)}, must be multiples of "
                f"{block_size}. Give a block_size that divides them."
            )
        self.trained_blocks, self.trained_voxels = trained_blocks, trained_voxels
        self.cross_entropy_weight = cross_entropy_weight
        tile = _tile(polar_shape, z_strides, dense_widths, grp_window if grp_blocks else (1, 1, 1))
        self.cells: CellGrid = PolarGrid.covering(label_space.grid, polar_shape)
        if cells == "cartesian":
            self.cells = CartesianGrid.covering(label_space.grid, polar_shape, tile)
        self.cell_encoder = CellEncoder(
            self.cells, point_widths or lidar_widths[:1], point_pooling, lidar_widths[0]
        )
        self.lidar_encoder = LidarEncoder(
            self.cells, lidar_widths, z_strides, blocks, block_depth, stacking, downsampling
        )

        channels, strides = dense_widths[0], self.lidar_encoder.strides
        self.volume_grid = self.cells.coarsened(strides[-1])
        self.to_volume = nn.Linear(lidar_widths[-1], channels)
        self.camera, self.backbone_rate = None, camera.backbone_rate
        if camera.backbone.lower() != "none":
            self.camera = CameraBranch(camera, self.volume_grid, channels)
            self.fusion = GatedFusion(channels, stacking)
        self.grp = nn.Sequential(
            *(
                GRP(channels, self.volume_grid, grp_window, drop_path=drop_path)
                for _ in range(grp_blocks)
            )
        )
        self.dense_encoder = DenseEncoder(dense_widths, channels, blocks, block_depth, stacking)
        ours = Additions(fine_features, returns_around, return_spreads, line_of_travel)
        self.head = CartesianHead(
            self.cells,
            label_space.grid,
            strides,
            channels,
            lidar_widths[:3],
            head_width,
            label_space.num_classes,
            refine,
            split_threshold,
            occupied_threshold,
            block_size,
            ours if additions else Additions(),
        )
        counts = label_space.voxel_counts or [math.e] * len(label_space.names)
        self.class_weights = [1 / math.log(max(count, math.e)) for count in counts]

    def load_pretrained(self) -> None:
        if self.camera is not None:
            self.camera.image_encoder.load_pretrained()

    def class_layers(self) -> list[nn.Module]:
        return [self.head.coarse[-1], *([self.head.fine[-1]] if self.head.refine else [])]

    def adapt_state_dict(self, weights: Mapping[str, Tensor]) -> Mapping[str, Tensor]:
        """The head unfolds the volume into the label grid's layers, so another grid starts anew."""
        own = {name: w for name, w in self.state_dict().items() if name.startswith("head.unfold.")}
        return {**weights, **{n: w for n, w in own.items() if weights.get(n, w).shape != w.shape}}

    def slow_parts(self) -> Mapping[nn.Module, float]:
        return {self.camera.image_encoder.backbone: self.backbone_rate} if self.camera else {}

    def encode(
        self, batch: Batch, painting: Painting | None = None
    ) -> tuple[list[Evidence], dict[str, Tensor]]:
        """What the head needs for each frame, and any loss that arises on the way."""
        painted, class_prior = painting or (None, None)
        *finer, last = self.lidar_encoder(self.cell_encoder(batch, painted))
        last = last.with_features(self.to_volume(last.features))
        volume, losses = make_dense(last, len(batch), self.volume_grid), {}
        wraps = self.cells.wraps
        if self.camera is not None:
            lifted, losses = self.camera(batch)
            fused = self.fusion(as_cells(lifted, wraps), as_cells(volume, wraps))
            volume = fused.features.view_as(volume)
        volume = self.dense_encoder(as_cells(self.grp(volume), wraps)).features.view_as(volume)
        return self.head.evidence(volume, finer, batch, class_prior), losses

    def forward(self, batch: Batch, painting: Painting | None = None) -> list[Occupancy]:
        return [self.head.predict(frame) for frame in self.encode(batch, painting)[0]]

    def losses(self, batch: Batch, painting: Painting | None = None) -> dict[str, Tensor]:
        """Each of the head's four terms is the sum of its values on blocks and on voxels."""
        truths = [truth for truth in batch.occupancy or () if truth is not None]
        assert len(truths) == len(batch)
        if batch.cameras and self.camera is None:
            raise ConfigError(
                "Images are read, but the network has no camera branch. Name a "
                '--model.network.camera.backbone, or set --data.cameras "[]".'
            )
        frames, terms = self.encode(batch, painting)
        samples = map(self._sample, frames, truths)
        for level in zip(*samples, strict=True):
            logits, labels = map(torch.cat, zip(*level, strict=True))
            for name, term in self.class_losses(logits, labels).items():
                terms[name] = terms.get(name, 0) + term
        return terms | {"cross_entropy": self.cross_entropy_weight * terms["cross_entropy"]}

    def class_losses(self, logits: Tensor, labels: Tensor) -> dict[str, Tensor]:
        """The terms on (M, 1 + classes) logits of blocks or of voxels, and their (M,) labels."""
        return occupancy_losses(logits, labels, constant(self.class_weights, logits, torch.float32))

    def _sample(self, frame: Evidence, truth: Occupancy) -> list[tuple[Tensor, Tensor]]:
        """Logits and labels of some of a frame's blocks, then of some voxels if it refines."""
        dense, edge = truth.dense(), self.head.block
        blocks = self.head.all_blocks(dense.device)
        labels = coarse_labels(truth.grid, dense, edge).flatten()
        drawn = torch.rand(len(blocks), device=blocks.device) < self.trained_blocks
        rows = (drawn & (labels != NOISE)).nonzero()[:, 0]
        blocks, labels = blocks[rows], labels[rows]
        logits = self.head.block_logits(frame, blocks)
        if not self.head.refine:
            return [(self.head.with_prior(frame, blocks, logits), labels)]
        # Voxels are learnt in the blocks that prediction would split, and those it should.
        split = self.head.splits(frame, blocks, logits) | (labels != FREE)
        corners = draw(blocks[split], self.trained_voxels) * edge
        voxels = corners + torch.randint_like(corners, edge)
        classes = dense[voxels.unbind(1)]
        rows = (classes != NOISE).nonzero()[:, 0]
        voxels = voxels[rows]
        refined = self.head.with_prior(frame, voxels, self.head.voxel_logits(frame, voxels))
        return [(logits, labels), (refined, classes[rows])]


def _tile(shape: Shape, z_strides: Shape, dense_widths: tuple[int, ...], window: Shape) -> Shape:
    """The least grid that the strides and GRP's windows divide. `shape` must be made of these."""
    halvings = 2 ** (len(dense_widths) - 1)
    tile = (8 * window[0], 8 * math.lcm(window[1], halvings), math.prod(z_strides) * window[2])
    if any(size % multiple for size, multiple in zip(shape, tile, strict=True)):
        raise ConfigError(
            f"polar_shape is {list(shape)}. For these z_strides, dense_widths and grp_window, "
            f"give multiples of {list(tile)}."
        )
    if dense_widths[0] % 4:
        raise ConfigError("GRP has 4 heads. Make the first of dense_widths a multiple of 4.")
    return tile
