"""SemanticKITTI's label spaces: the classes' names, colours and raw ids, and the voxel grid."""

from dataclasses import replace

from ringvox.structures import Grid, LabelSpace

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
