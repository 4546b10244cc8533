"""LiDAR segmentation (RAPiD-Seg) and semantic occupancy (PVP) in PyTorch Lightning."""

from importlib import import_module
from importlib.metadata import version
from typing import Any

__version__ = version("ringvox")
__all__ = ["load", "rapid"]


def __getattr__(name: str) -> Any:
    # Imported on first use, so that `ringvox --help` does not wait for torch.
    if name == "rapid":
        return import_module("ringvox.models.rapid_seg.descriptor.rapid").rapid
    if name == "load":
        return import_module("ringvox.inference.predictor").load
    raise AttributeError(f"module 'ringvox' has no attribute {name!r}")
