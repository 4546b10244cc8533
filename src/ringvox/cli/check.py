from ringvox.cli.benchmarks import run

__all__ = ["run"]
