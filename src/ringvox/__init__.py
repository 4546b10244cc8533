"""LiDAR segmentation (RAPiD-Seg) and semantic occupancy (PVP) in PyTorch Lightning."""

from importlib import import_module
from importlib.metadata import version
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ringvox.inference.densify import densify
    from ringvox.inference.export import export
    from ringvox.inference.label import label
    from ringvox.inference.predictor import load
    from ringvox.inference.show import show
    from ringvox.models.rapid_seg.descriptor import rapid
    from ringvox.training.run.command import run

__version__ = version("ringvox")
__all__ = ["densify", "export", "label", "load", "rapid", "run", "show"]

_MODULES = {
    "densify": "ringvox.inference.densify",
    "export": "ringvox.inference.export",
    "label": "ringvox.inference.label",
    "load": "ringvox.inference.predictor",
    "rapid": "ringvox.models.rapid_seg.descriptor",
    "run": "ringvox.training.run.command",
    "show": "ringvox.inference.show",
}


def __getattr__(name: str) -> Any:
    """Import a public function on first use, so that `ringvox --help` does not wait for torch."""
    if name not in _MODULES:
        raise AttributeError(f"module 'ringvox' has no attribute {name!r}")
    return getattr(import_module(_MODULES[name]), name)
