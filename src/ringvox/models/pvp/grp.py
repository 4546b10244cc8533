"""Global Represent Propagation, which brings scene-wide context into the dense polar volume.

Volumes are (B, R, A, Z, C). Position enters only as offsets between cells.
"""

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from ringvox.devices import constant
from ringvox.models.pvp.cell_grid import CellGrid
from ringvox.sparse import Shape


class OffsetAttention(nn.Module):
    """Pre-norm multi-head attention with a learned bias for each offset between cell centres."""

    def __init__(self, channels: int, heads: int, grid: CellGrid) -> None:
        super().__init__()
        self.heads, self.grid = heads, grid
        self.norm = nn.LayerNorm(channels)
        self.query = nn.Linear(channels, channels)
        self.key = nn.Linear(channels, channels, bias=False)
        self.value = nn.Linear(channels, channels)
        self.output = nn.Linear(channels, channels)
        self.bias = nn.Sequential(nn.Linear(5, 16), nn.ReLU(), nn.Linear(16, heads, bias=False))

    def offset_bias(self, origins: Tensor, others: Tensor) -> Tensor:
        """(..., heads, Q, K) from centres (..., Q, 3) and (..., K, 3) in the grid's coordinates."""
        offsets = self.grid.offsets(origins[..., :, None, :], others[..., None, :, :])
        return self.bias(torch.stack(torch.broadcast_tensors(*offsets), -1)).movedim(-1, -3)

    def forward(self, queries: Tensor, context: Tensor, bias: Tensor) -> Tensor:
        """What (..., Q, C) `queries` take from (..., K, C) `context`."""
        queries, context = self.norm(queries), self.norm(context)
        q, k, v = (
            part.unflatten(-1, (self.heads, -1)).transpose(-2, -3)
            for part in (self.query(queries), self.key(context), self.value(context))
        )
        weights = (q @ k.mT * q.shape[-1] ** -0.5 + bias).softmax(-1)
        return self.output((weights @ v).transpose(-2, -3).flatten(-2))


class GRP(nn.Module):
    """Condense windows, attend along whole lines, and propagate back. `grid` is the volume's."""

    def __init__(self, channels: int, grid: CellGrid, window: Shape, heads: int = 4) -> None:
        super().__init__()
        self.grid, self.window = grid, window
        self.condense = OffsetAttention(channels, heads, grid)
        self.lines = nn.ModuleList(OffsetAttention(channels, heads, grid) for _ in range(3))
        self.propagate = OffsetAttention(channels, heads, grid)
        self.mlp = nn.Sequential(
            nn.LayerNorm(channels),
            nn.Linear(channels, 2 * channels),
            nn.GELU(),
            nn.Linear(2 * channels, channels),
        )

    def forward(self, volume: Tensor) -> Tensor:
        """It is cheap to redo in backward, and 1 GB to keep."""
        if not torch.is_grad_enabled():
            return self._attend(volume)
        return checkpoint(self._attend, volume, use_reentrant=False, preserve_rng_state=False)

    def _attend(self, volume: Tensor) -> Tensor:
        cells = self._to_windows(volume)  # (B, R', A', Z', W, C)
        centres = self._to_windows(self._centres(volume.device)[None])  # (1, R', A', Z', W, 3)
        window_centres = centres.mean(-2)

        representatives = self._condense(cells, centres)  # (B, R', A', Z', C)
        for axis, attention in enumerate(self.lines, start=1):
            assert isinstance(attention, OffsetAttention)
            line = representatives.movedim(axis, -2)
            # Offsets are the same at every azimuth, so one column of windows gives them all.
            places = (window_centres if axis == 2 else window_centres[:, :, :1]).movedim(axis, -2)
            line = line + attention(line, line, attention.offset_bias(places, places))
            representatives = line.movedim(-2, axis)

        cells = cells + self._propagate(cells, centres[:, :, :1], representatives)
        return self._from_windows(cells + self.mlp(cells))

    def _condense(self, cells: Tensor, centres: Tensor) -> Tensor:
        """The cell with the highest channel mean represents its window, and attends over it."""
        chosen = cells.mean(-1, keepdim=True).argmax(-2, keepdim=True)
        representative = cells.take_along_dim(chosen, -2)
        bias = self.condense.offset_bias(centres.take_along_dim(chosen, -2), centres)
        return (representative + self.condense(representative, cells, bias)).squeeze(-2)

    def _propagate(self, cells: Tensor, centres: Tensor, representatives: Tensor) -> Tensor:
        """Each cell attends over the 3 x 3 x 3 representatives around its window."""
        steps = torch.cartesian_prod(*[constant((-1, 0, 1), centres)] * 3)
        stride = constant(self.grid.cell, centres) * constant(self.window, centres)
        bias = self.propagate.offset_bias(centres, centres.mean(-2, keepdim=True) + steps * stride)
        exists = self._neighbours(torch.ones_like(representatives[:1, ..., :1]))
        bias = bias.masked_fill(exists[..., None, None, :, 0] == 0, -torch.inf)
        return self.propagate(cells, self._neighbours(representatives), bias)

    def _neighbours(self, volume: Tensor) -> Tensor:
        """(B, R, A, Z, C) to (B, R, A, Z, 27, C), which is zero beyond the grid."""
        if self.grid.wraps:
            volume = torch.cat([volume[:, :, -1:], volume, volume[:, :, :1]], 2)
        sides = 0 if self.grid.wraps else 1
        padded = F.pad(volume, (0, 0, 1, 1, sides, sides, 1, 1))
        return padded.unfold(1, 3, 1).unfold(2, 3, 1).unfold(3, 3, 1).flatten(-3).mT

    def _centres(self, device: torch.device) -> Tensor:
        """(R, A, Z, 3) in the grid's coordinates, each from its lower edge."""
        sizes = zip(self.grid.shape, self.grid.cell, strict=True)
        axes = [(torch.arange(count, device=device) + 0.5) * size for count, size in sizes]
        return torch.stack(torch.meshgrid(*axes, indexing="ij"), -1)

    def _to_windows(self, volume: Tensor) -> Tensor:
        batch, r, a, z, channels = volume.shape
        wr, wa, wz = self.window
        split = volume.reshape(batch, r // wr, wr, a // wa, wa, z // wz, wz, channels)
        return split.permute(0, 1, 3, 5, 2, 4, 6, 7).flatten(4, 6)

    def _from_windows(self, cells: Tensor) -> Tensor:
        split = cells.unflatten(4, self.window).permute(0, 1, 4, 2, 5, 3, 6, 7)
        return split.reshape(len(cells), *self.grid.shape, -1)
