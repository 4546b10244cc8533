"""Small inputs and networks that several test files use."""

import os
from dataclasses import replace

import torch

from ringvox.cli import main
from ringvox.datasets.nuscenes.classes import NUSCENES, OPENOCCUPANCY
from ringvox.datasets.semantickitti.classes import SEMANTICKITTI
from ringvox.models import PVP, Backbone, Joint, RapidSeg
from ringvox.models.backbones.unet import UNetOptions
from ringvox.models.pvp.head import Places
from ringvox.models.rapid_seg.nested_autoencoder import AutoencoderOptions
from ringvox.option_rules import already_vetted
from ringvox.structures import Frame, Grid, Occupancy, Scan
from ringvox.training import OpenOccupancyData

SMALL_GRID = Grid((64, 64, 16), (-6.4, -6.4, -1.6), 0.2)
SMALL_OCCUPANCY = replace(OPENOCCUPANCY, grid=SMALL_GRID)


def random_scan(count, spread=5.0):
    """Build a scan of labelled points, uniform within `spread` metres in x and y, and 1 m in z."""
    xyz = (torch.rand(count, 3) * 2 - 1) * torch.tensor([spread, spread, 1.0])
    scan = Scan.from_sensor(xyz, torch.rand(count), torch.randint(8, (count,)))
    return replace(scan, labels=torch.randint(6, (count,)))


def occupancy_frame(count):
    """Build a frame of random points, in which each point's voxel has the point's label."""
    scan = random_scan(count)
    voxels = SMALL_GRID.locate(scan.xyz)
    labels = 1 + (voxels[:, 0] + 3 * voxels[:, 1]) % 5
    occupancy = Occupancy.by_majority(SMALL_GRID, voxels, labels)
    return Frame("frame", replace(scan, labels=labels), occupancy)


@already_vetted()  # a test may switch off a part whose sizes are given here
def small_rapid_seg(label_space=SEMANTICKITTI, **options):
    """Build a RAPiD-Seg that is small enough for a test. `options` override its sizes."""
    sizes = {
        "voxel_size": 0.4,
        "point_width": 16,
        "autoencoder": AutoencoderOptions(slots=2, widths=(12, 8, 6), anchors=64),
        "unet": UNetOptions(8, (8, 12, 16), (1, 1, 1), (12, 8, 8), (1, 1, 1)),
    }
    return RapidSeg(label_space, **sizes | options)


@already_vetted()
def small_pvp(grid=SMALL_GRID, label_space=OPENOCCUPANCY, **options):
    """Build a PVP on `grid` that is small enough for a test. `options` override its sizes."""
    sizes = {
        "polar_shape": (32, 128, 32),
        "lidar_widths": (4, 6, 8, 8),
        "dense_widths": (8, 12),
        "blocks": 1,
        "block_depth": 1,
        "grp_window": (2, 2, 2),
        "head_width": 16,
        "trained_voxels": 2048,
        "point_widths": (),
        "point_pooling": "mean",
        "downsampling": "tiled",
        "grp_blocks": 1,
        "drop_path": 0.0,
    }
    return PVP(replace(label_space, grid=grid), **sizes | options)


def small_joint(voxels=SMALL_OCCUPANCY, seg=None, occ=None, **options):
    """Build a small joint network. `seg` and `occ` are dicts of options for its two parts."""
    return Joint(
        (NUSCENES, voxels),
        lambda space: small_rapid_seg(space, **{"variant": "ring"} | (seg or {})),
        lambda space: small_pvp(space.grid, space, **occ or {}),
        **options,
    )


class OwnNuScenesData(OpenOccupancyData):
    """A data module that a user has subclassed outside ringvox."""


class Pointwise(Backbone):
    """A backbone that a user has written: one linear layer on each voxel."""

    def __init__(self, in_channels: int, width: int = 8):
        super().__init__()
        self.layer, self.widths = torch.nn.Linear(in_channels, width), {1: width}

    def forward(self, x):
        return {1: self.layer(x.features).relu()}


def run_in_own_group(arguments):
    """Run the command line in its own process group, so that it can be killed with its children."""
    import wandb

    os.setsid()
    wandb.setup = None  # the run goes on without W&B, whose service would take a second to start
    main(arguments)


def voxel_logits(pvp, batch, voxels):
    """Return PVP's logits for (Q, 3) voxels of a batch's first frame."""
    features, _ = pvp.encode(pvp.index(batch))
    places = Places(voxels.new_zeros(len(voxels)), voxels)
    return pvp.head.voxel_logits(pvp.head.inputs(features), places)
