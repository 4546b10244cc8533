"""What each option of `PVP` needs in order to take effect."""

from ringvox.option_rules import Needs, OnlyIn, Within

_CAMERA_TRAINING = ("camera.weights", "camera.backbone_rate", "camera.checkpointing")

RULES = (
    OnlyIn(
        "fit",
        "trained_blocks",
        "trained_voxels",
        "cross_entropy_weight",
        "drop_path",
        *_CAMERA_TRAINING,
    ),
    Needs(
        "a camera branch, which camera.backbone names",
        lambda o: str(o["camera.backbone"]).lower() != "none",
        *(*_CAMERA_TRAINING, "camera.*_width"),
    ),
    Needs("GRP, with grp_blocks above 0", lambda o: o["grp_blocks"], "grp_window", "drop_path"),
    Needs(
        "a head with `refine`",
        lambda o: o["refine"],
        *("split_threshold", "trained_voxels", "returns_around"),
    ),
    Needs(
        "a network with `additions`",
        lambda o: o["additions"],
        *("fine_features", "returns_around", "return_spreads", "line_of_travel"),
    ),
    Within("occupied_threshold", "drop_path", least=0, below=1),
    Within("split_threshold", least=0, most=1),
    Within("trained_blocks", above=0, most=1),
    Within("grp_blocks", "cross_entropy_weight", "camera.backbone_rate", least=0),
    Within(
        *("lidar_widths", "dense_widths", "point_widths", "head_width", "camera.*_width"),
        *("polar_shape", "z_strides", "grp_window", "block_depth"),
        *("trained_voxels", "return_spreads"),
        least=1,
    ),
)
