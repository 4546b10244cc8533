"""The label spaces on nuScenes: the classes' names, colours and raw ids, and the voxel grids."""

from dataclasses import replace

from ringvox.structures import Grid, LabelSpace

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

# The LiDAR has y forward, and is 0.94 m ahead of the rear axle and 1.84 m above the road.
EGO_FROM_LIDAR = ((0, 1, 0, 0.94), (-1, 0, 0, 0), (0, 0, 1, 1.84), (0, 0, 0, 1))

# Occ3D's files have free as 17 and "others" as 0. They are swapped, since ringvox's free is 0.
OCC3D = replace(
    OPENOCCUPANCY,
    benchmark="occ3d",
    names=(*OPENOCCUPANCY.names, "others"),
    colours=(*OPENOCCUPANCY.colours, (60, 60, 60)),
    raw_ids=((17,), *OPENOCCUPANCY.raw_ids[1:], (0,)),
    grid=Grid((200, 200, 16), (-40.0, -40.0, -1.0), 0.4),
    voxel_counts=(  # as SparseOcc (Liu et al., 2024) lists them
        1892500630, 1897170, 152386, 2391677, 16957802, 724139, 189027, 2074468, 413451, 2384460,
        5916653, 175883646, 4275424, 51393615, 61411620, 105975596, 116424404, 944004,
    ),
    grid_from_lidar=EGO_FROM_LIDAR,
)  # fmt: skip

# SurroundOcc has OpenOccupancy's scenes and classes, so it borrows OpenOccupancy's voxel counts.
SURROUNDOCC = replace(
    OPENOCCUPANCY, benchmark="surroundocc", grid=Grid((200, 200, 16), (-50.0, -50.0, -5.0), 0.5)
)
