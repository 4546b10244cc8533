"""A timm backbone, with its last four stages brought to stride 16."""

from pathlib import Path
from typing import Any, Literal, Self

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from ringvox.devices import constant
from ringvox.errors import ConfigError, DataError

STRIDE = 16


class ImageEncoder(nn.Module):
    """(K, 3, H, W) uint8 RGB to (K, 4 * width, H / 16, W / 16).

    The backbone's norms keep their pretrained statistics.
    """

    def __init__(
        self, name: str, weights: str, width: int, checkpointing: bool | Literal["cpu"]
    ) -> None:
        super().__init__()
        self.name, self.weights, self.checkpointing = name, weights, checkpointing
        self.backbone = _create_backbone(name).eval()
        if self.backbone.pretrained_cfg.get("fixed_input_size"):
            raise ConfigError(
                f"{name} takes images of one size only. Give a convolutional backbone."
            )
        self.awaits_weights = weights != "random"
        self.register_load_state_dict_post_hook(_note_weights)
        stages = self.backbone.feature_info
        self.neck = nn.ModuleList(
            _to_stride(channels, width, stride)
            for channels, stride in zip(stages.channels(), stages.reduction(), strict=True)
        )

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        self.backbone.eval()
        return self

    def load_pretrained(self) -> None:
        """Unless it has been given a checkpoint's weights, which need no download."""
        if self.awaits_weights:
            self.backbone.load_state_dict(self._pretrained())
            self.awaits_weights = False

    def forward(self, images: Tensor) -> Tensor:
        recomputed = images.is_cpu if self.checkpointing == "cpu" else self.checkpointing
        if recomputed and torch.is_grad_enabled():
            # Nothing in `_encode` mixes images, so backward can redo them one at a time.
            singly = (checkpoint(self._encode, one, use_reentrant=False) for one in images.split(1))
            return torch.cat(list(singly))
        return self._encode(images)

    def _encode(self, images: Tensor) -> Tensor:
        mean, std = (
            constant(self.backbone.pretrained_cfg[key], images, torch.float32)[:, None, None] * 255
            for key in ("mean", "std")
        )
        pixels = ((images - mean) / std).contiguous(memory_format=torch.channels_last)
        stages = zip(self.neck, self.backbone(pixels), strict=True)
        return torch.cat([neck(stage) for neck, stage in stages], 1)

    def _pretrained(self) -> dict[str, Tensor]:
        import timm

        file = None if self.weights == "pretrained" else Path(self.weights).expanduser()
        source = {"file": str(file), "custom_load": False} if file else None
        try:
            if file:  # as a feature extractor, timm would pass over keys that the file lacks
                timm.create_model(self.name, pretrained=True, pretrained_cfg_overlay=source)
            backbone = _create_backbone(self.name, pretrained=True, pretrained_cfg_overlay=source)
        except Exception as error:  # the hub's client and each file format have their own
            repository = self.backbone.pretrained_cfg.get("hf_hub_id") or f"timm/{self.name}"
            raise DataError(
                f"Cannot load the weights of {self.name} from {file or 'huggingface.co'} "
                f"({type(error).__name__}). Fetch model.safetensors from "
                f"huggingface.co/{repository} and name it with --model.network.camera.weights, "
                "or set that to `random`."
            ) from error
        return backbone.state_dict()


def _note_weights(encoder: ImageEncoder, _: Any) -> None:
    encoder.awaits_weights = False


def _create_backbone(name: str, **options: Any) -> Any:
    import timm

    try:
        # timm would read a name with a colon as a repository or folder to load from.
        if ":" not in name:
            return timm.create_model(
                name, features_only=True, out_indices=(-4, -3, -2, -1), **options
            )
    except RuntimeError:
        if options:
            raise
    raise ConfigError(f"timm has no backbone named '{name}'. Give one such as resnet50.a1_in1k.")


def _to_stride(channels: int, width: int, stride: int) -> nn.Module:
    if stride > STRIDE:
        return nn.ConvTranspose2d(channels, width, stride // STRIDE, stride // STRIDE, bias=False)
    return nn.Conv2d(channels, width, STRIDE // stride, STRIDE // stride, bias=False)
