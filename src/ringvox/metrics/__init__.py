"""The benchmarks' metrics, and reports of their scores."""

from typing import TYPE_CHECKING, Any

from ringvox.metrics.report import Report, Scores

if TYPE_CHECKING:
    from ringvox.metrics.confusion import BenchmarkConfusion
    from ringvox.metrics.ray_iou import RayIoU

__all__ = ["BenchmarkConfusion", "RayIoU", "Report", "Scores"]


def __getattr__(name: str) -> Any:
    # Imported on first use, because torchmetrics takes seconds that labelling need not wait.
    if name == "BenchmarkConfusion":
        from ringvox.metrics.confusion import BenchmarkConfusion

        return BenchmarkConfusion
    if name == "RayIoU":
        from ringvox.metrics.ray_iou import RayIoU

        return RayIoU
    raise AttributeError(f"module 'ringvox.metrics' has no attribute {name!r}")
