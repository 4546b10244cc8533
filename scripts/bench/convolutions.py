"""Times sparse convolution: single layers, all the layers of U-Net 34, and its training step."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, nn

import spconv_peer
from measure import Bench, Row, require_agreement, times_and_ratios
from ringvox.losses import cross_entropy
from ringvox.models.backbones import LinearHead
from ringvox.models.backbones.unet import UNet
from ringvox.nn.sparse_layers import SparseConv, TransposedConv
from ringvox.replay import Replay
from ringvox.sparse import (
    Backend,
    IndexedBatch,
    KernelMap,
    SparseTensor,
    VoxelSet,
    convolve,
    use_backend,
)
from ringvox.structures import Batch, Scan

Convolve = Callable[[Tensor, Tensor, KernelMap], Tensor]


class Layer(NamedTuple):
    """The random inputs of one sparse convolution, for a forward and a backward pass."""

    features: Tensor
    weight: Tensor
    kernel_map: KernelMap
    upstream: Tensor  # the gradient of the output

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
        """The FLOPs of the forward product and the two backward ones."""
        return 6 * len(self.kernel_map.pairs.inputs) * self.weight[0].numel()

    def run(self, function: Convolve) -> list[Tensor]:
        """Return the output of `function`, and its gradients for the features and the weight."""
        result = function(self.features, self.weight, self.kernel_map)
        return [result.detach(), *torch.autograd.grad(result, self[:2], self.upstream)]


def layers(bench: Bench) -> Iterator[Row]:
    """One 3x3x3 layer, forward and backward, with its kernel map already built."""
    levels = [bench.voxels()]
    for _ in range(3):
        levels.append(levels[-1].coarser((2, 2, 2))[0])
    for dtype in bench.dtypes:
        for level, width in ((0, 32), (0, 96), (2, 128), (3, 256)):
            layer = Layer.random(levels[level].kernel_map((3, 3, 3)), (width, width), dtype)
            row = {"dtype": _name(dtype), "voxels": f"{len(levels[level]):,}", "width": str(width)}
            peers = {"plain": _PlainConvolution.apply}
            if bench.on_gpu or dtype == torch.float32:
                for name, library in spconv_peer.installed(bench.on_gpu).items():
                    peers[name] = spconv_peer.submanifold(library, levels[level], layer.weight)
            yield row | _time_layers(bench, [layer], dtype, peers)


def _segmenter() -> nn.ModuleDict:
    """Build U-Net 34 with a linear head for SemanticKITTI's 19 classes."""
    backbone = UNet(4)
    return nn.ModuleDict({"backbone": backbone, "head": LinearHead(backbone.widths, 19, False)})


def _logits(segmenter: nn.ModuleDict, x: SparseTensor) -> Tensor:
    return segmenter["head"](segmenter["backbone"](x), x.voxels)


def unet_convolutions(bench: Bench) -> Iterator[Row]:
    """All of U-Net 34's convolutions, forward and backward, with kernel maps already built."""
    voxels = bench.voxels()
    unet = _segmenter().to(bench.device)
    shapes = []

    def record(layer: torch.nn.Module, inputs: tuple, output: SparseTensor) -> None:
        if isinstance(layer, TransposedConv):
            kernel_map = output.voxels.kernel_map(layer.kernel, layer.stride).transposed
        else:
            kernel_map = inputs[0].voxels.kernel_map(layer.kernel, layer.stride)
        shapes.append((kernel_map, layer.weight.shape[1:]))

    for layer in unet.modules():
        if isinstance(layer, SparseConv | TransposedConv):
            layer.register_forward_hook(record)
    with torch.no_grad():
        _logits(unet, SparseTensor(torch.randn(len(voxels), 4, device=bench.device), voxels))
    for dtype in bench.dtypes:
        each = [Layer.random(kernel_map, channels, dtype) for kernel_map, channels in shapes]
        row = {"dtype": _name(dtype), "GFLOPs": f"{sum(layer.flops for layer in each) / 1e9:,.0f}"}
        yield row | _time_layers(bench, each, dtype, {})


def unet_step(bench: Bench) -> Iterator[Row]:
    """U-Net 34's whole training step: maps, forward, backward and AdamW."""
    for scans in (1, 2, 7) if bench.on_gpu else (1,):
        yield {"scans": str(scans)} | _time_steps(bench, scans)


def _time_steps(bench: Bench, scans: int) -> Row:
    """Check that the back ends and the other libraries give the same logits, and time a step."""
    source = bench.voxels(scans)
    unet = _segmenter().to(bench.device)
    features = torch.randn(len(source), 4, device=bench.device)
    labels = 1 + torch.randint(19, (len(source),), device=bench.device)
    # Each voxel is a point of this batch, whose x, y, z and reflectivity are the features.
    points = Scan(features[:, :3], features[:, 3], labels, features[:, 3], labels, labels)
    batch = Batch(("",) * scans, (), points, source.frame)

    def index() -> IndexedBatch:
        steps = unet["backbone"].steps
        return IndexedBatch(batch, *VoxelSet.with_levels(source.frame, source.coords, steps), steps)

    def our_logits(indexed: IndexedBatch) -> Tensor:
        inputs = torch.column_stack([indexed.batch.points.xyz, indexed.batch.points.reflectivity])
        return _logits(unet, SparseTensor(inputs, indexed.voxels))

    def our_loss(indexed: IndexedBatch) -> dict[str, Tensor]:
        return {"loss": cross_entropy(our_logits(indexed), indexed.batch.points.labels - 1)}

    def plain(backend: Backend) -> Tensor:
        use_backend(backend)
        return our_logits(index())

    def replayed(replay: Replay) -> Tensor:
        use_backend("triton")
        return replay.run(our_loss, index())["loss"]

    def step(network: nn.Module, forward: Callable, dtype: torch.dtype) -> Callable:
        """Make a step from a function that gives the logits, or else the loss."""
        optimiser = torch.optim.AdamW(network.parameters(), lr=0, fused=True)

        def run() -> Tensor:
            optimiser.zero_grad()
            with bench.autocast(dtype):
                output = forward()
            (cross_entropy(output, labels - 1) if output.dim() else output).backward()
            optimiser.step()
            return output.detach()

        return run

    runners = {}
    for dtype in [torch.bfloat16] if bench.on_gpu else bench.dtypes:
        backends = bench.backends(dtype)
        if not bench.on_gpu:  # the others would take minutes, and `convolutions` times them
            backends = backends[:1]
        for backend in backends:
            runners[f"{backend}, {_name(dtype)}"] = (
                step(unet, partial(plain, backend), dtype),
                dtype,
            )
    for name, library in spconv_peer.installed(bench.on_gpu).items():
        converted = spconv_peer.converted(unet, library)
        forward = partial(spconv_peer.run, partial(_logits, converted), library, features, source)
        # spconv has no bfloat16 kernels, and on a CPU only float32 ones.
        dtype = torch.float16 if bench.on_gpu else torch.float32
        runners[f"{name}, {_name(dtype)}"] = step(converted, forward, dtype), dtype

    expected = None
    timed = {}
    for name, (run, dtype) in runners.items():
        try:
            logits = run()
        except Exception as error:  # another library's fault should not cost the other figures
            if expected is None:
                raise
            print(f"{name} failed: {str(error).strip().splitlines()[0]}", flush=True)
            continue
        expected = logits if expected is None else expected
        require_agreement(name, [logits], [expected], dtype)
        timed[name] = run
    if bench.on_gpu:  # a `Replay` checks itself against the plain path, and prints the verdict
        run = step(unet, partial(replayed, Replay(unet)), torch.bfloat16)
        for _ in range(5):
            run()
        timed = {"triton with graphs": run} | timed
    seconds = bench.median_seconds(timed)
    use_backend("auto")
    return times_and_ratios(seconds)


def _time_layers(
    bench: Bench, layers: list[Layer], dtype: torch.dtype, peers: dict[str, Convolve]
) -> Row:
    """Check that the back ends and the `peers` agree on the layers, and time each on them all."""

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

    # The floor is the time that the layers' FLOPs would take in one dense product.
    floor = sum(layer.flops for layer in layers) / bench.dense_flops_per_second(dtype)
    runners = {name: partial(run_all, function) for name, function in functions.items()}
    seconds = {"floor": floor} | bench.median_seconds(runners)
    use_backend("auto")
    return times_and_ratios(seconds)


class _PlainConvolution(torch.autograd.Function):
    """The textbook sparse convolution: a gather, a product and an `index_add_` for each tap."""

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
        features_grad, weight_grad = torch.zeros_like(features), torch.empty_like(weight)
        for tap, (sources, targets) in enumerate(ctx.taps):
            gathered = grad.index_select(0, targets)
            features_grad.index_add_(0, sources, gathered @ weight[tap].T)
            weight_grad[tap] = features.index_select(0, sources).T @ gathered
        return features_grad, weight_grad, None


def _name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")
