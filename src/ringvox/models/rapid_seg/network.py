"""RAPiD-Seg: its variants, and its three training stages."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from itertools import zip_longest
from math import inf
from typing import ClassVar, Literal

import torch
from torch import Tensor, nn

from ringvox.devices import tally
from ringvox.errors import ConfigError
from ringvox.losses import cross_entropy, lovasz_softmax
from ringvox.models.backbones import Backbone, LinearHead
from ringvox.models.backbones.unet import UNet, UNetOptions
from ringvox.models.network import SegmentationNetwork
from ringvox.models.rapid_seg.descriptor import Descriptor
from ringvox.models.rapid_seg.nested_autoencoder import AutoencoderOptions, NestedAutoencoder
from ringvox.models.rapid_seg.rules import RULES
from ringvox.models.rapid_seg.segmenter import Segmented, Segmenter
from ringvox.models.rapid_seg.voxelised import RawInput, Voxelised
from ringvox.nn.pooling import group_majority
from ringvox.structures import Batch, LabelSpace


class RapidSeg(SegmentationNetwork):
    """RAPiD-Seg. It trains in stages: `autoencoder`, `ring` (R), then `class` (C).

    Args:
        label_space: The benchmark's classes.
        variant: `class` is C-RAPiD-Seg and `ring` stops at R-RAPiD-Seg. `pdd` is R with distances
            from the whole scan and no reflectivity. `unet` is the plain U-Net.
        voxel_size: In metres.
        point_width: The width of the coordinate feature, and of the reflectivity feature.
        embedding: Embed RAPiD rows with the autoencoder. Otherwise a voxel takes their mean.
        attention: Fuse the features with channel attention. Otherwise only concatenate them.
        class_regions: What C's regions are in training: the truth, R's pseudo labels, or either
            at random. Outside training they are always pseudo labels.
        class_share: The share of all training steps that go to C, which starts as exactly R.
        class_rate: C's peak learning rate as a share of R's; the full rate would undo that start.
        class_balance: Weight the cross-entropy by a class's count in the batch to the minus this.
        predict_with_ring: Predict with R even when C has been trained, to compare the two.
        descriptor: How the RAPiD rows are made.
        autoencoder: The nested autoencoder's sizes and training.
        unet: The U-Net's sizes.
        voxel_offset: Moves the voxels' faces, in metres. At 0.0005, a point that a file rounds to
            the millimetre stays in its voxel.
        backbone: Another backbone, in place of the U-Net that `unet` describes.
        interpolate: The head reads the coarser strides trilinearly, and not from one voxel each.
        raw_input: Also give the backbone each voxel's first point as it is, in voxels made as
            another toolbox's are. Imported weights need it.
        time_lag: Also give it the mean age of each voxel's points, to tell sweeps apart.
    """

    option_rules: ClassVar = RULES

    def __init__(
        self,
        label_space: LabelSpace,
        variant: Literal["unet", "pdd", "ring", "class"] = "class",
        voxel_size: float = 0.05,
        point_width: int = 32,
        embedding: bool = True,
        attention: bool = True,
        class_regions: Literal["pseudo", "truth", "mix"] = "pseudo",
        class_share: float = 0.2,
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
        described = variant != "unet" and (descriptor.geometry or descriptor.reflectivity)
        embedded, two_pass = described and embedding, described and variant == "class"
        first, last = autoencoder.share * embedded, class_share * two_pass
        if (embedded and first <= 0) or (two_pass and last <= 0) or first + last >= 1:
            raise ConfigError("autoencoder.share and class_share must be above 0 and sum below 1.")
        if not 0 < voxel_size < inf:
            raise ConfigError(f"voxel_size is {voxel_size}; give a length in metres above 0.")
        shares = {"autoencoder": first, "ring": 1 - first - last, "class": last}
        super().__init__(label_space, {name: share for name, share in shares.items() if share})

        self.rate_factors["class"] = class_rate
        self.variant, self.voxel_size, self.voxel_offset = variant, voxel_size, voxel_offset
        self.raw_input = raw_input
        self.class_regions, self.class_balance = class_regions, class_balance
        self.described, self.predict_with_ring = described, predict_with_ring
        self.descriptor = (
            replace(descriptor, reflectivity=False) if variant == "pdd" else descriptor
        )
        self.autoencoder = NestedAutoencoder(max(descriptor.k), autoencoder) if embedded else None
        width = autoencoder.widths[-1] if embedded else max(descriptor.k) * described

        def segmenter(rapid_channels: int) -> Segmenter:
            body = backbone or partial(UNet, options=unet)
            head = partial(LinearHead, num_classes=label_space.num_classes, interpolate=interpolate)
            rest = bool(raw_input), body, head, time_lag
            if variant == "unet":
                return Segmenter(None, 0, False, *rest)
            return Segmenter(point_width, rapid_channels, attention, *rest)

        self.ring_segmenter = segmenter(width)
        self.class_segmenter = segmenter(2 * width) if two_pass else None

    @property
    def predicting_stage(self) -> str:
        return "ring" if self.predict_with_ring and self.stage == "class" else self.stage

    def forward(self, batch: Batch) -> Tensor:
        return self.segment(batch).point_logits()

    def segment(self, batch: Batch) -> Segmented:
        x = Voxelised.of(batch, self.voxel_size, self.voxel_offset, self.raw_input)
        features = [self._embed(self._ring_rows(batch), x)] if self.described else []
        found: Segmented = self.ring_segmenter(x, features)
        if self.class_segmenter is not None and self.predicting_stage == "class":
            features.append(self._embed(self._rows(batch, found.logits.argmax(1)[x.voxel]), x))
            found = self.class_segmenter(x, features)
        return found

    def losses(self, batch: Batch) -> dict[str, Tensor]:
        return self.training_pass(batch)[1]

    def training_pass(self, batch: Batch) -> tuple[Segmented | None, dict[str, Tensor]]:
        """What the stage's backbone finds, unless the autoencoder trains alone; and the losses."""
        stage, truth, autoencoder = self.stage, batch.points.labels, self.autoencoder
        assert truth is not None
        x = Voxelised.of(batch, self.voxel_size, self.voxel_offset, self.raw_input)
        labels = group_majority(truth, x.voxel, len(x.voxels), self.label_space.num_classes)
        terms: dict[str, Tensor] = {}

        def scored(found: Segmented) -> tuple[Segmented, dict[str, Tensor]]:
            return found, terms | self.class_losses(found.logits, labels)

        if not self.described:
            return scored(self.ring_segmenter(x, []))

        ring_rows = self._ring_rows(batch)
        if autoencoder is not None and self._autoencoder_trains:
            # One autoencoder serves R and C, so it must see both kinds of rows.
            kinds = [ring_rows, self._rows(batch, truth)] if "class" in self.stages else [ring_rows]
            each = [autoencoder.losses(rows, x.voxel, x.voxels, labels) for rows in kinds]
            terms = {name: torch.stack([t[name] for t in each]).mean() for name in each[0]}
        if stage == "autoencoder":
            return None, terms

        features = [self._embed(ring_rows, x)]
        if stage == "ring":
            return scored(self.ring_segmenter(x, features))

        assert self.class_segmenter is not None
        regions = truth
        if self.class_regions == "pseudo" or (self.class_regions == "mix" and torch.rand(()) < 0.5):
            self.ring_segmenter.eval()  # R is finished, its norm statistics too
            with torch.no_grad():
                regions = self.ring_segmenter(x, features).logits.argmax(1)[x.voxel]
        features.append(self._embed(self._rows(batch, regions), x))
        return scored(self.class_segmenter(x, features))

    def class_layers(self) -> list[nn.Module]:
        return [each.head for each in (self.ring_segmenter, self.class_segmenter) if each]

    def idle_parts(self) -> list[nn.Module]:
        if type(self).losses is not RapidSeg.losses:  # a subclass's terms may reach any weight
            return []
        trains = {
            self.autoencoder: self._autoencoder_trains,
            self.ring_segmenter: self.stage == "ring",
            self.class_segmenter: self.stage == "class",
        }
        return [part for part in trains if part is not None and not trains[part]]

    def adapt_state_dict(self, weights: Mapping[str, Tensor]) -> Mapping[str, Tensor]:
        """R takes the R of a C. A network gains the time lag, and a plain one on `raw_input`
        RAPiD's features too, at no weight."""
        ring, prefix = self.ring_segmenter, "ring_segmenter."
        if self.class_segmenter is None:
            weights = {n: w for n, w in weights.items() if not n.startswith("class_segmenter.")}
        if ring.norm is None:
            return weights
        given = {n.removeprefix(prefix): w for n, w in weights.items() if n.startswith(prefix)}
        own = ring.state_dict()
        added = ring.norm.norm.num_features - len(given.get("norm.norm.weight", ()))
        if self.raw_input and "norm.norm.weight" not in given:
            own = {n: w for n, w in own.items() if n.startswith(("backbone.", "head."))}
        elif not (ring.time_lag and added == 1):
            return weights
        if given.keys() != own.keys():
            return weights
        for name, weight in own.items():
            growth = {a - b for a, b in zip_longest(weight.shape, given[name].shape, fillvalue=-1)}
            if not growth <= {0, added}:
                return weights
        ring.start_from(given)
        if self.class_segmenter is not None:
            self.class_segmenter.start_from(ring.state_dict())
        return self.state_dict() | {n: w for n, w in weights.items() if "_segmenter." not in n}

    def begin_stage(self, stage: str) -> None:
        super().begin_stage(stage)
        if self.class_segmenter is not None and stage == "class":
            self.class_segmenter.start_from(self.ring_segmenter.state_dict())
        elif self.training and not self.ring_segmenter.training:
            self.ring_segmenter.train()  # after C's stage of an earlier training

    @property
    def _autoencoder_trains(self) -> bool:
        thawed = self.autoencoder is not None and not self.autoencoder.options.freeze
        return self.stage == "autoencoder" or (self.stage == "ring" and thawed)

    def _ring_rows(self, batch: Batch) -> Tensor:
        ring = batch.points.ring
        return self._rows(batch, torch.zeros_like(ring) if self.variant == "pdd" else ring)

    def _rows(self, batch: Batch, region: Tensor) -> Tensor:
        """(N, k) RAPiD rows."""
        points = batch.points
        return self.descriptor.rows(
            points.xyz, points.reflectivity, region, batch.frame_index, len(batch)
        )

    def _embed(self, rows: Tensor, x: Voxelised) -> Tensor:
        if self.autoencoder is None:
            return x.mean(rows)
        with torch.set_grad_enabled(torch.is_grad_enabled() and self._autoencoder_trains):
            return self.autoencoder(rows, x.voxel, x.voxels)

    def class_losses(self, logits: Tensor, labels: Tensor) -> dict[str, Tensor]:
        """The terms on (V, num_classes) logits of voxels, and their (V,) labels; 0 is ignored."""
        labelled = labels.nonzero()[:, 0]
        logits, target = logits.index_select(0, labelled).float(), labels[labelled] - 1
        counts = tally(target, logits.shape[1]).clamp(min=1)
        return {
            "cross_entropy": cross_entropy(logits, target, counts.float() ** -self.class_balance),
            "lovasz": lovasz_softmax(logits.softmax(1), target),
        }
