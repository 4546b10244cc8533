"""How RAPiD-Seg is set up for training: its stages, its warm starts and its option rules."""

from collections.abc import Mapping
from itertools import zip_longest

import torch
from torch import Tensor, nn

from ringvox.errors import ConfigError
from ringvox.models.network import SegmentationNetwork, TwoPhases
from ringvox.models.rapid_seg.nested_autoencoder import NestedAutoencoder
from ringvox.models.rapid_seg.segmenter import Segmenter
from ringvox.option_rules import Needs, OnlyIn, Within


def stage_fractions(autoencoder_share: float | None, class_share: float | None) -> dict[str, float]:
    """Divide the training steps among the stages. None means that the network lacks that stage."""
    given = [share for share in (autoencoder_share, class_share) if share is not None]
    if any(share <= 0 for share in given) or sum(given) >= 1:
        raise ConfigError("autoencoder.share and class_share must be above 0 and sum below 1.")
    first = autoencoder_share or 0.0
    last = class_share or 0.0
    fractions = {"autoencoder": first, "ring": 1 - first - last, "class": last}
    return {stage: fraction for stage, fraction in fractions.items() if fraction}


class StagedTraining(SegmentationNetwork, TwoPhases):
    """The base class of `RapidSeg`, which says what each stage trains and where it starts from."""

    autoencoder: NestedAutoencoder | None
    ring_segmenter: Segmenter
    class_segmenter: Segmenter | None
    predict_with_ring: bool

    @property
    def autoencoder_trains(self) -> bool:
        """Whether the current stage trains the autoencoder."""
        if self.stage == "ring" and self.autoencoder is not None:
            return not self.autoencoder.options.freeze
        return self.stage == "autoencoder"

    @property
    def predicting_stage(self) -> str:
        return "ring" if self.predict_with_ring and self.stage == "class" else self.stage

    def begin_stage(self, stage: str) -> None:
        """Switch to `stage`. The class stage starts from a copy of the ring segmenter's weights."""
        super().begin_stage(stage)
        if self.class_segmenter is not None and stage == "class":
            start_from(self.class_segmenter, self.ring_segmenter.state_dict())
        elif self.training and not self.ring_segmenter.training:
            self.ring_segmenter.train()  # an earlier training's class stage left it in eval mode

    def idle_parts(self) -> list[nn.Module]:
        """List the parts that the current stage does not train, which DDP can then leave out."""
        defines_losses = next(owner for owner in type(self).__mro__ if "losses" in vars(owner))
        if StagedTraining not in defines_losses.__bases__:
            return []  # a subclass of RapidSeg has its own losses, which may reach any weight
        trains = {
            self.autoencoder: self.autoencoder_trains,
            self.ring_segmenter: self.stage == "ring",
            self.class_segmenter: self.stage == "class",
        }
        return [part for part in trains if part is not None and not trains[part]]

    def class_layers(self) -> list[nn.Module]:
        return [each.head for each in (self.ring_segmenter, self.class_segmenter) if each]

    def adapt_state_dict(self, weights: Mapping[str, Tensor]) -> Mapping[str, Tensor]:
        """Fit another RAPiD-Seg's weights to this network, for `--init_from`.

        The class segmenter's weights are dropped if this network has none. Input channels that
        the checkpoint lacks are zero-initialised, so that the first prediction is the checkpoint's.
        """
        if self.class_segmenter is None:
            weights = {n: w for n, w in weights.items() if not n.startswith("class_segmenter.")}
        prefix = "ring_segmenter."
        saved = {n.removeprefix(prefix): w for n, w in weights.items() if n.startswith(prefix)}
        if not _only_adds_inputs(self.ring_segmenter, saved):
            return weights
        start_from(self.ring_segmenter, saved)
        if self.class_segmenter is not None:
            start_from(self.class_segmenter, self.ring_segmenter.state_dict())
        return self.state_dict() | {n: w for n, w in weights.items() if "_segmenter." not in n}


def _only_adds_inputs(segmenter: Segmenter, saved: Mapping[str, Tensor]) -> bool:
    """Tell whether `segmenter` is the one with the `saved` weights, plus new input channels.

    The new channels may be the time lag, or all the fused features if the saved segmenter had raw
    input alone, as an imported one does.
    """
    if segmenter.norm is None:
        return False
    own = segmenter.state_dict()
    saved_channels = len(saved.get("norm.norm.weight", ()))
    added = segmenter.norm.norm.num_features - saved_channels
    if segmenter.raw_input and not saved_channels:
        own = {n: w for n, w in own.items() if n.startswith(("backbone.", "head."))}
    elif not (segmenter.time_lag and added == 1):
        return False
    return own.keys() == saved.keys() and all(
        size - saved_size in (0, added)
        for name in own
        for size, saved_size in zip_longest(own[name].shape, saved[name].shape, fillvalue=-1)
    )


@torch.no_grad()
def start_from(segmenter: Segmenter, weights: Mapping[str, Tensor]) -> None:
    """Load the weights of a narrower segmenter, which had only the first of the input channels.

    The weights from the new channels to the old outputs are set to zero, so the logits equal the
    narrower segmenter's.
    """
    own = segmenter.state_dict()
    linear = {f"{n}.weight" for n, each in segmenter.named_modules() if isinstance(each, nn.Linear)}
    for name, weight in weights.items():
        if name in linear:
            own[name][: len(weight)] = 0  # new outputs keep their random initialisation
        elif weight.dim() > 1:
            own[name].zero_()
        own[name][tuple(slice(size) for size in weight.shape)] = weight


TRAINING_OPTIONS = (
    "class_regions", "class_share", "class_rate", "class_balance", "backbone.drop_path",
    "autoencoder.share", "autoencoder.freeze", "autoencoder.contrast", "autoencoder.anchors",
    "autoencoder.weight", "autoencoder.decoded_points",
)  # fmt: skip
"""The options of `RapidSeg` that have no effect outside training."""

_CLASS_STAGE_OPTIONS = ("class_regions", "class_share", "class_rate", "predict_with_ring")

OPTION_RULES = (
    OnlyIn("fit", *TRAINING_OPTIONS),
    Needs("the variant `class`", lambda o: o["variant"] == "class", *_CLASS_STAGE_OPTIONS),
    Needs(
        "variants other than `unet`",
        lambda o: o["variant"] != "unet",
        *("point_width", "attention", "embedding", "descriptor.*", "autoencoder.*"),
    ),
    Needs("variants other than `pdd`", lambda o: o["variant"] != "pdd", "descriptor.reflectivity"),
    Needs(
        "a descriptor with geometry or reflectivity",
        lambda o: o["descriptor.geometry"] or o["descriptor.reflectivity"],
        *_CLASS_STAGE_OPTIONS,
        *("descriptor.k", "descriptor.band_edges", "descriptor.max_distance"),
        *("descriptor.normalisation", "embedding", "autoencoder.*"),
    ),
    Needs("a network with `embedding`", lambda o: o["embedding"], "autoencoder.*"),
    Needs(
        "an autoencoder without `freeze`",
        lambda o: not o["autoencoder.freeze"],
        "autoencoder.weight",
    ),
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
    Within("class_rate", "class_balance", "autoencoder.contrast", "autoencoder.weight", least=0),
    Within("descriptor.max_distance", "descriptor.band_edges", "unet.width", above=0),
    Within(
        *("point_width", "descriptor.k", "unet.stem", "unet.down", "unet.up"),
        *("autoencoder.slots", "autoencoder.widths", "autoencoder.anchors"),
        "autoencoder.decoded_points",
        least=1,
    ),
    Within("backbone.drop_path", least=0, below=1),
)
"""The range of each option of `RapidSeg`, and what the option needs in order to take effect."""
