"""Moved to `ringvox.viz.camera`."""

from ringvox.viz.camera import FACE_LIGHT, render

__all__ = ["FACE_LIGHT", "render"]
