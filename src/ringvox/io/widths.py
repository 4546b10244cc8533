"""Moved to `ringvox.io.binary`."""

from ringvox.io.binary import in_words

__all__ = ["in_words"]
