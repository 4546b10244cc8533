"""LiDAR segmentation (RAPiD-Seg) and semantic occupancy (PVP) in PyTorch Lightning."""

from importlib.metadata import version
from typing import Any

__version__ = version("ringvox")
__all__ = ["load", "rapid"]


def __getattr__(name: str) -> Any:
    # Imported on first use, so that `ringvox --help` does not wait for torch.
    if name == "rapid":
        from ringvox.models.rapid_seg.descriptor import rapid

        return rapid
    if name == "load":
        from ringvox.inference.predictor import load

        return load
    raise AttributeError(f"module 'ringvox' has no attribute {name!r}")
