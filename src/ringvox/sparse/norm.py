"""Batch norm of (V, C) rows, fused with the residual and the ReLU that follow it.

A synchronised norm all-reduces float32 sums over the ranks. Unlike torch's, it never makes the host
wait for the GPU, and a rank that has no rows takes part like any other.
"""

from functools import cache
from types import ModuleType
from typing import Any, NamedTuple

import torch
from torch import Tensor, distributed, nn
from torch.autograd.function import once_differentiable

from ringvox.devices import uncompiled
from ringvox.sparse.backends import (
    NO_EPILOGUE,
    Convolve,
    Epilogue,
    Kernels,
    cast_weight,
    gradient_strides,
    torch_backend,
)
from ringvox.sparse.choice import uses_triton
from ringvox.sparse.kernel_map import KernelMap

Norm = nn.BatchNorm1d | nn.BatchNorm2d | nn.BatchNorm3d | nn.SyncBatchNorm


def folded(norm: Norm, residual: Tensor | None = None, relu: bool = False) -> Epilogue:
    """Return a batch norm, with its running statistics, as the epilogue of the layer before it."""
    statistics = norm.running_mean, norm.running_var, norm.eps
    return Epilogue(norm.bias, norm.weight, *statistics, residual, relu)


@uncompiled
def normalise(
    norm: Norm,
    rows: Tensor,
    residual: Tensor | None = None,
    relu: bool = False,
    count: Tensor | None = None,
) -> Tensor:
    """Compute relu(norm(rows) + residual) on (V, C) rows. The residual and the ReLU are optional.

    Given the `count` of a padded `VoxelSet`, only that many rows enter the batch's statistics. An
    unsynchronised norm that gets fewer than two rows uses its running statistics, even in training.
    """
    epilogue = folded(norm, residual, relu)
    group = _process_group(norm)
    if not norm.training or (group is None and len(rows) < 2):
        return epilogue(rows)
    if group is None and count is None and not uses_triton(rows):
        assert norm.momentum is not None and norm.num_batches_tracked is not None
        norm.num_batches_tracked.add_(1)
        state = norm.running_mean, norm.running_var, norm.weight, norm.bias
        rows = nn.functional.batch_norm(rows, *state, True, norm.momentum, norm.eps)
        return epilogue.after_norm(rows)
    epilogue.require_fit(*rows.shape)
    layer = _Layer(norm, epilogue, group, count)
    return _NormFromSums.apply(rows.contiguous(), None, norm.bias, norm.weight, residual, layer)


class BatchNormStep(NamedTuple):
    """The batch norm, residual and ReLU that follow a convolution, in or outside training."""

    norm: Norm
    residual: Tensor | None
    relu: bool

    def after_convolution(
        self,
        convolution: Convolve,
        features: Tensor,
        weight: Tensor,
        kernel_map: KernelMap,
        count: Tensor | None,
    ) -> Tensor:
        """Convolve and normalise: one kernel outside training, and one autograd node in it."""
        norm, residual, relu = self
        epilogue = folded(norm, residual, relu)
        epilogue.require_fit(kernel_map.num_outputs, weight.shape[-1])
        if not norm.training:
            return convolution(features, weight, kernel_map, epilogue)
        # Only on a GPU does the cost of a node matter.
        if (
            isinstance(convolution, Kernels)
            and kernel_map.num_outputs > 1
            and uses_triton(features)
        ):
            layer = _Layer(norm, epilogue, _process_group(norm), count, convolution, kernel_map)
            return _NormFromSums.apply(features, weight, *epilogue[:2], residual, layer)
        rows = convolution(features, weight, kernel_map, NO_EPILOGUE)
        return normalise(norm, rows, residual, relu, count)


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


class _Layer(NamedTuple):
    """A norm in training, with the convolution before it if the two share an autograd node."""

    norm: Norm
    epilogue: Epilogue
    group: Any  # of the ranks that it is synchronised over
    real_rows: Tensor | None  # their count, if there is padding
    kernels: Kernels | None = None
    kernel_map: KernelMap | None = None


@cache
def _triton_steps() -> ModuleType:
    from ringvox.sparse.backends.triton_backend import norm

    return norm


class _NormFromSums(torch.autograd.Function):
    """Training-mode batch norm in two steps each way, with an all-reduce of sums between them.

    With a `weight`, the input is first convolved. The layer's epilogue holds the bias, scale and
    residual. They are also arguments, to get gradients.
    """

    @staticmethod
    def forward(
        ctx: Any, features: Tensor, weight: Tensor | None, bias: Tensor, scale: Tensor,
        residual: Tensor | None, layer: _Layer,
    ) -> Tensor:  # fmt: skip
        norm, epilogue, group, count, kernels, kernel_map = layer
        rows = features
        if kernels and kernel_map and weight is not None:
            ctx.strides = gradient_strides(weight)
            weight = cast_weight(weight, features.dtype)
            rows = kernels.forward(features, weight, kernel_map, NO_EPILOGUE)
        ctx.layer = (
            layer if residual is None else layer._replace(epilogue=epilogue._replace(residual=None))
        )
        ctx.steps = steps = _triton_steps() if uses_triton(rows) else torch_backend
        sums = steps.moments(rows, epilogue.mean, count)
        if group is not None:
            distributed.all_reduce(sums, group=group)
        ctx.save_for_backward(features, weight, rows, sums, residual)
        return steps.normalise_by(
            rows, sums, epilogue, norm.momentum, norm.num_batches_tracked, count
        )

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        features, weight, rows, sums, residual = ctx.saved_tensors
        _, epilogue, group, count, kernels, kernel_map = ctx.layer
        if residual is not None:
            epilogue = epilogue._replace(residual=residual)
        ranks = 1 if group is None else distributed.get_world_size(group)
        arguments = grad.contiguous(), rows, sums, epilogue, ranks, count
        # DDP averages a parameter's gradient over the ranks, so each may return the mean already.
        parameter_grads = ctx.steps.gradient_sums(*arguments)
        if group is not None:
            distributed.all_reduce(parameter_grads, group=group)
        rows_grad, residual_grad = ctx.steps.input_gradients(*arguments, parameter_grads)
        input_grads = rows_grad, None
        if weight is not None:
            input_grads = kernels.backward(features, weight, rows_grad, kernel_map, ctx.strides)
        return *input_grads, *parameter_grads.unbind(), residual_grad, None
