"""The MinkUNets of mmdetection3d and OpenPCSeg, which are ringvox's U-Net under other names."""

import re
from collections.abc import Callable

from torch import Tensor

from ringvox.checkpoint.published.imported import Imported, from_spconv, widths_at
from ringvox.checkpoint.published.tensors import Foreign, Renaming
from ringvox.datasets import SemanticKittiReader

# A residual block's convolutions and norms, in each toolbox and in ours.
_IN_NET = ("net.0", "net.1", "net.3", "net.4", "downsample.0", "downsample.1")
_IN_SPCONV = ("conv1", "bn1", "conv2", "bn2", "downsample.0", "downsample.1")
_OURS = ("body.0.0", "body.0.1.norm", "body.1.0", "body.1.1.norm", "shortcut.0", "shortcut.1.norm")


def _stages(down: str, up: str, first: int, pair: str, block: tuple[str, ...]) -> Renaming:
    """`down` and `up` match a stage's number, which counts from `first`. A convolution and its
    norm are 0 and 1 after `pair`."""

    def to(form: str, first_block: int = 0) -> Callable[[re.Match[str]], str]:
        return lambda found: (
            "backbone."
            + form.format(
                int(found[1]) - first, *(int(number) - first_block for number in found.groups()[1:])
            )
        )

    parts = list(zip(block, _OURS, strict=True))
    return [
        (rf"{down}\.0\.{pair}0\.", to("down.{}.0.0.")),
        (rf"{down}\.0\.{pair}1\.", to("down.{}.0.1.norm.")),
        (rf"{up}\.0\.{pair}0\.", to("up.{}.upsample.")),
        (rf"{up}\.0\.{pair}1\.", to("up.{}.norm.norm.")),
        *((rf"{down}\.(\d+)\.{a}\.", to(f"down.{{}}.1.{{}}.{b}.", 1)) for a, b in parts),
        *((rf"{up}\.1\.(\d+)\.{a}\.", to(f"up.{{}}.blocks.{{}}.{b}.")) for a, b in parts),
    ]


def _mmdetection3d(pair: str, block: tuple[str, ...]) -> Renaming:
    return [
        (rf"backbone\.conv_input\.(\d)\.{pair}0\.", r"backbone.stem.\1.0."),
        (rf"backbone\.conv_input\.(\d)\.{pair}1\.", r"backbone.stem.\1.1.norm."),
        *_stages(r"backbone\.encoder\.(\d+)", r"backbone\.decoder\.(\d+)", 0, pair, block),
        (r"decode_head\.conv_seg\.", "head."),
    ]


_OPENPCSEG: Renaming = [
    (r"stem\.([03])\.", lambda found: f"backbone.stem.{int(found[1]) // 3}.0."),
    (r"stem\.([14])\.", lambda found: f"backbone.stem.{int(found[1]) // 3}.1.norm."),
    *_stages(r"stage(\d)", r"up(\d)", 1, r"net\.", _IN_NET),
    (r"classifier\.0\.", "head."),
]
# By the name of its first tensor.
_LAYOUTS = {
    "backbone.conv_input.0.net.0.kernel": (
        "mmdetection3d's MinkUNet for TorchSparse", _mmdetection3d(r"net\.", _IN_NET),
    ),
    "backbone.conv_input.0.0.weight": (
        "mmdetection3d's MinkUNet for spconv", _mmdetection3d("", _IN_SPCONV),
    ),
    "stem.0.kernel": ("OpenPCSeg's MinkUNet", _OPENPCSEG),
}  # fmt: skip


def convert(foreign: Foreign) -> Imported | None:
    """None if it is not one of these."""
    if not (first := _LAYOUTS.keys() & foreign.tensors.keys()):
        return None
    kind, renaming = _LAYOUTS[min(first)]
    renamed = foreign.renamed(renaming, kind).items()
    weights = {name.replace(".kernel", ".weight"): _our_layout(name, w) for name, w in renamed}
    matrix, bias = weights.pop("head.weight"), weights.pop("head.bias")
    if renaming is _OPENPCSEG:  # whose output 0 is "ignore"
        matrix, bias = matrix[1:], bias[1:]

    down = widths_at(weights, "backbone.down.{}.1.0.body.0.1.norm.bias")
    up = widths_at(weights, "backbone.up.{}.norm.norm.bias")
    # The plain head takes the last stage. The other takes the coarsest, and every second after it.
    by_stride = {2 ** (len(up) - stage): width for stage, width in enumerate([down[-1], *up])}
    strides = [1] if matrix.shape[1] == up[-1] else list(by_stride)[::2]
    columns = matrix.split([by_stride[stride] for stride in strides], 1)
    weights |= {f"head.layers.{s}.weight": part for s, part in zip(strides, columns, strict=True)}
    weights[f"head.layers.{strides[-1]}.bias"] = bias

    def blocks(stage: str) -> list[int]:
        names = (f"backbone.{stage.format(n)}.{{}}.body.0.1.norm.bias" for n in range(len(down)))
        return [len(widths_at(weights, name)) for name in names]

    unet = {
        "stem": len(weights["backbone.stem.0.1.norm.bias"]),
        "down": down,
        "down_blocks": blocks("down.{}.1"),
        "up": up,
        "up_blocks": blocks("up.{}.blocks"),
        "head_strides": strides,
        "trim_edges": kind.endswith("spconv") and strides == [1],  # its code has no other head
    }
    return Imported(kind, SemanticKittiReader, {"raw_input": "round", "unet": unet}, weights)


def _our_layout(name: str, weight: Tensor) -> Tensor:
    if weight.dim() == 5 and "shortcut" in name:
        # spconv reads the bytes of a 1x1x1 kernel as (in, out), whatever its shape says.
        return weight.reshape(weight.shape[-1], -1).T
    if weight.dim() == 5:
        return from_spconv(weight)
    if name.endswith("kernel") and weight.dim() == 2:
        return weight.T
    if name.endswith("kernel") and len(weight) == 27:  # TorchSparse's odd kernels run x fastest
        return weight.unflatten(0, (3, 3, 3)).transpose(0, 2).flatten(0, 2)
    return weight
