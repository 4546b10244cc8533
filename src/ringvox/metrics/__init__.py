"""The benchmarks' scores, and the report of them."""

from ringvox.metrics.confusion import BenchmarkConfusion, Scores
from ringvox.metrics.report import Report

__all__ = ["BenchmarkConfusion", "Report", "Scores"]
