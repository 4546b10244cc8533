"""Lifting: each patch's context is spread along its ray by its depth, and summed in the cells."""

from math import prod

import torch
from torch import Tensor
from torch.nn.functional import embedding_bag

from ringvox.geometry import unproject
from ringvox.models.pvp.cell_grid import CellGrid
from ringvox.models.pvp.depth import BINS, bin_centres
from ringvox.models.pvp.image_encoder import STRIDE
from ringvox.structures import Cameras


def lift(depth: Tensor, context: Tensor, cameras: Cameras, grid: CellGrid) -> Tensor:
    """One frame's (R, A, Z, C) from (K, BINS, h, w) probabilities and (K, C, h, w) context.

    Their outer product would take 1.2 GB at paper size. It is never made: each cell is a weighted
    bag of rows of the context.
    """
    _, channels, rows, columns = context.shape
    v, u = ((torch.arange(n, device=depth.device) + 0.5) * STRIDE for n in (rows, columns))
    v, u, metres = torch.meshgrid(v, u, bin_centres(depth.device), indexing="ij")
    samples = torch.stack([u, v, metres], 3).view(-1, 3)
    position = grid.position(unproject(cameras, samples).flatten(0, 1))  # (K * h * w * BINS, 3)
    inside = grid.contains(position).nonzero()[:, 0]
    r, a, z = position[inside].floor().int().unbind(1)
    cells, order = ((r * grid.shape[1] + a) * grid.shape[2] + z).sort(stable=True)
    inside = inside[order]
    all_cells = torch.arange(prod(grid.shape), device=cells.device, dtype=cells.dtype)
    return embedding_bag(
        inside // BINS,
        context.movedim(1, -1).reshape(-1, channels).float(),
        torch.searchsorted(cells, all_cells),
        mode="sum",
        per_sample_weights=depth.movedim(1, -1).flatten().float().index_select(0, inside),
    ).view(*grid.shape, channels)
