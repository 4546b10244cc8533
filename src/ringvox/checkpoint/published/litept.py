"""LitePT's checkpoints for nuScenes."""

from ringvox.checkpoint.published.imported import Imported, from_spconv, widths_at
from ringvox.checkpoint.published.tensors import Foreign, Renaming
from ringvox.datasets import NuScenesReader

_BLOCK, _OURS = r"backbone\.enc\.enc(\d)\.block(\d+)\.", r"backbone.blocks.\1.\2."
_DOWN, _UP = r"backbone\.enc\.enc(\d)\.down\.", r"backbone\.dec\.dec(\d)\.up\.(\w+)\."
_RENAMING: Renaming = [
    (r"backbone\.embedding\.stem\.conv\.", "backbone.stem."),
    (r"backbone\.embedding\.stem\.norm\.", "backbone.stem_norm.norm."),
    (_DOWN + r"proj\.", lambda found: f"backbone.pools.{int(found[1]) - 1}.proj."),
    (_DOWN + r"norm\.0\.", lambda found: f"backbone.pools.{int(found[1]) - 1}.norm.norm."),
    (_BLOCK + r"conv\.0\.weight", _OURS + "conv.weight"),
    (_BLOCK + r"conv\.0\.bias", _OURS + "bias"),
    (_BLOCK + r"conv\.1\.", _OURS + "linear."),
    (_BLOCK + r"conv\.2\.", _OURS + "norm."),
    (_BLOCK + r"(norm\d)\.0\.", _OURS + r"\3."),
    (_BLOCK + r"(?:attn|mlp\.0)\.", _OURS),
    (_UP + r"0\.", r"backbone.unpools.\1.\2.0."),
    (_UP + r"1\.", r"backbone.unpools.\1.\2.1.norm."),
    (r"seg_head\.", "head.layers.1."),
]


def convert(foreign: Foreign) -> Imported | None:
    """None if it is not one. Point Transformer V3 has the same stem, and `cpe` in its blocks."""
    names = foreign.tensors
    if "backbone.embedding.stem.conv.weight" not in names or any(".cpe." in n for n in names):
        return None
    renamed = foreign.renamed(_RENAMING, "LitePT").items()
    weights = {name: from_spconv(w) if w.dim() == 5 else w for name, w in renamed}
    down = [weights["backbone.stem.weight"].shape[2]]
    down += widths_at(weights, "backbone.pools.{}.proj.bias")
    convolving, attending = (
        [len(widths_at(weights, f"backbone.blocks.{n}.{{}}.{part}")) for n in range(len(down))]
        for part in ("bias", "qkv.bias")
    )
    sizes = {
        "down": down,
        "depths": list(map(max, convolving, attending)),
        "up": widths_at(weights, "backbone.unpools.{}.proj.0.bias"),
        "conv_stages": sum(map(bool, convolving)),
    }
    options = {
        "raw_input": "floor",
        "backbone": {"class_path": "ringvox.models.LitePT", "init_args": sizes},
        "descriptor": {"k": [8, 6, 3]},  # for when RAPiD is added
    }
    return Imported("LitePT", NuScenesReader, options, weights)
