"""The PVP network: its options, its forward pass and its losses.

points -> polar cells -> LiDAR backbone -> fusion with cameras -> GRP -> dense backbone -> head
"""

import math
from collections.abc import Callable, Mapping
from functools import partial
from typing import ClassVar, Literal

import torch
from torch import Tensor, nn

from ringvox.devices import constant
from ringvox.errors import ConfigError
from ringvox.models.network import OccupancyNetwork, TwoPhases
from ringvox.models.pvp.additions import Additions, ExtendedHead, Painting
from ringvox.models.pvp.camera_branch import CameraBranch, CameraOptions
from ringvox.models.pvp.dense_encoder import DenseEncoder, Upsampling
from ringvox.models.pvp.fusion import GatedFusion
from ringvox.models.pvp.grids import CartesianGrid, CellGrid, PolarGrid, as_cells, make_dense
from ringvox.models.pvp.grp import GRP, HEADS
from ringvox.models.pvp.head import BackboneFeatures, HeadLayout, OccupancyHead
from ringvox.models.pvp.lidar_encoder import CellEncoder, LidarEncoder, Pooling, StridedKernel
from ringvox.models.pvp.losses import class_weights, occupancy_losses
from ringvox.models.pvp.pd_conv import Shortcut, Stacking
from ringvox.option_rules import Needs, OnlyIn, Within
from ringvox.sparse import IndexedBatch, Shape, SparseTensor
from ringvox.structures import NOISE, Batch, LabelSpace, Occupancy

_VOLUME_STRIDE = 8  # the LiDAR backbone halves r and theta three times
_ADDITIONS = ("fine_features", "returns_around", "return_spreads", "line_of_travel")
_CAMERA_TRAINING = ("camera.weights", "camera.backbone_rate", "camera.checkpointing")


class PVP(OccupancyNetwork, TwoPhases):
    """The PVP occupancy network, reconstructed from the paper's abstract and supplement.

    The defaults are those of the paper-size recipe, `occ/openoccupancy`. A *cell* belongs to the
    backbones' polar grid, a *voxel* to the label grid, and a *block* is a cube of voxels.

    Args:
        label_space: The benchmark's classes and label grid.

        polar_shape: Polar grid: the number of cells in r, theta and z.
        cells: Polar grid: `cartesian` replaces it by as many cells in x, y and z.

        point_widths: LiDAR backbone: the layers of the MLP on each point. An empty list means one
            layer of `lidar_widths[0]`.
        point_pooling: LiDAR backbone: how the points of a cell are pooled.
        lidar_widths: LiDAR backbone: the channels at strides 1, 2, 4 and 8.
        z_strides: LiDAR backbone: each stage's stride in z. The stride in r and theta is 2.
        downsampling: LiDAR backbone: `spreading` has a kernel of 3 in r and theta, and so reaches
            empty cells. `tiled` has a kernel as large as the stride. `padded`, which older
            checkpoints have, is `tiled` with `conv3d`'s padding; it leaves cells out if a z stride
            is above 2.
        blocks: Both backbones: the residual blocks in each stage.
        block_depth: Both backbones: the convolutions or PD-Convs in a residual block.
        shortcut: Both backbones: a residual block adds its input before its last ReLU, as the
            baselines' does, or after it.
        stacking: LiDAR backbone: PD-Conv applies its three planes in turn (`serial`) or sums them
            (`parallel`). `3d` is a plain 3x3x3 convolution.

        camera: Cameras: the camera branch, which is off until `camera.backbone` names a model.

        grp_blocks: GRP: the number of blocks; 0 switches GRP off.
        grp_window: GRP: the window's size in r, theta and z, in cells at stride 8.
        drop_path: GRP: the probability that a training frame skips a residual branch.

        dense_widths: Dense backbone: the channels of each stage, from stride 8 on.
        dense_stacking: Dense backbone and fusion: plain `3d` convolutions, or PD-Convs.
        pyramid_width: Dense backbone: the channels of the feature pyramid, which the head reads.
            By default they are the first of `dense_widths`.
        upsampling: Dense backbone: the pyramid interpolates a coarser level, or copies its cells.

        head: Head: your own `OccupancyHead`, in place of the head options and our additions.
        head_width: Head: the width of the hidden layers.
        block_size: Head: the voxels along each edge of a block. `auto` is 4, or 2 for voxels of
            0.3 m or more.
        refine: Head: classify single voxels. If false, each voxel takes the class of its block.
        split_threshold: Head: refine the blocks whose probability of being occupied is above this.
        occupied_threshold: Head: a voxel is occupied if the probability of that is above this.
            `argmax` takes the likeliest of free and the classes instead.

        trained_blocks: Training: the fraction of each frame's blocks that a step samples.
        trained_voxels: Training: the number of voxels that a step samples from each frame.
        cross_entropy_weight: Training: the weight of the cross-entropy. The other three losses
            have weight 1 and reward confident guesses, so a larger value makes the model more
            cautious about what it has not seen.

        additions: Our additions: false switches off all four, which leaves our reconstruction.
        fine_features: Our additions: the head also samples the LiDAR backbone's finer levels, and
            the dense volume unfolded in z.
        returns_around: Our additions: the head sees the LiDAR returns in the 27 voxels around a
            voxel, and always refines a block that holds a return.
        return_spreads: Our additions: the head sees the density of returns in each layer, averaged
            over squares of each of these widths in voxels.
        line_of_travel: Our additions: the head sees each position relative to the vehicle's line
            of travel.
    """

    def __init__(
        self,
        label_space: LabelSpace,
        # Polar grid
        polar_shape: tuple[int, int, int] = (1024, 1024, 80),
        *,
        cells: Literal["polar", "cartesian"] = "polar",
        # LiDAR backbone; the dense backbone shares `blocks`, `block_depth` and `shortcut`
        point_widths: tuple[int, ...] = (32, 64),
        point_pooling: Pooling = "max",
        lidar_widths: tuple[int, int, int, int] = (16, 32, 64, 128),
        z_strides: tuple[int, int, int] = (2, 2, 2),
        downsampling: StridedKernel = "spreading",
        blocks: int = 2,
        block_depth: int = 2,
        shortcut: Shortcut = "before_relu",
        stacking: Stacking = "serial",
        # Cameras
        camera: CameraOptions = CameraOptions(),
        # GRP
        grp_blocks: int = 2,
        grp_window: tuple[int, int, int] = (4, 4, 2),
        drop_path: float = 0.1,
        # Dense backbone
        dense_widths: tuple[int, ...] = (64, 128, 256, 512),
        dense_stacking: Stacking = "3d",
        pyramid_width: int | None = None,
        upsampling: Upsampling = "trilinear",
        # Head
        head: Callable[[HeadLayout], OccupancyHead] | None = None,
        head_width: int = 128,
        block_size: int | Literal["auto"] = "auto",
        refine: bool = True,
        split_threshold: float = 0.3,
        occupied_threshold: float | Literal["argmax"] = "argmax",
        # Training
        trained_blocks: float = 1.0,
        trained_voxels: int = 196608,
        cross_entropy_weight: float = 1.0,
        # Our additions
        additions: bool = True,
        fine_features: bool = True,
        returns_around: bool = True,
        return_spreads: tuple[int, ...] = (),
        line_of_travel: bool = False,
    ) -> None:
        super().__init__(label_space)
        grid = label_space.grid
        if grid is None:
            raise ConfigError(
                'PVP needs classes with a grid. Take them from a data module that has task="occ".'
            )
        channels = dense_widths[0]  # of the dense volume, from the LiDAR backbone to GRP
        pyramid_width = pyramid_width or channels

        # Polar grid
        tile = _tile(z_strides, dense_widths, grp_window if grp_blocks else (1, 1, 1))
        _check_sizes(polar_shape, tile, channels)
        self.cells: CellGrid = PolarGrid.covering(grid, polar_shape)
        if cells == "cartesian":
            self.cells = CartesianGrid.covering(grid, polar_shape, tile)

        # LiDAR backbone
        self.cell_encoder = CellEncoder(
            self.cells, point_widths or lidar_widths[:1], point_pooling, lidar_widths[0]
        )
        self.lidar_encoder = LidarEncoder(
            self.cells,
            lidar_widths,
            z_strides,
            downsampling,
            blocks,
            block_depth,
            stacking,
            shortcut,
        )
        *lidar_strides, volume_stride = self.lidar_encoder.strides
        self.volume_grid = self.cells.coarsened(volume_stride)
        self.to_volume = nn.Linear(lidar_widths[-1], channels)

        # Cameras
        self.camera = None
        if camera.backbone.lower() != "none":
            self.camera = CameraBranch(camera, self.volume_grid, channels)
            self.fusion = GatedFusion(channels, dense_stacking)

        # GRP
        self.grp = nn.Sequential(
            *(GRP(channels, self.volume_grid, grp_window, drop_path) for _ in range(grp_blocks))
        )

        # Dense backbone
        self.dense_encoder = DenseEncoder(
            dense_widths, pyramid_width, upsampling, blocks, block_depth, dense_stacking, shortcut
        )

        # Head, which our additions extend
        layout = HeadLayout(
            cells=self.cells,
            volume_stride=volume_stride,
            volume_channels=pyramid_width,
            lidar_strides=lidar_strides,
            lidar_widths=lidar_widths[:-1],
            grid=grid,
            num_classes=label_space.num_classes,
        )
        self.additions = Additions()
        if additions and head is None:
            self.additions = Additions(
                fine_features, returns_around and refine, return_spreads, line_of_travel
            )
        own_head = partial(
            ExtendedHead,
            additions=self.additions,
            width=head_width,
            block_size=block_size,
            refine=refine,
            split_threshold=split_threshold,
            occupied_threshold=occupied_threshold,
            trained_blocks=trained_blocks,
            trained_voxels=trained_voxels,
        )
        self.head = (head or own_head)(layout)

        has = {"polar cells": cells == "polar", "PD-Conv": stacking != "3d", "GRP": grp_blocks}
        self.parts_left_out = [part for part in has if not has[part]]  # of the paper's

        # Losses
        self.cross_entropy_weight = cross_entropy_weight
        self.class_weights = class_weights(label_space)

    @property
    def title(self) -> str:
        name = "PVP" if type(self) is PVP else super().title
        if lacking := self.parts_left_out:
            name += f" without {' or '.join(lacking)}"
        if not isinstance(self.head, ExtendedHead):
            return f"{name} with {type(self.head).__name__}"
        if self.additions != Additions():
            return f"{name} with our additions"
        return f"{name} (our reconstruction, without our additions)"

    # The forward pass

    def forward(self, batch: Batch, painting: Painting | None = None) -> list[Occupancy]:
        """Predict each frame's occupancy. Only the joint network passes a `painting`."""
        indexed = self.index(batch)
        outputs = self.tensor_phase(partial(self.backbone_outputs, painting=painting), indexed)
        volume, *by_level = outputs.values()
        levels = zip(by_level, indexed.levels, strict=False)
        lidar_levels = [SparseTensor(rows[: len(cells)], cells) for rows, cells in levels]
        class_prior = painting.class_prior if painting else None
        return self.head(BackboneFeatures(volume, lidar_levels, batch, class_prior))

    def build_index(self, batch: Batch) -> IndexedBatch:
        return self.cell_encoder.index(batch, self.lidar_encoder.steps)

    def takes_padding(self) -> bool:
        return self.camera is None

    def backbone_outputs(
        self, indexed: IndexedBatch, painting: Painting | None = None
    ) -> dict[str, Tensor]:
        """Run a prediction's tensor phase, which gives the volume and each LiDAR level's rows."""
        features, _ = self.encode(indexed, painting)
        levels = {f"level_{n}": level.features for n, level in enumerate(features.lidar_levels)}
        return {"volume": features.volume} | levels

    def encode(
        self, indexed: IndexedBatch, painting: Painting | None = None
    ) -> tuple[BackboneFeatures, dict[str, Tensor]]:
        """Run every part before the head.

        Returns:
            The features for the head, and the camera branch's depth loss if it has one.
        """
        painted_features, class_prior = painting or (None, None)
        batch = indexed.batch
        wraps = self.cells.wraps

        cells = self.cell_encoder(indexed, painted_features)
        *lidar_levels, coarsest = self.lidar_encoder(cells)
        coarsest = coarsest.with_features(self.to_volume(coarsest.features))
        volume = make_dense(coarsest, len(batch), self.volume_grid)  # (B, R, A, Z, C)

        losses: dict[str, Tensor] = {}
        if self.camera is not None:
            camera_volume, losses = self.camera(batch)
            fused = self.fusion(as_cells(camera_volume, wraps), as_cells(volume, wraps))
            volume = fused.features.view_as(volume)

        volume = self.grp(volume)
        pyramid = self.dense_encoder(as_cells(volume, wraps))
        volume = pyramid.features.unflatten(0, volume.shape[:-1])
        return BackboneFeatures(volume, lidar_levels, batch, class_prior), losses

    # The losses

    def losses(self, batch: Batch, painting: Painting | None = None) -> dict[str, Tensor]:
        """Compute the four occupancy losses, and with cameras the depth loss.

        Each occupancy loss is the sum of its value on sampled blocks and on sampled voxels.
        """
        if batch.cameras and self.camera is None:
            raise ConfigError(
                "Images are read, but the network has no camera branch. Name a "
                '--model.network.camera.backbone, or set --data.cameras "[]".'
            )
        return self.tensor_phase(partial(self._loss_terms, painting=painting), self.index(batch))

    def _loss_terms(self, indexed: IndexedBatch, painting: Painting | None) -> dict[str, Tensor]:
        truths = [truth for truth in indexed.batch.occupancy or () if truth is not None]
        assert len(truths) == len(indexed.batch)
        features, terms = self.encode(indexed, painting)
        own_losses = getattr(self.class_losses, "__func__", None) is PVP.class_losses
        for logits, labels in self.head.training_samples(features, truths):
            if not own_losses:  # another's need not expect noise
                logits, labels = logits[labels != NOISE], labels[labels != NOISE]
            for name, term in self.class_losses(logits, labels).items():
                terms[name] = terms.get(name, 0) + term
        terms["cross_entropy"] = self.cross_entropy_weight * terms["cross_entropy"]
        return terms

    def class_losses(self, logits: Tensor, labels: Tensor) -> dict[str, Tensor]:
        """Compute the loss terms on (M, 1 + classes) logits and (M,) labels of blocks or voxels."""
        return occupancy_losses(logits, labels, constant(self.class_weights, logits, torch.float32))

    # Hooks for the training code, which `Network` describes

    def load_pretrained(self) -> None:
        if self.camera is not None:
            self.camera.image_encoder.load_pretrained()

    def class_layers(self) -> list[nn.Module]:
        return self.head.class_layers()

    def slow_parts(self) -> Mapping[nn.Module, float]:
        if self.camera is None:
            return {}
        return {self.camera.image_encoder.backbone: self.camera.backbone_rate}

    def adapt_state_dict(self, weights: Mapping[str, Tensor]) -> Mapping[str, Tensor]:
        """Reinitialise `head.unfold` if `weights` are for a label grid of another height."""
        adapted = dict(weights)
        for name, own in self.state_dict().items():
            if name.startswith("head.unfold.") and weights.get(name, own).shape != own.shape:
                adapted[name] = own
        return adapted

    option_rules: ClassVar = (
        OnlyIn("fit", "trained_blocks", "trained_voxels", "cross_entropy_weight", "drop_path"),
        OnlyIn("fit", *_CAMERA_TRAINING),
        Needs(
            "a camera branch, which camera.backbone names",
            lambda options: str(options["camera.backbone"]).lower() != "none",
            *_CAMERA_TRAINING,
            "camera.*_width",
        ),
        Needs(
            "GRP, with grp_blocks above 0",
            lambda options: options["grp_blocks"],
            *("grp_window", "drop_path"),
        ),
        Needs(
            "a head with `refine`",
            lambda options: options["refine"],
            *("split_threshold", "trained_voxels", "returns_around"),
        ),
        Needs(
            "a network with `additions`",
            lambda options: options["additions"],
            *_ADDITIONS,
        ),
        Needs(
            "PVP's own head, and not another",
            lambda options: not options["head"],
            *("head_width", "block_size", "refine", "*_threshold", "trained_*", "additions"),
            *_ADDITIONS,
        ),
        Within("occupied_threshold", "drop_path", least=0, below=1),
        Within("split_threshold", least=0, most=1),
        Within("trained_blocks", above=0, most=1),
        Within("grp_blocks", "cross_entropy_weight", "camera.backbone_rate", least=0),
        Within("point_widths", "lidar_widths", "dense_widths", least=1),
        Within("pyramid_width", "head_width", least=1),
        Within("polar_shape", "z_strides", "grp_window", "block_depth", least=1),
        Within("camera.*_width", "trained_voxels", "return_spreads", least=1),
    )


def _tile(z_strides: Shape, dense_widths: tuple[int, ...], grp_window: Shape) -> Shape:
    """Return the smallest `polar_shape` that the strides and GRP's windows divide."""
    window_r, window_theta, window_z = grp_window
    dense_stride = 2 ** (len(dense_widths) - 1)  # it must divide theta, which wraps at every level
    return (
        _VOLUME_STRIDE * window_r,
        _VOLUME_STRIDE * math.lcm(window_theta, dense_stride),
        math.prod(z_strides) * window_z,
    )


def _check_sizes(polar_shape: Shape, tile: Shape, channels: int) -> None:
    """Refuse a grid that is not made of whole tiles, or channels that GRP's heads do not divide."""
    if any(size % multiple for size, multiple in zip(polar_shape, tile, strict=True)):
        raise ConfigError(
            f"polar_shape is {list(polar_shape)}. For these z_strides, dense_widths and "
            f"grp_window, give multiples of {list(tile)}."
        )
    if channels % HEADS:
        raise ConfigError(
            f"GRP has {HEADS} heads. Make the first of dense_widths a multiple of {HEADS}."
        )
