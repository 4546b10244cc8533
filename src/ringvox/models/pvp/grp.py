"""Global Represent Propagation, which brings scene-wide context into the dense polar volume.

Volumes are (B, R, A, Z, C). Position enters only as offsets between cells.
"""

from collections.abc import Callable
from functools import cache, partial
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from ringvox.devices import constant, on_host, uncompiled
from ringvox.models.pvp.cell_grid import CellGrid
from ringvox.sparse import Shape


class OffsetAttention(nn.Module):
    """Pre-norm multi-head attention with a learned bias for each offset between cell centres."""

    def __init__(self, channels: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.norm = nn.LayerNorm(channels)
        self.query = nn.Linear(channels, channels)
        self.key = nn.Linear(channels, channels, bias=False)
        self.value = nn.Linear(channels, channels)
        self.output = nn.Linear(channels, channels)
        self.bias = nn.Sequential(nn.Linear(5, 16), nn.ReLU(), nn.Linear(16, heads, bias=False))

    def forward(
        self,
        queries: Tensor,
        context: Tensor,
        offsets: Tensor,
        spread: Callable[[Tensor], Tensor] = lambda rows: rows,
        mask: Tensor | None = None,
    ) -> Tensor:
        """What (..., Q, C) `queries` take from the (..., K, C) `spread(context)`.

        `offsets` are (..., Q, K, 5), and a `mask` is added to the scores.
        """
        normed = self.norm(context)
        queries = normed if queries is context else self.norm(queries)
        q, k, v = (
            part.unflatten(-1, (self.heads, -1)).transpose(-2, -3)
            for part in (self.query(queries), spread(self.key(normed)), spread(self.value(normed)))
        )
        bias = self.bias(offsets).movedim(-1, -3)
        attended = _attention(q, k, v, bias if mask is None else bias + mask)
        return self.output(attended.transpose(-2, -3).flatten(-2))


def _attention(q: Tensor, k: Tensor, v: Tensor, bias: Tensor) -> Tensor:
    """On (..., heads, rows, width). The fused kernels take four axes, and widths in eights."""
    (*groups, _, _, width), spare = q.shape, 0 if on_host(q) else -q.shape[-1] % 8
    q, k, v = (F.pad(part, (0, spare)) if spare else part for part in (q, k, v))
    q, k, v, bias = (
        part.flatten(0, -4) for part in (q, k, v, bias.to(q.dtype).expand(*groups, -1, -1, -1))
    )
    attended = F.scaled_dot_product_attention(q, k, v, bias, scale=width**-0.5)
    return attended[..., :width].unflatten(0, groups)


class Geometry(NamedTuple):
    """What follows from the grid and the window alone."""

    within: Tensor  # (1, R', 1, Z', W, W, 5): the offsets between a window's cells
    lines: list[Tensor]  # between the windows of a line along each axis
    around: Tensor  # from each cell to the 27 windows around its own
    beyond: Tensor  # -inf for those of the 27 that lie outside the grid


class GRP(nn.Module):
    """Condense windows, attend along whole lines, and propagate back. `grid` is the volume's."""

    def __init__(
        self, channels: int, grid: CellGrid, window: Shape, heads: int = 4, drop_path: float = 0.0
    ) -> None:
        super().__init__()
        self.drop_path = drop_path
        self.grid, self.window = grid, window
        self.condense = OffsetAttention(channels, heads)
        self.lines = nn.ModuleList(OffsetAttention(channels, heads) for _ in range(3))
        self.propagate = OffsetAttention(channels, heads)
        self.mlp = nn.Sequential(
            nn.LayerNorm(channels),
            nn.Linear(channels, 2 * channels),
            nn.GELU(),
            nn.Linear(2 * channels, channels),
        )

    def forward(self, volume: Tensor) -> Tensor:
        if torch.is_grad_enabled() and on_host(volume):  # it is cheap to redo, and 1 GB to keep
            return checkpoint(self._attend, volume, use_reentrant=False)
        return self._attend(volume)

    def _attend(self, volume: Tensor) -> Tensor:
        geometry = _geometry(self.grid, self.window, volume.device)
        cells = _to_windows(volume, self.window)  # (B, R', A', Z', W, C)

        # The cell with the highest channel mean represents its window, and attends over it.
        chosen = cells.mean(-1, keepdim=True).argmax(-2, keepdim=True)
        first = cells.take_along_dim(chosen, -2)
        offsets = geometry.within.take_along_dim(chosen[..., None], -3)
        representatives = (first + self.condense(first, cells, offsets)).squeeze(-2)

        for axis, (attention, offsets) in enumerate(
            zip(self.lines, geometry.lines, strict=True), 1
        ):
            line = representatives.movedim(axis, -2)
            representatives = (line + attention(line, line, offsets)).movedim(-2, axis)

        # Each cell attends over the 3 x 3 x 3 representatives around its window.
        around = partial(_neighbours, wraps=self.grid.wraps)
        taken = self.propagate(cells, representatives, geometry.around, around, geometry.beyond)
        cells = self._add(cells, taken)
        split = self._add(cells, self.mlp(cells)).unflatten(4, self.window)
        return split.permute(0, 1, 4, 2, 5, 3, 6, 7).reshape(volume.shape)

    def _add(self, cells: Tensor, branch: Tensor) -> Tensor:
        """In training, a frame may skip the branch."""
        if not (self.training and self.drop_path):
            return cells + branch
        kept = F.dropout(branch.new_ones(len(branch), 1, 1, 1, 1, 1), self.drop_path)
        return cells.addcmul(branch, kept)


@uncompiled
@cache
@torch.inference_mode(False)  # it may be used in training later
def _geometry(grid: CellGrid, window: Shape, device: torch.device) -> Geometry:
    def offsets(origins: Tensor, others: Tensor) -> Tensor:
        """(..., Q, K, 5) from centres (..., Q, 3) and (..., K, 3)."""
        measures = grid.offsets(origins[..., :, None, :], others[..., None, :, :])
        return torch.stack(torch.broadcast_tensors(*measures), -1)

    sizes = zip(grid.shape, grid.cell, strict=True)
    axes = [(torch.arange(count, device=device) + 0.5) * size for count, size in sizes]
    centres = _to_windows(torch.stack(torch.meshgrid(*axes, indexing="ij"), -1)[None], window)
    # Offsets are the same at every azimuth, so one column of windows gives them all.
    middles, column = centres.mean(-2), centres[:, :, :1]
    lines = [(middles if axis == 2 else middles[:, :, :1]).movedim(axis, -2) for axis in (1, 2, 3)]
    steps = torch.cartesian_prod(*[constant((-1, 0, 1), centres)] * 3)
    steps = steps * (constant(grid.cell, centres) * constant(window, centres))
    exists = _neighbours(torch.ones_like(middles[..., :1]), grid.wraps)[..., None, None, :, 0]
    return Geometry(
        offsets(column, column),
        [offsets(line, line) for line in lines],
        offsets(column, column.mean(-2, keepdim=True) + steps),
        (exists[:, :, :1] if grid.wraps else exists).log(),
    )


def _neighbours(volume: Tensor, wraps: bool) -> Tensor:
    """(B, R, A, Z, C) to (B, R, A, Z, 27, C), which is zero beyond the grid."""
    if wraps:
        volume = torch.cat([volume[:, :, -1:], volume, volume[:, :, :1]], 2)
    sides = 0 if wraps else 1
    padded = F.pad(volume, (0, 0, 1, 1, sides, sides, 1, 1))
    cubes = padded.unfold(1, 3, 1).unfold(2, 3, 1).unfold(3, 3, 1)
    return cubes.movedim(4, -1).flatten(4, 6)


def _to_windows(volume: Tensor, window: Shape) -> Tensor:
    (batch, r, a, z, channels), (wr, wa, wz) = volume.shape, window
    split = volume.reshape(batch, r // wr, wr, a // wa, wa, z // wz, wz, channels)
    return split.permute(0, 1, 3, 5, 2, 4, 6, 7).flatten(4, 6)
