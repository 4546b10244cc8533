"""RAPiD-Seg: its parts, its forward pass and its losses.

R-RAPiD-Seg (R) labels a scan from the RAPiD rows of its laser rings. C-RAPiD-Seg (C) labels it
again, from those and from the rows of the classes that R predicted.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from math import inf
from typing import ClassVar, Literal

import torch
from torch import Tensor

from ringvox.devices import tally, thinned
from ringvox.errors import ConfigError
from ringvox.losses import cross_entropy, lovasz_softmax
from ringvox.models.backbones import Backbone
from ringvox.models.backbones.unet import ResidualBlock, UNet, UNetOptions
from ringvox.models.rapid_seg.descriptor import Descriptor
from ringvox.models.rapid_seg.nested_autoencoder import AutoencoderOptions, NestedAutoencoder
from ringvox.models.rapid_seg.segmenter import (
    RawInput,
    Segmented,
    Segmenter,
    VoxelisedPoints,
    scaled_inputs,
    voxelise,
)
from ringvox.models.rapid_seg.training import OPTION_RULES, StagedTraining, stage_fractions
from ringvox.nn.pooling import group_majority
from ringvox.sparse import IndexedBatch
from ringvox.structures import Batch, LabelSpace

_TITLES = {"unet": "U-Net", "pdd": "PDD", "ring": "R-RAPiD-Seg", "class": "C-RAPiD-Seg"}
_PSEUDO_LABEL_PROBABILITY = 0.5  # for each batch, when `class_regions` is `mix`


class RapidSeg(StagedTraining):
    """RAPiD-Seg, which trains in three stages: `autoencoder`, `ring` (R) and `class` (C).

    Args:
        label_space: The benchmark's classes.
        variant: `class` is C-RAPiD-Seg, and `ring` is R-RAPiD-Seg. `pdd` is R-RAPiD-Seg with
            neighbours from the whole scan and no reflectivity. `unet` is the plain U-Net.
        voxel_size: The side of a voxel, in metres.
        point_width: The width of the coordinate feature, and of the reflectivity feature.
        embedding: Embed the RAPiD rows with the autoencoder. Otherwise a voxel takes their mean.
        attention: Fuse the features with channel attention. Otherwise they are only concatenated.
        class_regions: The source of the class regions in training: the ring pass's pseudo labels,
            the ground truth, or either at random. Outside training they are always pseudo labels.
        class_share: The fraction of all training steps that go to the class stage.
        class_rate: The class stage's peak learning rate, as a fraction of the ring stage's. The
            class stage starts from the ring stage's weights, which a full rate would undo.
        class_balance: The cross-entropy's class weights are `count ** -class_balance`, with the
            counts taken in each batch. 0 turns them off.
        predict_with_ring: Predict with the ring pass alone even after the class stage has trained,
            to compare the two.
        descriptor: The options of the RAPiD descriptor.
        autoencoder: The nested autoencoder's sizes and training options.
        unet: The U-Net's sizes.
        voxel_offset: Shifts the voxels' faces by this many metres. At 0.0005, a point that a file
            rounds to the millimetre stays in its voxel.
        backbone: Another backbone, in place of the U-Net that `unet` describes.
        interpolate: The head interpolates coarse features trilinearly. Otherwise a voxel takes the
            features of the coarse voxel that contains it.
        raw_input: Also give the backbone each voxel's first point unscaled, and find voxels as
            another toolbox does. Imported weights need this.
        time_lag: Also give the backbone the mean age of each voxel's points, to tell sweeps apart.
    """

    option_rules: ClassVar = OPTION_RULES

    def __init__(
        self,
        label_space: LabelSpace,
        variant: Literal["unet", "pdd", "ring", "class"] = "class",
        voxel_size: float = 0.05,
        point_width: int = 32,
        embedding: bool = True,
        attention: bool = True,
        class_regions: Literal["pseudo", "truth", "mix"] = "pseudo",
        class_share: float = 0.24,
        class_rate: float = 0.25,
        class_balance: float = 0.0,
        predict_with_ring: bool = False,
        descriptor: Descriptor = Descriptor(),
        autoencoder: AutoencoderOptions = AutoencoderOptions(),
        unet: UNetOptions = UNetOptions(),
        voxel_offset: float = 0.0005,
        backbone: Callable[[int], Backbone] | None = None,
        interpolate: bool = True,
        raw_input: RawInput | None = None,
        time_lag: bool = False,
    ) -> None:
        has_descriptor = variant != "unet" and (descriptor.geometry or descriptor.reflectivity)
        has_autoencoder = has_descriptor and embedding
        has_class_pass = has_descriptor and variant == "class"
        stages = stage_fractions(
            autoencoder.share if has_autoencoder else None, class_share if has_class_pass else None
        )
        if not 0 < voxel_size < inf:
            raise ConfigError(f"voxel_size is {voxel_size}; give a length in metres above 0.")
        super().__init__(label_space, stages)
        self.rate_factors["class"] = class_rate
        self.variant = variant
        self.voxel_size = voxel_size
        self.voxel_offset = voxel_offset
        self.raw_input = raw_input
        self.class_regions = class_regions
        self.class_balance = class_balance
        self.predict_with_ring = predict_with_ring

        self.has_descriptor = has_descriptor
        self.descriptor = descriptor
        if variant == "pdd":
            self.descriptor = replace(descriptor, reflectivity=False)

        self.autoencoder = None
        rapid_width = max(descriptor.k) if has_descriptor else 0
        if has_autoencoder:
            self.autoencoder = NestedAutoencoder(max(descriptor.k), autoencoder)
            rapid_width = autoencoder.widths[-1]

        segmenter = partial(
            Segmenter,
            point_width=None if variant == "unet" else point_width,
            attention=attention and variant != "unet",
            raw_input=bool(raw_input),
            time_lag=time_lag,
            backbone=backbone or partial(UNet, options=unet),
            num_classes=label_space.num_classes,
            interpolate=interpolate,
        )
        self.ring_segmenter = segmenter(rapid_width)
        self.class_segmenter = segmenter(2 * rapid_width) if has_class_pass else None

    @property
    def title(self) -> str:
        """The variant's name, and whether it departs from the sources where they give a value."""
        if type(self) is not RapidSeg:
            return super().title
        name = _TITLES[
            "ring" if self.variant == "class" and self.predict_with_ring else self.variant
        ]
        backbone = self.ring_segmenter.backbone
        if not isinstance(backbone, UNet):
            other = type(backbone).__name__
            return other if self.variant == "unet" else f"{name} on {other}"
        if (block := backbone.block_type) is not ResidualBlock:
            return f"{name} with {block.__name__}"
        if not self.has_descriptor:
            return name
        departures = [
            self.descriptor.normalisation != "scan_max",
            self.variant == "class" and self.class_regions != "truth",
            self.class_balance,
            self.raw_input,
            self.ring_segmenter.time_lag,
        ]
        return f"{name} with our changes" if any(departures) else f"{name} (our reconstruction)"

    def forward(self, batch: Batch) -> Tensor:
        """Return (N, num_classes) logits for the batch's points. Column c is class c + 1."""
        outputs = self.tensor_phase(self.point_logits, self.index(batch))
        return outputs["logits"][: len(batch.points)]

    def build_index(self, batch: Batch) -> IndexedBatch:
        """Find the voxels and the (N, k) R-RAPiD rows. For PDD, a whole scan counts as one ring."""
        rows = None
        if self.has_descriptor:
            ring = batch.points.ring
            rows = self._rapid_rows(
                batch, torch.zeros_like(ring) if self.variant == "pdd" else ring
            )
        steps = self.ring_segmenter.backbone.steps
        return voxelise(batch, self.voxel_size, self.voxel_offset, self.raw_input, steps, rows)

    def takes_padding(self) -> bool:
        # The autoencoder's losses sample their rows, and `mix` draws on the host.
        draws = self.autoencoder_trains or (self.stage == "class" and self.class_regions == "mix")
        return self.ring_segmenter.backbone.takes_padding and not (self.training and draws)

    def point_logits(self, indexed: IndexedBatch) -> dict[str, Tensor]:
        """Run a prediction's tensor phase, which gives the points' (N, num_classes) `logits`."""
        return {"logits": self.segment(indexed).point_logits()}

    def segment(self, indexed: IndexedBatch) -> Segmented:
        """Run the ring pass and then, from the class stage on, the class pass. Reads no labels."""
        points = scaled_inputs(indexed, self.raw_input)
        if not self.has_descriptor:
            return self.ring_segmenter(points)

        ring_feature = self._embed(indexed.per_point["ring_rows"], points)
        ring_output = self.ring_segmenter(points, ring_feature)
        if self.class_segmenter is None or self.predicting_stage != "class":
            return ring_output

        class_feature = self._embed(self._class_rows(indexed, ring_output.pseudo_labels()), points)
        return self.class_segmenter(points, ring_feature, class_feature)

    def _class_rows(self, indexed: IndexedBatch, classes: Tensor) -> Tensor:
        """Compute the (N, k) C-RAPiD rows, given the points' (N,) classes."""
        return self._rapid_rows(indexed.batch, classes, padded=indexed.voxels.count is not None)

    def _rapid_rows(self, batch: Batch, region: Tensor, padded: bool = False) -> Tensor:
        """Compute the (N, k) RAPiD rows, given each point's `region` (N,): its ring or class."""
        points = batch.points
        frames = len(batch) + 1 if padded else len(batch)
        return self.descriptor.rows(
            points.xyz, points.reflectivity, region, batch.frame_index, frames
        )

    def _embed(self, rows: Tensor, points: VoxelisedPoints) -> Tensor:
        """Turn the points' (N, k) RAPiD rows into a (V, C) feature of their voxels."""
        if self.autoencoder is None:
            return points.voxel_mean(rows)
        with torch.set_grad_enabled(torch.is_grad_enabled() and self.autoencoder_trains):
            return self.autoencoder(rows, points.voxel, points.voxels)

    def losses(self, batch: Batch) -> dict[str, Tensor]:
        """Return the current stage's weighted loss terms on a labelled batch, by name."""
        return self.tensor_phase(self._loss_terms, self.index(batch))

    def _loss_terms(self, indexed: IndexedBatch) -> dict[str, Tensor]:
        _, terms = self.training_pass(indexed)
        return terms

    def training_pass(self, indexed: IndexedBatch) -> tuple[Segmented | None, dict[str, Tensor]]:
        """Run the current stage on a labelled batch.

        Returns:
            The output of the segmenter that is being trained, which is None in the autoencoder
            stage, and the loss terms by name.
        """
        truth = indexed.batch.points.labels
        assert truth is not None
        points = scaled_inputs(indexed, self.raw_input)
        labels = group_majority(
            truth, points.voxel, len(points.voxels), self.label_space.num_classes
        )
        if not self.has_descriptor:
            output = self.ring_segmenter(points)
            return output, self.class_losses(output.logits, labels)

        ring_rows = indexed.per_point["ring_rows"]
        terms: dict[str, Tensor] = {}
        if self.autoencoder is not None and self.autoencoder_trains:
            row_sets = [ring_rows]
            if "class" in self.stages:  # both passes use one autoencoder, so it learns both kinds
                row_sets.append(self._class_rows(indexed, truth))
            terms = self.autoencoder.losses(row_sets, points.voxel, points.voxels, labels)
            if self.stage == "autoencoder":
                return None, terms
            terms = {name: self.autoencoder.options.weight * term for name, term in terms.items()}

        ring_feature = self._embed(ring_rows, points)
        if self.stage == "ring":
            output = self.ring_segmenter(points, ring_feature)
        else:
            assert self.class_segmenter is not None
            regions = self._training_regions(truth, points, ring_feature)
            class_feature = self._embed(self._class_rows(indexed, regions), points)
            output = self.class_segmenter(points, ring_feature, class_feature)
        return output, terms | self.class_losses(output.logits, labels)

    def _training_regions(
        self, truth: Tensor, points: VoxelisedPoints, ring_feature: Tensor
    ) -> Tensor:
        """Choose the (N,) class regions of a training batch: the truth, or pseudo labels."""
        if self.class_regions == "pseudo" or (
            self.class_regions == "mix" and torch.rand(()) < _PSEUDO_LABEL_PROBABILITY
        ):
            self.ring_segmenter.eval()  # it has finished training, so its norm statistics stay
            with torch.no_grad():
                return self.ring_segmenter(points, ring_feature).pseudo_labels()
        return truth

    def class_losses(self, logits: Tensor, labels: Tensor) -> dict[str, Tensor]:
        """Return the cross-entropy and the Lovász-softmax loss of the voxels' predictions.

        `logits` is (V, num_classes) and `labels` is (V,). Voxels with the label 0 are ignored.
        """
        logits, labels = thinned(labels > 0, logits, labels)
        logits = logits.float()
        counts = tally(labels, 1 + logits.shape[1])[1:].clamp(min=1)
        target = labels - 1  # so that the label 0 is `IGNORED`
        return {
            "cross_entropy": cross_entropy(logits, target, counts.float() ** -self.class_balance),
            "lovasz": lovasz_softmax(logits.softmax(1), target),
        }
