"""Cases that train and predict from graphs, with real arithmetic, beside a plain twin."""

import copy
import gc
import io
import os
import re
from contextlib import contextmanager, redirect_stderr
from dataclasses import replace
from functools import partial
from unittest.mock import patch

import lightning
import torch
from helpers import occupancy_frame, small_pvp, small_rapid_seg
from lightning.pytorch.accelerators import CPUAccelerator
from lightning.pytorch.strategies import SingleDeviceStrategy
from pretend_device import CUDA, DEVICE
from pretend_graphs import PretendGraph, as_kernel
from torch.nn.utils import prune

from ringvox.models.backbones.unet import ResidualBlock, UNetOptions
from ringvox.models.rapid_seg import descriptor
from ringvox.replay import SWITCH, Graph, Replay
from ringvox.replay.buckets import choose_bucket
from ringvox.sparse import convolution, use_backend
from ringvox.sparse.backends import NO_EPILOGUE, cast_weight, torch_backend
from ringvox.structures import Batch
from ringvox.training import SegmentationTask
from ringvox.training.callbacks import IndexAhead
from ringvox.training.loading import LookAheadLoader
from ringvox.training.optimiser import Optimiser

SIZES = 300, 280, 500, 290  # the third needs a second bucket, and the fourth the first again


def _convolve(features, weight, kernel_map, epilogue=NO_EPILOGUE):
    """Convolve without a wait, as Triton does, but in few operations of the pretend device."""
    rows = torch.nn.functional.pad(features, (0, 0, 1, 0)).float()
    taps = rows.index_select(0, (kernel_map.sources.T + 1).flatten())
    taps = taps.view(-1, *weight.shape[:2]).to(features.dtype)
    weight = cast_weight(weight, features.dtype)
    return epilogue(
        (taps * weight).sum(1) if weight.dim() == 2 else taps.flatten(1) @ weight.flatten(0, 1)
    )


@contextmanager
def kernels_that_never_wait():
    """Stand in for Triton with torch's arithmetic, and yield what is printed meanwhile."""
    use_backend("torch")
    gc.collect()  # the graphs of earlier cases hold streams
    with (
        patch("ringvox.replay.uses_triton", return_value=True),
        patch.object(convolution, "load_convolution", lambda _: _convolve),
        patch.object(descriptor, "nearest_neighbours", as_kernel(descriptor.nearest_neighbours)),
        redirect_stderr(io.StringIO()) as printed,
    ):
        PretendGraph.captured = 0
        DEVICE.operations.clear()
        yield printed


def outcome(printed, actual, expected):
    """Report what was said, captured and replayed, and the relative error of some tensors."""
    actual, expected = (
        torch.cat([each.flatten().float() for each in side]) for side in (actual, expected)
    )
    return {
        "said": " ".join(re.findall("CUDA graphs: (.*)", printed.getvalue())),
        "captures": PretendGraph.captured,
        "replays": DEVICE.operations["replay"],
        "error": float((actual - expected).norm() / expected.norm()),
    }


def batch_of(*sizes):
    frames = map(occupancy_frame, sizes)
    with_sweeps = (
        replace(f, scan=replace(f.scan, origin=f.scan.xyz / 9, lag=f.scan.reflectivity))
        for f in frames
    )
    return Batch.collate(list(with_sweeps))


def train(build, stage, sizes=SIZES, meddle=lambda network, step: None):
    """Accumulate scaled gradients over some batches. Compare them, and the norms' statistics."""
    network = build()
    network.begin_stage(stage)
    if stage == "class":
        network.ring_segmenter.eval()
    twin = copy.deepcopy(network).to("cuda")
    network.to("cuda")
    replay = Replay(network)
    results = {network: [], twin: []}
    with kernels_that_never_wait() as printed, replay.active():
        for step, size in enumerate(sizes):
            batch = batch_of(size, 100).to("cuda")
            for each in results:
                meddle(each, step)
                torch.manual_seed(step)
                terms = each.losses(batch)
                sum(number * term for number, term in enumerate(terms.values(), 2)).backward()
                results[each] += terms.values()
        for each in results:
            results[each] += [
                weight.grad for weight in each.parameters() if weight.grad is not None
            ]
            results[each] += each.buffers()
        return outcome(printed, *results.values())


def predict(build, meddle=lambda network, step: None, half=False):
    """Predict on some batches, and compare the results only after the last."""
    network = build().eval()
    twin = copy.deepcopy(network).to("cuda")
    network.to("cuda")
    results = {network: [], twin: []}
    with kernels_that_never_wait() as printed, Replay(network).active():
        for step, size in enumerate(SIZES):
            batch = batch_of(size).without_labels().to("cuda")
            for each in results:
                meddle(each, step)
                with torch.no_grad(), torch.autocast("cuda", torch.float16, enabled=half):
                    output = each(batch)
                results[each].append(output if torch.is_tensor(output) else output[0].dense())
        return outcome(printed, *results.values())


def fit():
    """Train and validate under Lightning, with and without graphs, and compare the weights."""

    class PretendAccelerator(CPUAccelerator):
        def setup_device(self, device):
            pass

    build = partial(small_rapid_seg, variant="unet")
    batches = [batch_of(size) for size in (300, 290, 280)]
    tasks = [SegmentationTask(build(), Optimiser("sgd", frozen_norm=0.3))]
    tasks.append(copy.deepcopy(tasks[0]))
    indexed = []
    with kernels_that_never_wait() as printed:
        for task, switch in zip(tasks, "10", strict=True):
            trainer = lightning.Trainer(
                accelerator=PretendAccelerator(),
                strategy=SingleDeviceStrategy(CUDA),
                max_epochs=2,
                barebones=True,
                inference_mode=False,
                callbacks=[IndexAhead()] if switch == "1" else [],
            )
            network = type(task.network)
            with (
                patch.dict(os.environ, {SWITCH: switch}),
                patch.object(
                    network, "build_index", autospec=True, side_effect=network.build_index
                ) as spy,
            ):
                trainer.fit(
                    task, LookAheadLoader(batches, None), LookAheadLoader(batches[:2], None)
                )
            indexed.append(spy.call_count)
        return outcome(printed, *(task.state_dict().values() for task in tasks)) | {
            "indexed": indexed
        }


def several_ranks():
    """Train as one of two ranks, without and with the switch. The other's batches are larger."""
    buckets = []

    def largest(values, _):
        if len(values) > 1:
            values.add_(2000)

    def choose(*args, **options):
        buckets.append(choose_bucket(*args, **options))
        return buckets[-1]

    with (
        patch("ringvox.replay._has_several_ranks", return_value=True),
        patch.object(torch.distributed, "all_reduce", largest),
        patch("ringvox.replay.choose_bucket", choose),
    ):
        by_default = train(unet, "ring", SIZES[:1])["captures"]
        with patch.dict(os.environ, {SWITCH: "1"}):
            return train(unet, "ring", SIZES[:1]) | {"by default": by_default, "bucket": buckets[0]}


def predicts_voxels():
    network = small_pvp(return_spreads=(2,), line_of_travel=True, downsampling="spreading")
    for layer in network.class_layers():
        layer.bias.data[0] = -1
    return network


def change_weights(network, step):
    if step == 3:
        network.ring_segmenter.backbone.stem[0][0].weight.detach().neg_()


def change_setting(network, step):
    network.class_balance = 0.5 if step else 0.0


def change_list(network, step):
    network.class_weights[1] *= 3


def prune_a_layer(network, step):
    if step == 1:
        prune.l1_unstructured(network.ring_segmenter.head.layers["1"], "weight", 0.5)


def with_torchs_norm():
    network = unet()
    layers = network.ring_segmenter.head.layers
    layers["1"] = torch.nn.Sequential(torch.nn.BatchNorm1d(8), layers["1"])
    return network


def reversed_if_padded(*args, gradients=torch_backend.input_gradients):
    rows, residual = gradients(*args)
    return -rows, residual


def add_hook(network, step):
    if step == 1:
        network.ring_segmenter.head.register_forward_hook(lambda _, __, logits: logits * 2)


class OwnBlock(ResidualBlock):
    """A user's block, which may not expect padding."""


def reversed_gradients(graph, upstream, backward=Graph.backward):
    return [-each for each in backward(graph, upstream)]


def with_fault(target, replacement, case):
    with patch(target, replacement):
        return case()


ring = partial(small_rapid_seg, variant="ring")
unet = partial(small_rapid_seg, variant="unet")
short = partial(train, unet, "ring", SIZES[:2])
_real = torch_backend._real
CASES = {
    "replayed ring": partial(train, ring, "ring"),
    "replayed class": partial(train, small_rapid_seg, "class", SIZES[:2]),
    "replayed pvp": partial(train, predicts_voxels, "all", SIZES[:2]),
    "replayed C's prediction": partial(predict, small_rapid_seg),
    "replayed PVP's prediction": partial(predict, predicts_voxels),
    "replayed with new weights": partial(predict, unet, change_weights, half=True),
    "replayed with a new setting": partial(short, change_setting),
    "replayed under Lightning": fit,
    "refused hook": partial(short, add_hook),
    "replayed with a changed list": partial(train, predicts_voxels, "all", SIZES[:2], change_list),
    "refused pruning": partial(short, prune_a_layer),
    "refused norm": partial(train, with_torchs_norm, "ring", SIZES[:1]),
    "refused padded gradient": partial(
        with_fault, f"{torch_backend.__name__}.input_gradients", reversed_if_padded, short
    ),
    "refused block": partial(
        train,
        partial(
            unet, unet=UNetOptions(8, (8,), (1,), (8,), (1,), head_strides=(1,), block=OwnBlock)
        ),
        "ring",
        SIZES[:1],
    ),
    "refused wait": partial(
        with_fault,
        f"{torch_backend.__name__}._real",
        lambda rows, count: _real(rows, count and count + 0),
        short,
    ),
    "refused gradient": partial(
        with_fault, "ringvox.replay.Graph.backward", reversed_gradients, short
    ),
    "replayed on several ranks": several_ranks,
    "refused result": partial(
        with_fault, f"{torch_backend.__name__}._real", lambda rows, _: rows + 1, short
    ),
}
