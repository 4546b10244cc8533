"""Batch norm of (V, C) rows, fused with the residual and the ReLU that follow it.

A synchronised norm all-reduces float32 sums over the ranks. Unlike torch's, it never makes the host
wait for the GPU, and a rank that has no rows takes part like any other.
"""

from typing import Any

import torch
from torch import Tensor, distributed, nn
from torch.autograd.function import once_differentiable

from ringvox.devices import uncompiled
from ringvox.sparse.backends import Epilogue, torch_backend
from ringvox.sparse.choice import uses_triton

Norm = nn.BatchNorm1d | nn.BatchNorm2d | nn.BatchNorm3d | nn.SyncBatchNorm


def folded(norm: Norm, residual: Tensor | None = None, relu: bool = False) -> Epilogue:
    """Return a batch norm, with its running statistics, as the epilogue of the layer before it."""
    statistics = norm.running_mean, norm.running_var, norm.eps
    return Epilogue(norm.bias, norm.weight, *statistics, residual, relu)


@uncompiled
def normalise(
    norm: Norm, rows: Tensor, residual: Tensor | None = None, relu: bool = False
) -> Tensor:
    """Compute relu(norm(rows) + residual) on (V, C) rows. The residual and the ReLU are optional.

    An unsynchronised norm that gets fewer than two rows uses its running statistics, even in
    training.
    """
    epilogue = folded(norm, residual, relu)
    group = _process_group(norm)
    if not norm.training or (group is None and len(rows) < 2):
        return epilogue(rows)
    if group is None and not uses_triton(rows):
        assert norm.momentum is not None and norm.num_batches_tracked is not None
        norm.num_batches_tracked.add_(1)
        state = norm.running_mean, norm.running_var, norm.weight, norm.bias
        rows = nn.functional.batch_norm(rows, *state, True, norm.momentum, norm.eps)
        return epilogue.after_norm(rows)
    epilogue.require_fit(*rows.shape)
    return _NormFromSums.apply(
        rows.contiguous(), norm.bias, norm.weight, residual, epilogue, norm, group
    )


class SummedNorm(nn.SyncBatchNorm):
    """A `SyncBatchNorm` of (B, C, ...) inputs that all-reduces sums, without waiting for the GPU.

    It supports only the default options: an affine transform, running statistics and a momentum.
    """

    def forward(self, input: Tensor) -> Tensor:
        if not self.training:
            return super().forward(input)
        channels_last = input.movedim(1, -1)
        rows = normalise(self, channels_last.flatten(0, -2))
        result = rows.view(channels_last.shape).movedim(-1, 1)
        return result.contiguous() if input.is_contiguous() else result


def _process_group(norm: Norm) -> Any:
    """Return the group of ranks that a norm is synchronised over, or None if it runs alone."""
    if not (isinstance(norm, nn.SyncBatchNorm) and distributed.is_initialized()):
        return None
    group = norm.process_group or distributed.group.WORLD
    return group if distributed.get_world_size(group) > 1 else None


class _NormFromSums(torch.autograd.Function):
    """Training-mode batch norm in two steps each way, with an all-reduce of sums between them.

    The epilogue holds the bias, scale and residual. They are also arguments, to get gradients.
    """

    @staticmethod
    def forward(
        ctx: Any, rows: Tensor, bias: Tensor, scale: Tensor, residual: Tensor | None,
        epilogue: Epilogue, norm: Norm, group: Any,
    ) -> Tensor:  # fmt: skip
        ctx.group = group
        ctx.epilogue = epilogue._replace(residual=None)
        ctx.steps = torch_backend
        if uses_triton(rows):
            from ringvox.sparse.backends.triton_backend import norm as triton_norm

            ctx.steps = triton_norm
        sums = ctx.steps.moments(rows, epilogue.mean)
        if group is not None:
            distributed.all_reduce(sums, group=group)
        ctx.save_for_backward(rows, sums, residual)
        return ctx.steps.normalise_by(rows, sums, epilogue, norm.momentum, norm.num_batches_tracked)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        rows, sums, residual = ctx.saved_tensors
        ranks = 1 if ctx.group is None else distributed.get_world_size(ctx.group)
        arguments = grad.contiguous(), rows, sums, ctx.epilogue._replace(residual=residual), ranks
        # DDP averages a parameter's gradient over the ranks, so each may return the mean already.
        parameter_grads = ctx.steps.gradient_sums(*arguments)
        if ctx.group is not None:
            distributed.all_reduce(parameter_grads, group=ctx.group)
        rows_grad, residual_grad = ctx.steps.input_gradients(*arguments, parameter_grads)
        return rows_grad, *parameter_grads, residual_grad, None, None, None
