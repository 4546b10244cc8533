"""Comparing a saved run's options with today's."""

from collections.abc import Iterator
from typing import Any


def differences(saved: dict[str, Any], now: dict[str, Any]) -> dict[str, tuple[Any, Any]]:
    """Each saved option that has changed, by its dotted name, with both values."""
    values = dict(_flatten(now))
    return {
        name: (old, values.get(name)) for name, old in _flatten(saved) if values.get(name) != old
    }


def _flatten(options: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in options.items():
        if isinstance(value, dict):
            yield from _flatten(value, prefix if key == "init_args" else f"{prefix}{key}.")
        else:
            yield prefix + key, value
