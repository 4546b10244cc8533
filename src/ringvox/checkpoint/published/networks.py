"""Converters from other toolboxes' networks to a plain `RapidSeg`, one without RAPiD features.

Each renames the tensors, reorders the convolution kernels to ringvox's (taps, in, out), and reads
the network's widths and depths from their shapes.
"""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from torch import Tensor

from ringvox.checkpoint.published.foreign import ForeignCheckpoint
from ringvox.datasets import NuScenesReader, Reader, SemanticKittiReader
from ringvox.errors import DataError
from ringvox.options import Config

Renaming = Sequence[tuple[str, str | Callable[[re.Match[str]], str]]]
"""Regular expressions for the start of a tensor's name, each with its replacement."""


@dataclass(frozen=True)
class Converted:
    """Another toolbox's network, as the options and weights of a plain `RapidSeg`."""

    kind: str  # such as "OpenPCSeg's MinkUNet"
    benchmark: type[Reader]  # the dataset whose classes and sensor it is assumed to have
    options: Config  # `RapidSeg`'s constructor arguments
    weights: dict[str, Tensor]  # the state_dict of `RapidSeg`'s ring segmenter


def _renamed(foreign: ForeignCheckpoint, renaming: Renaming, kind: str) -> dict[str, Tensor]:
    """Rename each tensor by the first pattern that matches. Raise on a miss or a collision."""
    renamed = {}
    for name, tensor in foreign.tensors.items():
        new_names = (re.sub(*rule, name, count=1) for rule in renaming if re.match(rule[0], name))
        new_name = next(new_names, None)
        if new_name is None or new_name in renamed:
            raise DataError(
                f"{foreign.path} is like {kind}, but has {name}, which that has no place for. "
                "Give a checkpoint of the plain network."
            )
        renamed[new_name] = tensor
    return renamed


def _widths(weights: dict[str, Tensor], name: str, axis: int = 0) -> list[int]:
    """List the sizes along `axis` of the weights `name.format(0)`, `name.format(1)` and so on."""
    widths: list[int] = []
    while (weight := weights.get(name.format(len(widths)))) is not None:
        widths.append(weight.shape[axis])
    return widths


def _from_spconv(kernel: Tensor) -> Tensor:
    """Reorder a spconv kernel from (out, k, k, k, in) to (taps, in, out)."""
    return kernel.flatten(1, 3).permute(1, 2, 0)


# The names of a residual block's convolutions and norms: with TorchSparse, with spconv, and here.
_TORCHSPARSE_PARTS = ("net.0", "net.1", "net.3", "net.4", "downsample.0", "downsample.1")
_SPCONV_PARTS = ("conv1", "bn1", "conv2", "bn2", "downsample.0", "downsample.1")
_OUR_PARTS = (
    "body.0.0",
    "body.0.1.norm",
    "body.1.0",
    "body.1.1.norm",
    "shortcut.0",
    "shortcut.1.norm",
)


def _stages(down: str, up: str, first: int, pair: str, block: tuple[str, ...]) -> Renaming:
    """Build the renaming of a MinkUNet's encoder and decoder stages.

    `down` and `up` are patterns that capture a stage's number, which counts from `first`. A
    resampling convolution and its norm are `{pair}0` and `{pair}1`. `block` lists a block's parts.
    """

    def to(form: str, first_block: int = 0) -> Callable[[re.Match[str]], str]:
        def replacement(found: re.Match[str]) -> str:
            stage, *blocks = map(int, found.groups())
            return "backbone." + form.format(stage - first, *(n - first_block for n in blocks))

        return replacement

    parts = list(zip(block, _OUR_PARTS, strict=True))
    return [
        (rf"{down}\.0\.{pair}0\.", to("down.{}.0.0.")),
        (rf"{down}\.0\.{pair}1\.", to("down.{}.0.1.norm.")),
        (rf"{up}\.0\.{pair}0\.", to("up.{}.upsample.")),
        (rf"{up}\.0\.{pair}1\.", to("up.{}.norm.norm.")),
        *((rf"{down}\.(\d+)\.{a}\.", to(f"down.{{}}.1.{{}}.{b}.", 1)) for a, b in parts),
        *((rf"{up}\.1\.(\d+)\.{a}\.", to(f"up.{{}}.blocks.{{}}.{b}.")) for a, b in parts),
    ]


def _mmdetection3d(pair: str, block: tuple[str, ...]) -> Renaming:
    """Build the renaming of mmdetection3d's MinkUNet, given one sparse library's layer names."""
    return [
        (rf"backbone\.conv_input\.(\d)\.{pair}0\.", r"backbone.stem.\1.0."),
        (rf"backbone\.conv_input\.(\d)\.{pair}1\.", r"backbone.stem.\1.1.norm."),
        *_stages(r"backbone\.encoder\.(\d+)", r"backbone\.decoder\.(\d+)", 0, pair, block),
        (r"decode_head\.conv_seg\.", "head."),
    ]


_OPENPCSEG: Renaming = [
    (r"stem\.([03])\.", lambda found: f"backbone.stem.{int(found[1]) // 3}.0."),
    (r"stem\.([14])\.", lambda found: f"backbone.stem.{int(found[1]) // 3}.1.norm."),
    *_stages(r"stage(\d)", r"up(\d)", 1, r"net\.", _TORCHSPARSE_PARTS),
    (r"classifier\.0\.", "head."),
]
# Each MinkUNet's description and renaming, by the name of its first tensor.
_MINKUNETS = {
    "backbone.conv_input.0.net.0.kernel": (
        "mmdetection3d's MinkUNet for TorchSparse", _mmdetection3d(r"net\.", _TORCHSPARSE_PARTS),
    ),
    "backbone.conv_input.0.0.weight": (
        "mmdetection3d's MinkUNet for spconv", _mmdetection3d("", _SPCONV_PARTS),
    ),
    "stem.0.kernel": ("OpenPCSeg's MinkUNet", _OPENPCSEG),
}  # fmt: skip


def convert_minkunet(foreign: ForeignCheckpoint) -> Converted | None:
    """Convert a MinkUNet of mmdetection3d or OpenPCSeg. Return None for any other network."""
    first = _MINKUNETS.keys() & foreign.tensors.keys()
    if not first:
        return None
    kind, renaming = _MINKUNETS[min(first)]
    renamed = _renamed(foreign, renaming, kind).items()
    weights = {name.replace(".kernel", ".weight"): _our_layout(name, w) for name, w in renamed}
    matrix, bias = weights.pop("head.weight"), weights.pop("head.bias")
    if renaming is _OPENPCSEG:  # its output 0 is "ignore"
        matrix, bias = matrix[1:], bias[1:]

    down = _widths(weights, "backbone.down.{}.1.0.body.0.1.norm.bias")
    up = _widths(weights, "backbone.up.{}.norm.norm.bias")
    # A plain head reads the last stage; a multi-scale one, every second stage from the coarsest.
    by_stride = {2 ** (len(up) - stage): width for stage, width in enumerate([down[-1], *up])}
    strides = [1] if matrix.shape[1] == up[-1] else list(by_stride)[::2]
    columns = matrix.split([by_stride[stride] for stride in strides], 1)
    weights |= {f"head.layers.{s}.weight": part for s, part in zip(strides, columns, strict=True)}
    weights[f"head.layers.{strides[-1]}.bias"] = bias

    def blocks(stage: str) -> list[int]:
        names = (f"backbone.{stage.format(n)}.{{}}.body.0.1.norm.bias" for n in range(len(down)))
        return [len(_widths(weights, name)) for name in names]

    unet = {
        "stem": len(weights["backbone.stem.0.1.norm.bias"]),
        "down": down,
        "down_blocks": blocks("down.{}.1"),
        "up": up,
        "up_blocks": blocks("up.{}.blocks"),
        "head_strides": strides,
        "trim_edges": kind.endswith("spconv") and strides == [1],  # spconv's has only that head
    }
    return Converted(kind, SemanticKittiReader, {"raw_input": "round", "unet": unet}, weights)


def _our_layout(name: str, weight: Tensor) -> Tensor:
    """Reorder a spconv or TorchSparse kernel to ringvox's layout. Other weights are kept."""
    if weight.dim() == 5 and "shortcut" in name:
        # spconv reads the bytes of a 1x1x1 kernel as (in, out), whatever its shape says.
        return weight.reshape(weight.shape[-1], -1).T
    if weight.dim() == 5:
        return _from_spconv(weight)
    if name.endswith("kernel") and weight.dim() == 2:
        return weight.T
    if name.endswith("kernel") and len(weight) == 27:  # TorchSparse's 3x3x3 taps vary x fastest
        return weight.unflatten(0, (3, 3, 3)).transpose(0, 2).flatten(0, 2)
    return weight


# LitePT's names for its blocks, poolings and unpoolings.
_BLOCK = r"backbone\.enc\.enc(\d)\.block(\d+)\."
_OUR_BLOCK = r"backbone.blocks.\1.\2."
_DOWN, _UP = r"backbone\.enc\.enc(\d)\.down\.", r"backbone\.dec\.dec(\d)\.up\.(\w+)\."
_LITEPT: Renaming = [
    (r"backbone\.embedding\.stem\.conv\.", "backbone.stem."),
    (r"backbone\.embedding\.stem\.norm\.", "backbone.stem_norm.norm."),
    (_DOWN + r"proj\.", lambda found: f"backbone.pools.{int(found[1]) - 1}.proj."),
    (_DOWN + r"norm\.0\.", lambda found: f"backbone.pools.{int(found[1]) - 1}.norm.norm."),
    (_BLOCK + r"conv\.0\.weight", _OUR_BLOCK + "conv.weight"),
    (_BLOCK + r"conv\.0\.bias", _OUR_BLOCK + "bias"),
    (_BLOCK + r"conv\.1\.", _OUR_BLOCK + "linear."),
    (_BLOCK + r"conv\.2\.", _OUR_BLOCK + "norm."),
    (_BLOCK + r"(norm\d)\.0\.", _OUR_BLOCK + r"\3."),
    (_BLOCK + r"(?:attn|mlp\.0)\.", _OUR_BLOCK),
    (_UP + r"0\.", r"backbone.unpools.\1.\2.0."),
    (_UP + r"1\.", r"backbone.unpools.\1.\2.1.norm."),
    (r"seg_head\.", "head.layers.1."),
]


def convert_litept(foreign: ForeignCheckpoint) -> Converted | None:
    """Convert a LitePT that was trained on nuScenes. Return None for any other network."""
    names = foreign.tensors
    # Point Transformer V3 has the same stem, but also `cpe` in its blocks.
    if "backbone.embedding.stem.conv.weight" not in names or any(".cpe." in n for n in names):
        return None
    renamed = _renamed(foreign, _LITEPT, "LitePT").items()
    weights = {name: _from_spconv(w) if w.dim() == 5 else w for name, w in renamed}
    down = [weights["backbone.stem.weight"].shape[2]]
    down += _widths(weights, "backbone.pools.{}.proj.bias")
    conv_blocks, attention_blocks = (
        [len(_widths(weights, f"backbone.blocks.{n}.{{}}.{part}")) for n in range(len(down))]
        for part in ("bias", "qkv.bias")
    )
    sizes = {
        "down": down,
        "depths": list(map(max, conv_blocks, attention_blocks)),
        "up": _widths(weights, "backbone.unpools.{}.proj.0.bias"),
        "conv_stages": sum(map(bool, conv_blocks)),
    }
    options = {
        "raw_input": "floor",
        "backbone": {"class_path": "ringvox.models.LitePT", "init_args": sizes},
        "descriptor": {"k": [8, 6, 3]},  # used only if RAPiD features are added later
    }
    return Converted("LitePT", NuScenesReader, options, weights)
