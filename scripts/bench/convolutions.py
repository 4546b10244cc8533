"""Sparse convolution: single layers, all of U-Net 34's, and its whole training step."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple
from unittest.mock import Mock, patch

import torch
from torch import Tensor

import spconv_peer
from measure import Bench, Row, beside, require_agreement
from ringvox.models.backbones import LinearHead
from ringvox.models.backbones.unet import UNet
from ringvox.nn import sparse_layers
from ringvox.sparse import Backend, KernelMap, SparseTensor, VoxelSet, convolve, use_backend

Convolve = Callable[[Tensor, Tensor, KernelMap], Tensor]


class Layer(NamedTuple):
    features: Tensor
    weight: Tensor
    kernel_map: KernelMap
    upstream: Tensor

    @classmethod
    def random(
        cls, kernel_map: KernelMap, channels: tuple[int, int], dtype: torch.dtype
    ) -> "Layer":
        draw = partial(torch.randn, device=kernel_map.sources.device, dtype=dtype)
        features = draw(kernel_map.num_inputs, channels[0]).requires_grad_()
        weight = draw(len(kernel_map.sources), *channels).requires_grad_()
        return cls(features, weight, kernel_map, draw(kernel_map.num_outputs, channels[1]))

    @property
    def flops(self) -> int:
        """Of the forward product and the two backward ones."""
        return 6 * len(self.kernel_map.pairs.inputs) * self.weight[0].numel()

    def run(self, function: Convolve) -> list[Tensor]:
        result = function(self.features, self.weight, self.kernel_map)
        return [result.detach(), *torch.autograd.grad(result, self[:2], self.upstream)]


def layers(bench: Bench) -> Iterator[Row]:
    """One 3x3x3 layer, forward and backward, with its map at hand."""
    levels = [bench.voxels()]
    for _ in range(3):
        levels.append(levels[-1].coarser((2, 2, 2))[0])
    for dtype in bench.dtypes:
        for level, width in ((0, 32), (0, 96), (2, 128), (3, 256)):
            layer = Layer.random(levels[level].kernel_map((3, 3, 3)), (width, width), dtype)
            row = {"dtype": _name(dtype), "voxels": f"{len(levels[level]):,}", "width": str(width)}
            peers = {"plain": _Plain.apply}
            if bench.on_gpu or dtype == torch.float32:
                for name, library in spconv_peer.installed(bench.on_gpu).items():
                    peers[name] = spconv_peer.submanifold(library, levels[level], layer.weight)
            yield row | _race_layers(bench, [layer], dtype, peers)


class _Classifier(torch.nn.Module):
    """U-Net 34 and its head."""

    def __init__(self) -> None:
        super().__init__()
        self.backbone = UNet(4)
        self.head = LinearHead(self.backbone.widths, 19, interpolate=False)

    def forward(self, x: SparseTensor) -> Tensor:
        return self.head(self.backbone(x), x.voxels)


def together(bench: Bench) -> Iterator[Row]:
    """All of U-Net 34's convolutions, forward and backward, on the same maps."""
    voxels, unet = bench.voxels(), _Classifier().to(bench.device)
    with (
        patch.object(sparse_layers, "convolve", calls := Mock(wraps=convolve)),
        patch("ringvox.sparse.voxels.convolve", calls),
        torch.no_grad(),
    ):
        unet(SparseTensor(torch.randn(len(voxels), 4, device=bench.device), voxels))
    shapes = [(call.args[2], call.args[1].shape[1:]) for call in calls.call_args_list]
    del calls
    for dtype in bench.dtypes:
        each = [Layer.random(kernel_map, channels, dtype) for kernel_map, channels in shapes]
        row = {"dtype": _name(dtype), "GFLOPs": f"{sum(layer.flops for layer in each) / 1e9:,.0f}"}
        yield row | _race_layers(bench, each, dtype, {})


def unet_step(bench: Bench) -> Iterator[Row]:
    """U-Net 34's whole training step: maps, forward, backward and AdamW."""
    # An odd count divides by 16 as one scan does, so that spconv-triton need not compile again.
    for scans in (7, 1) if bench.on_gpu else (1,):
        yield {"scans": str(scans)} | _race_steps(bench, scans)


def _race_steps(bench: Bench, scans: int) -> Row:
    source, unet = bench.voxels(scans), _Classifier().to(bench.device)
    features = torch.randn(len(source), 4, device=bench.device)
    target = torch.randint(19, (len(source),), device=bench.device)

    def ours(backend: Backend) -> Tensor:
        use_backend(backend)
        return unet(SparseTensor(features, VoxelSet(source.keys, source.periods)))

    def step(network: torch.nn.Module, forward: Callable, dtype: torch.dtype) -> Callable:
        optimiser = torch.optim.AdamW(network.parameters(), lr=0, fused=True)

        def run() -> Tensor:
            optimiser.zero_grad()
            with bench.autocast(dtype):
                logits = forward()
            torch.nn.functional.cross_entropy(logits.float(), target).backward()
            optimiser.step()
            return logits.detach()

        return run

    runners = {}
    for dtype in bench.dtypes[-1:] if bench.on_gpu else bench.dtypes:
        # On a CPU the other back ends' convolutions are timed above, and this would take minutes.
        for backend in bench.backends(dtype)[: None if bench.on_gpu else 1]:
            runners[f"{backend}, {_name(dtype)}"] = step(unet, partial(ours, backend), dtype), dtype
    for name, library in spconv_peer.installed(bench.on_gpu).items():
        twin = spconv_peer.twin_of(unet, library)
        forward = partial(spconv_peer.run, twin, library, features, source)
        for dtype in bench.dtypes[-1:] if bench.on_gpu else bench.dtypes[:1]:  # all a CPU's has
            runners[f"{name}, {_name(dtype)}"] = step(twin, forward, dtype), dtype
    expected = None
    for name, (run, dtype) in runners.items():
        logits = run()
        expected = logits if expected is None else expected
        require_agreement(name, [logits], [expected], dtype)
    seconds = bench.race({name: run for name, (run, _) in runners.items()})
    use_backend("auto")
    return beside(seconds)


def _race_layers(
    bench: Bench, layers: list[Layer], dtype: torch.dtype, peers: dict[str, Convolve]
) -> Row:
    def on(backend: Backend, *args: Tensor) -> Tensor:
        use_backend(backend)
        return convolve(*args)

    functions = {name: partial(on, name) for name in bench.backends(dtype)}
    functions |= peers
    for layer in layers:
        (_, expected), *others = [(name, layer.run(each)) for name, each in functions.items()]
        for name, results in others:
            require_agreement(name, results, expected, dtype)

    def run_all(function: Convolve) -> None:
        for layer in layers:
            layer.run(function)

    # The floor is the layers' FLOPs at the rate of a dense product.
    floor = sum(layer.flops for layer in layers) / bench.dense_rate(dtype)
    runners = {name: partial(run_all, function) for name, function in functions.items()}
    seconds = {"floor": floor} | bench.race(runners)
    use_backend("auto")
    return beside(seconds)


class _Plain(torch.autograd.Function):
    """Gather, multiply and `index_add_`, for each tap."""

    @staticmethod
    def forward(ctx: object, features: Tensor, weight: Tensor, kernel_map: KernelMap) -> Tensor:
        inputs, outputs, counts = kernel_map.pairs
        ctx.taps = list(zip(inputs.long().split(counts), outputs.long().split(counts), strict=True))
        ctx.save_for_backward(features, weight)
        result = features.new_zeros(kernel_map.num_outputs, weight.shape[2])
        for (sources, targets), matrix in zip(ctx.taps, weight, strict=True):
            result.index_add_(0, targets, features.index_select(0, sources) @ matrix)
        return result

    @staticmethod
    def backward(ctx: object, grad: Tensor) -> tuple[Tensor, Tensor, None]:
        features, weight = ctx.saved_tensors
        to_features, to_weight = torch.zeros_like(features), torch.empty_like(weight)
        for tap, (sources, targets) in enumerate(ctx.taps):
            gathered = grad.index_select(0, targets)
            to_features.index_add_(0, sources, gathered @ weight[tap].T)
            to_weight[tap] = features.index_select(0, sources).T @ gathered
        return to_features, to_weight, None


def _name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")
