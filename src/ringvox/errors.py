"""Faults that the user can mend. The command line prints them without a traceback."""


class RingvoxError(Exception):
    """Its message names the cause and the remedy."""


class DataError(RingvoxError):
    """A dataset, split, prediction or checkpoint is missing or damaged."""


class ConfigError(RingvoxError, ValueError):
    """An option has a value that cannot work."""


class WriteError(RingvoxError):
    """An output cannot be written. Whatever was there before is intact."""
