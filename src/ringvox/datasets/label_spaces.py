"""Each benchmark's classes: name, colour and raw ids."""

from collections.abc import Sequence
from colorsys import hsv_to_rgb
from dataclasses import replace

from ringvox.errors import ConfigError
from ringvox.structures import NOISE, Grid, LabelSpace

_names, _colours, _raw_ids = zip(
    ("ignored", (190, 190, 190), (0, 1, 52, 99)),
    ("car", (100, 150, 245), (10, 252)),
    ("bicycle", (100, 230, 245), (11,)),
    ("motorcycle", (30, 60, 150), (15,)),
    ("truck", (80, 30, 180), (18, 258)),
    ("other-vehicle", (0, 0, 255), (20, 13, 16, 256, 257, 259)),
    ("person", (255, 30, 30), (30, 254)),
    ("bicyclist", (255, 40, 200), (31, 253)),
    ("motorcyclist", (150, 30, 90), (32, 255)),
    ("road", (255, 0, 255), (40, 60)),
    ("parking", (255, 150, 255), (44,)),
    ("sidewalk", (75, 0, 75), (48,)),
    ("other-ground", (175, 0, 75), (49,)),
    ("building", (255, 200, 0), (50,)),
    ("fence", (255, 120, 50), (51,)),
    ("vegetation", (0, 175, 0), (70,)),
    ("trunk", (135, 60, 0), (71,)),
    ("terrain", (150, 240, 80), (72,)),
    ("pole", (255, 240, 150), (80,)),
    ("traffic-sign", (255, 0, 0), (81,)),
    strict=True,
)
SEMANTICKITTI = LabelSpace(
    "semantickitti",
    _names,
    _colours,
    _raw_ids,
    absent_scores_zero=True,
    also_reported=("accuracy",),
    rare_objects=(2, 3, 4, 5, 6, 7, 8),
)

COMPLETION_GRID = Grid((256, 256, 32), (0.0, -25.6, -2.0), 0.2)
SEMANTICKITTI_COMPLETION = replace(
    SEMANTICKITTI,
    benchmark="semantickitti-completion",
    names=("free", *SEMANTICKITTI.names[1:]),
    raw_ids=((0,), *SEMANTICKITTI.raw_ids[1:]),
    also_reported=("iou", "precision", "recall"),
    rare_objects=(),
    grid=COMPLETION_GRID,
    voxel_counts=(  # as MonoScene (Cao and de Charette, 2022) counted them
        5417730330, 15783539, 125136, 118809, 646799, 821951, 262978, 283696, 204750, 61688703,
        4502961, 44883650, 2269923, 56840218, 15719652, 158442623, 2061623, 36970522, 1151988,
        334146,
    ),
)  # fmt: skip

_names, _colours, _raw_ids = zip(
    ("ignored", (190, 190, 190), (0, 1, 5, 7, 8, 10, 11, 13, 19, 20, 29, 31)),
    ("barrier", (112, 128, 144), (9,)),
    ("bicycle", (220, 20, 60), (14,)),
    ("bus", (255, 127, 80), (15, 16)),
    ("car", (255, 158, 0), (17,)),
    ("construction_vehicle", (233, 150, 70), (18,)),
    ("motorcycle", (255, 61, 99), (21,)),
    ("pedestrian", (0, 0, 230), (2, 3, 4, 6)),
    ("traffic_cone", (47, 79, 79), (12,)),
    ("trailer", (255, 140, 0), (22,)),
    ("truck", (255, 99, 71), (23,)),
    ("driveable_surface", (0, 207, 191), (24,)),
    ("other_flat", (175, 0, 75), (25,)),
    ("sidewalk", (75, 0, 75), (26,)),
    ("terrain", (112, 180, 60), (27,)),
    ("manmade", (222, 184, 135), (28,)),
    ("vegetation", (0, 175, 0), (30,)),
    strict=True,
)
NUSCENES = LabelSpace(
    "nuscenes",
    _names,
    _colours,
    _raw_ids,
    absent_scores_zero=False,
    also_reported=("fwiou",),
    rare_objects=(1, 2, 3, 5, 6, 7, 8, 9, 10),
)

# PVP's supplement prints z as [-3, 5]; the benchmark's code and files use [-5, 3].
OPENOCCUPANCY_GRID = Grid((512, 512, 40), (-51.2, -51.2, -5.0), 0.2)
OPENOCCUPANCY = replace(
    NUSCENES,
    benchmark="openoccupancy",
    names=("free", *NUSCENES.names[1:]),
    raw_ids=((), *((label,) for label in range(1, 17))),  # free is unlisted; a file's 0 is noise
    also_reported=("iou",),
    rare_objects=(),
    grid=OPENOCCUPANCY_GRID,
    voxel_counts=(
        2242961742295, 25985376, 1561108, 28862014, 196106643, 15920504, 2158753, 26539491,
        4004729, 34838681, 75173306, 2255027978, 50959399, 646022466, 869055679, 1446141335,
        1724391378,
    ),
)  # fmt: skip


def own_classes(names: Sequence[str]) -> LabelSpace:
    """A user's classes, with the ids 1, 2, ... and hues that keep apart."""
    if not 1 < len(names) < NOISE or len(set(names)) < len(names):
        raise ConfigError(
            f"Give from 2 to {NOISE - 1} classes with different names: --data.classes."
        )
    hues = (hsv_to_rgb(0.618 * n % 1, 0.85, 230 - 50 * (n // 5 % 3)) for n in range(len(names)))
    return LabelSpace(
        "folder",
        ("ignored", *names),
        (NUSCENES.colours[0], *((int(r), int(g), int(b)) for r, g, b in hues)),
        tuple((label,) for label in range(len(names) + 1)),
        absent_scores_zero=False,
        also_reported=("accuracy",),
    )
