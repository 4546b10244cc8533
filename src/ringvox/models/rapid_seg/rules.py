"""What each option of `RapidSeg` needs in order to take effect."""

from ringvox.option_rules import Needs, OnlyIn, Within
from ringvox.options import Config

FOR_TRAINING = (
    "class_regions", "class_share", "class_rate", "class_balance", "backbone.drop_path",
    "autoencoder.share", "autoencoder.freeze", "autoencoder.contrast", "autoencoder.anchors",
    "autoencoder.decoded_points",
)  # fmt: skip


def _has_rapid(options: Config) -> bool:
    return options["descriptor.geometry"] or options["descriptor.reflectivity"]


_CLASS_STAGE = ("class_regions", "class_share", "class_rate", "predict_with_ring")
_ROWS = ("descriptor.k", "descriptor.band_edges", "descriptor.max_distance", "descriptor.norm*")

RULES = (
    OnlyIn("fit", *FOR_TRAINING),
    Needs("the variant `class`", lambda o: o["variant"] == "class", *_CLASS_STAGE),
    Needs(
        "variants other than `unet`",
        lambda o: o["variant"] != "unet",
        *("point_width", "attention", "embedding", "descriptor.*", "autoencoder.*"),
    ),
    Needs("variants other than `pdd`", lambda o: o["variant"] != "pdd", "descriptor.reflectivity"),
    Needs(
        "a descriptor with geometry or reflectivity",
        _has_rapid,
        *(*_CLASS_STAGE, *_ROWS, "embedding", "autoencoder.*"),
    ),
    Needs("a network with `embedding`", lambda o: o["embedding"], "autoencoder.*"),
    Needs(
        "normalisations other than `scan_max`",
        lambda o: o["descriptor.normalisation"] != "scan_max",
        "descriptor.max_distance",
    ),
    Needs("the U-Net, and not another backbone", lambda o: not o["backbone"], "unet.*"),
    Needs(
        "a network without raw_input, which places the voxels itself",
        lambda o: not o["raw_input"],
        "voxel_offset",
    ),
    Within("class_rate", "class_balance", "autoencoder.contrast", least=0),
    Within("descriptor.max_distance", "descriptor.band_edges", "unet.width", above=0),
    Within(
        *("point_width", "descriptor.k", "unet.stem", "unet.down", "unet.up"),
        *("autoencoder.slots", "autoencoder.widths", "autoencoder.anchors"),
        "autoencoder.decoded_points",
        least=1,
    ),
    Within("backbone.drop_path", least=0, below=1),
)
