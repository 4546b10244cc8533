"""The image encoder: a timm backbone whose last four stages are brought to stride 16."""

from pathlib import Path
from typing import Any, Literal, Self

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from ringvox.devices import constant
from ringvox.errors import ConfigError, DataError

STRIDE = 16  # pixels
STAGES = 4


class ImageEncoder(nn.Module):
    """Encodes (K, 3, H, W) uint8 RGB images as (K, 4 * width, H / 16, W / 16) features.

    The backbone's norms keep their pretrained statistics. `CameraOptions` describes the arguments.
    """

    def __init__(
        self, name: str, weights: str, width: int, checkpointing: bool | Literal["cpu"]
    ) -> None:
        super().__init__()
        self.name = name
        self.weights = weights
        self.checkpointing = checkpointing
        self.backbone = _create_backbone(name).eval()
        if self.backbone.pretrained_cfg.get("fixed_input_size"):
            raise ConfigError(
                f"{name} takes images of one size only. Give a convolutional backbone."
            )
        self.needs_pretrained = weights != "random"
        self.register_load_state_dict_post_hook(_skip_pretrained)
        stages = self.backbone.feature_info
        self.neck = nn.ModuleList(
            _resampler(channels, width, stride)
            for channels, stride in zip(stages.channels(), stages.reduction(), strict=True)
        )

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        self.backbone.eval()
        return self

    def load_pretrained(self) -> None:
        """Load the backbone's pretrained weights, unless it already has those of a checkpoint."""
        if self.needs_pretrained:
            self.backbone.load_state_dict(self._read_pretrained())
            self.needs_pretrained = False

    def forward(self, images: Tensor) -> Tensor:
        recomputed = images.is_cpu if self.checkpointing == "cpu" else self.checkpointing
        if recomputed and torch.is_grad_enabled():
            # Nothing in `_encode` mixes images, so backward can redo them one at a time.
            return torch.cat(
                [checkpoint(self._encode, image, use_reentrant=False) for image in images.split(1)]
            )
        return self._encode(images)

    def _encode(self, images: Tensor) -> Tensor:
        mean, std = (
            constant(self.backbone.pretrained_cfg[key], images, torch.float32)[:, None, None] * 255
            for key in ("mean", "std")
        )
        pixels = ((images - mean) / std).contiguous(memory_format=torch.channels_last)
        stages = zip(self.neck, self.backbone(pixels), strict=True)
        return torch.cat([neck(stage) for neck, stage in stages], 1)

    def _read_pretrained(self) -> dict[str, Tensor]:
        """Read the backbone's pretrained state dict from a file or from huggingface.co."""
        import timm

        file = None if self.weights == "pretrained" else Path(self.weights).expanduser()
        source = {"file": str(file), "custom_load": False} if file else None
        try:
            if file:  # as a feature extractor, timm would ignore keys that the file lacks
                timm.create_model(self.name, pretrained=True, pretrained_cfg_overlay=source)
            backbone = _create_backbone(self.name, pretrained=True, pretrained_cfg_overlay=source)
        except Exception as error:  # the hub's client and each file format raise their own
            repository = self.backbone.pretrained_cfg.get("hf_hub_id") or f"timm/{self.name}"
            raise DataError(
                f"Cannot load the weights of {self.name} from {file or 'huggingface.co'} "
                f"({type(error).__name__}). Fetch model.safetensors from "
                f"huggingface.co/{repository} and name it with --model.network.camera.weights, "
                "or set that to `random`."
            ) from error
        return backbone.state_dict()


def _skip_pretrained(encoder: ImageEncoder, _: Any) -> None:
    """Record that a state dict was loaded, so that pretrained weights do not replace it."""
    encoder.needs_pretrained = False


def _create_backbone(name: str, **options: Any) -> Any:
    """Create the named timm model as an extractor of its last four stages' features."""
    import timm

    try:
        # timm would read a name with a colon as a repository or folder to load from.
        if ":" not in name:
            return timm.create_model(
                name, features_only=True, out_indices=tuple(range(-STAGES, 0)), **options
            )
    except RuntimeError:
        if options:  # the name is known by now, so it is the weights that failed
            raise
    raise ConfigError(f"timm has no backbone named '{name}'. Give one such as resnet50.a1_in1k.")


def _resampler(channels: int, width: int, stride: int) -> nn.Module:
    """Build the layer that brings a stage at `stride` pixels to stride 16 and `width` channels."""
    if stride > STRIDE:
        return nn.ConvTranspose2d(channels, width, stride // STRIDE, stride // STRIDE, bias=False)
    return nn.Conv2d(channels, width, STRIDE // stride, STRIDE // stride, bias=False)
