"""The benchmarks' scores, and the report of them."""

from typing import TYPE_CHECKING, Any

from ringvox.metrics.report import Report, Scores

if TYPE_CHECKING:
    from ringvox.metrics.confusion import BenchmarkConfusion

__all__ = ["BenchmarkConfusion", "Report", "Scores"]


def __getattr__(name: str) -> Any:
    # torchmetrics takes seconds to import, which labelling a scan need not wait for.
    if name == "BenchmarkConfusion":
        from ringvox.metrics.confusion import BenchmarkConfusion

        return BenchmarkConfusion
    raise AttributeError(f"module 'ringvox.metrics' has no attribute {name!r}")
