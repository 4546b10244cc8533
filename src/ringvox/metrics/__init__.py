"""The benchmarks' scores, and the report of them."""

from typing import TYPE_CHECKING, Any

from ringvox.metrics.report import Report, Scores

if TYPE_CHECKING:
    from ringvox.metrics.confusion import BenchmarkConfusion
    from ringvox.metrics.ray_iou import RayIoU

__all__ = ["BenchmarkConfusion", "RayIoU", "Report", "Scores"]


def __getattr__(name: str) -> Any:
    # torchmetrics takes seconds to import, which labelling a scan need not wait for.
    if name in ("BenchmarkConfusion", "RayIoU"):
        from ringvox.metrics import confusion, ray_iou

        return ray_iou.RayIoU if name == "RayIoU" else confusion.BenchmarkConfusion
    raise AttributeError(f"module 'ringvox.metrics' has no attribute {name!r}")
