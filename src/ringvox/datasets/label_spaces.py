"""Label spaces for a user's own classes."""

from collections.abc import Mapping, Sequence
from colorsys import hsv_to_rgb
from dataclasses import replace

from ringvox.datasets import READERS
from ringvox.errors import ConfigError
from ringvox.structures import NOISE, Grid, LabelSpace


def own_classes(names: Sequence[str], grid: Grid | None = None, fewest: int = 2) -> LabelSpace:
    """Classes of points, or of a grid's voxels, with the ids 1, 2, ... and distinct hues."""
    if not fewest <= len(names) < NOISE or len(set(names)) < len(names):
        raise ConfigError(
            f"Give from 2 to {NOISE - 1} classes with different names: --data.classes."
        )
    hues = (hsv_to_rgb(0.618 * n % 1, 0.85, 230 - 50 * (n // 5 % 3)) for n in range(len(names)))
    return LabelSpace(
        "folder",
        ("free" if grid else "ignored", *names),
        ((190, 190, 190), *((int(r), int(g), int(b)) for r, g, b in hues)),
        tuple((label,) for label in range(len(names) + 1)),
        absent_scores_zero=False,
        also_reported=("iou",) if grid else ("accuracy",),
        grid=grid,
    )


def label_space_of(
    classes: Sequence[str] | Mapping[str, Sequence[int]], ignored: Sequence[int]
) -> LabelSpace:
    """Listed names have the ids 1, 2, ... in the files; a mapping gives each name its ids.

    A benchmark's classes keep their colours.
    """
    label_space = own_classes(list(classes))
    ids = (
        [tuple(each) for each in classes.values()]
        if isinstance(classes, Mapping)
        else label_space.raw_ids[1:]
    )
    claimed = [raw for each in ids for raw in each]
    if not all(ids) or len(set(claimed)) < len(claimed):
        raise ConfigError("Give each class one id or more, and each id to only one class.")
    benchmarks = (reader.label_space for reader in READERS.values())
    alike = next((each for each in benchmarks if each.predicts_like(label_space)), label_space)
    raw_ids = tuple(raw for raw in ignored if raw not in claimed), *ids
    return replace(label_space, colours=alike.colours, raw_ids=raw_ids)
