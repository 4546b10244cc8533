"""Label spaces for a user's own classes."""

from collections.abc import Mapping, Sequence
from colorsys import hsv_to_rgb
from dataclasses import replace

from ringvox.datasets import READERS
from ringvox.errors import ConfigError
from ringvox.structures import NOISE, Colour, Grid, LabelSpace

_HUE_STEP = 0.618  # the golden ratio, which keeps any number of hues far apart
_GREY = (190, 190, 190)


def own_classes(names: Sequence[str], grid: Grid | None = None, fewest: int = 2) -> LabelSpace:
    """Make a label space whose classes have the ids 1, 2, ... and distinct colours.

    It is for occupancy if a `grid` is given. At least `fewest` names are required.
    """
    if not fewest <= len(names) < NOISE or len(set(names)) < len(names):
        raise ConfigError(
            f"Give from 2 to {NOISE - 1} classes with different names: --data.classes."
        )
    return LabelSpace(
        "folder",
        ("free" if grid else "ignored", *names),
        (_GREY, *map(_colour, range(len(names)))),
        tuple((label,) for label in range(len(names) + 1)),
        absent_scores_zero=False,
        also_reported=("iou",) if grid else ("accuracy",),
        grid=grid,
    )


def _colour(number: int) -> Colour:
    brightness = 230 - 50 * (number // 5 % 3)  # one of three, changing every five classes
    red, green, blue = hsv_to_rgb(_HUE_STEP * number % 1, 0.85, brightness)
    return int(red), int(green), int(blue)


def label_space_of(
    classes: Sequence[str] | Mapping[str, Sequence[int]], ignored: Sequence[int]
) -> LabelSpace:
    """Make the label space for the options `--data.classes` and `--data.ignored`.

    A list of names has the ids 1, 2, ... in the files; a mapping gives each name its own ids.
    Classes that equal a built-in benchmark's get that benchmark's colours.
    """
    label_space = own_classes(list(classes))
    ids = label_space.raw_ids[1:]
    if isinstance(classes, Mapping):
        ids = tuple(tuple(each) for each in classes.values())
    claimed = [raw for each in ids for raw in each]
    if not all(ids) or len(set(claimed)) < len(claimed):
        raise ConfigError("Give each class one id or more, and each id to only one class.")
    benchmarks = (reader.label_space for reader in READERS.values())
    alike = next((each for each in benchmarks if each.predicts_like(label_space)), label_space)
    raw_ids = tuple(raw for raw in ignored if raw not in claimed), *ids
    return replace(label_space, colours=alike.colours, raw_ids=raw_ids)
