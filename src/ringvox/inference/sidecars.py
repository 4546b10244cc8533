"""Re-exports."""

from ringvox.inference.outputs import class_table, classes_beside

__all__ = ["class_table", "classes_beside"]
