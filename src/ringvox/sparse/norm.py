"""Batch norm of (V, C) rows, with the residual and the ReLU that follow it.

A synchronised norm adds float32 sums over the ranks. So it never waits for the device, and a rank
without rows takes part like any other.
"""

from typing import Any

import torch
from torch import Tensor, distributed, nn
from torch.autograd.function import once_differentiable

from ringvox.devices import uncompiled
from ringvox.sparse import torch_norm
from ringvox.sparse.autograd import Epilogue
from ringvox.sparse.choice import uses_triton

Norm = nn.BatchNorm1d | nn.BatchNorm2d | nn.BatchNorm3d | nn.SyncBatchNorm


def folded(norm: Norm, residual: Tensor | None = None, relu: bool = False) -> Epilogue:
    """What the norm does outside training, for a convolution to do as it stores its rows."""
    statistics = norm.running_mean, norm.running_var, norm.eps
    return Epilogue(norm.bias, norm.weight, *statistics, residual, relu)


@uncompiled
def normalise(
    norm: Norm, rows: Tensor, residual: Tensor | None = None, relu: bool = False
) -> Tensor:
    """relu(norm(rows) + residual). A lone rank with under two rows uses the running statistics."""
    steps, group = folded(norm, residual, relu), _group(norm)
    if not norm.training or (group is None and len(rows) < 2):
        return steps(rows)
    if group is None and not uses_triton(rows):
        assert norm.momentum is not None and norm.num_batches_tracked is not None
        norm.num_batches_tracked.add_(1)
        given = steps.mean, steps.variance, steps.gain, steps.bias, True, norm.momentum, norm.eps
        return steps.after_norm(nn.functional.batch_norm(rows, *given))
    steps.require_fit(*rows.shape)
    return _Norm.apply(rows.contiguous(), steps.bias, steps.gain, residual, steps, norm, group)


class SummedNorm(nn.SyncBatchNorm):
    """`SyncBatchNorm` by those sums, for (B, C, ...) inputs, and only with its default options."""

    def forward(self, input: Tensor) -> Tensor:
        if not self.training:
            return super().forward(input)
        last = input.movedim(1, -1)
        result = normalise(self, last.flatten(0, -2)).view(last.shape).movedim(-1, 1)
        return result.contiguous() if input.is_contiguous() else result


def _group(norm: Norm) -> Any:
    if not (isinstance(norm, nn.SyncBatchNorm) and distributed.is_initialized()):
        return None
    group = norm.process_group or distributed.group.WORLD
    return group if distributed.get_world_size(group) > 1 else None


class _Norm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, *arguments: Any) -> Tensor:
        *tensors, steps, norm, ctx.group = arguments
        ctx.kernels, ctx.steps = torch_norm, steps._replace(residual=None)
        if uses_triton(rows):
            from ringvox.sparse.fused import norm as fused

            ctx.kernels = fused
        sums = ctx.kernels.moments(rows, steps.mean)
        if ctx.group is not None:
            distributed.all_reduce(sums, group=ctx.group)
        ctx.save_for_backward(rows, sums, tensors[-1])
        return ctx.kernels.normalise_by(rows, sums, steps, norm.momentum, norm.num_batches_tracked)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        rows, sums, residual = ctx.saved_tensors
        given = grad.contiguous(), rows, sums, ctx.steps._replace(residual=residual)
        ranks = 1 if ctx.group is None else distributed.get_world_size(ctx.group)
        # DDP averages the weights' gradients, so each rank may give it that mean already.
        means = ctx.kernels.gradient_sums(*given, ranks)
        if ctx.group is not None:
            distributed.all_reduce(means, group=ctx.group)
        to_rows, to_residual = ctx.kernels.input_gradients(*given, ranks, means)
        return to_rows, *means, to_residual, None, None, None
