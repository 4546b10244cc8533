"""The folder that labels are written to."""

from pathlib import Path

from ringvox.datasets.reader import DENSIFIED_MARKER
from ringvox.errors import ConfigError


def claim(folder: Path, labels: str = "") -> None:
    """Mark its subfolder `labels` as ours. It must be new or ours, so no download is replaced."""
    marker = folder / labels / DENSIFIED_MARKER
    if not marker.is_file() and any(folder.glob("[!.]*")):
        raise ConfigError(
            f"{folder} holds files that densify did not write. Give a new or empty --out."
        )
    marker.parent.mkdir(parents=True, exist_ok=True)
    marker.write_text("Made by `ringvox densify`. These are not the benchmark's labels.\n")
