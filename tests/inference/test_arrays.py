"""Reading bare arrays: a file is refused unless its width and columns are known."""

import numpy as np
import pytest

pytest.importorskip("pypcd4")
from scan_files import parse_pcd

from ringvox.errors import DataError
from ringvox.io.binary import likely_width

LAYOUTS = [
    "x,y,z,intensity,ring,time",
    "x,y,z,one,intensity,zero,zero,zero",  # PCL's PointXYZI in memory
    "x,y,z,intensity,zero,zero,zero,zero",
    "x,y,z,noise,noise,noise,intensity",
    "x,y,z,intensity,noise,noise,noise,time",
    "x,y,z,intensity,ring,noise,noise,noise,noise,time",
    "x,y,z,intensity,ring,noise,noise,noise,noise,noise,noise,time",
]


def rows_of(xyz, intensity, ring, layout):
    """Build (N, C) float32 rows with the columns that `layout` names; unknown ones are random."""
    rng = np.random.default_rng(0)
    count = len(xyz)
    known = dict(zip("xyz", np.asarray(xyz).T, strict=True))
    known |= {"intensity": intensity, "ring": ring}
    known |= {"one": np.ones(count), "zero": np.zeros(count), "time": np.linspace(0, 0.1, count)}
    columns = [known.get(name, rng.random(count)) for name in layout.split(",")]
    return np.column_stack(columns).astype("f4")


@pytest.fixture
def rows(scan):
    """Lay out the scan's rows, cut so that the file's size fits many widths."""
    count = len(scan) // 120 * 120
    return lambda layout: rows_of(scan.xyz, scan.reflectivity, scan.ring, layout)[:count]


@pytest.fixture
def true_labels(rows, predictor):
    return predictor(rows("x,y,z,intensity"))


@pytest.mark.parametrize(
    ("name", "layout"), [*(("a.bin", layout) for layout in LAYOUTS), ("a.npy", LAYOUTS[1])]
)
def test_a_wide_array_is_refused_until_its_columns_are_named(
    name, layout, rows, label, refusal, true_labels
):
    values = rows(layout)
    if name == "a.bin":
        values.tofile(name)
    else:
        np.save(name, values)
    assert f"Name all {values.shape[1]} in order with --columns" in refusal(name)
    assert f"Name all {values.shape[1]} in order" in refusal(
        name, "--columns=x,y,z,_,_,intensity,_,_,_"
    )
    assert "Name all" in refusal(name, "--columns=x,y,z,intensity")
    label(name, "--columns", layout)
    copy = parse_pcd(f"out/{name}.pcd")
    assert np.array_equal(copy["label"], true_labels)
    assert np.array_equal([copy[field] for field in copy.dtype.names[:-2]], values.T)


@pytest.mark.parametrize(
    ("name", "layout"),
    [
        ("a.bin", "x,y,z,intensity"),
        ("a.pcd.bin", "x,y,z,intensity"),  # nuScenes' suffix, with KITTI's width
        ("a.bin", "x,y,z,intensity,ring"),
        ("a.bin", "x,y,z,intensity,zero"),
        ("a.pcd.bin", "x,y,z,intensity,time"),
    ],
)
def test_a_bin_of_four_or_five_floats_is_recognised_by_its_values(
    name, layout, rows, label, true_labels
):
    rows(layout).tofile(name)
    label(name)
    assert np.array_equal(parse_pcd(f"out/{name}.pcd")["label"], true_labels)


def test_colour_columns_are_not_read_as_intensity(rows, predictor):
    colours = rows("x,y,z,noise,noise,noise")
    with pytest.raises(DataError, match="`intensity_field` none"):
        predictor(colours)
    plain = predictor(colours[:, :3], intensity_field="none")
    assert np.array_equal(predictor(colours, intensity_field="none"), plain)


def test_ids_in_the_fourth_column_are_not_read_as_intensity(rows, scan, predictor, true_labels):
    values = rows("x,y,z,ring,intensity")
    with pytest.raises(DataError, match="as labels or rings do"):
        predictor(values)
    with pytest.raises(DataError, match="as labels or rings do"):
        predictor(np.column_stack([scan.xyz, scan.labels]))
    assert np.array_equal(predictor(values, columns="x,y,z,ring,intensity"), true_labels)


@pytest.mark.parametrize("dtype", ["f8", "i4"])
def test_a_bin_of_float64_or_integers_is_refused(dtype, rows, refusal):
    (rows("x,y,z,intensity") * [100, 100, 100, 255]).astype(dtype).tofile("a.bin")
    assert "does not hold float32" in refusal("a.bin")


def test_a_bin_that_ends_inside_a_point_is_reported_as_cut_short(rows, refusal):
    rows("x,y,z,intensity").ravel()[:-3].tofile("a.bin")
    assert "four floats, so it is cut short" in refusal("a.bin")


@pytest.mark.parametrize("count", [None, 300])
@pytest.mark.parametrize("shuffled", [False, True])
def test_the_width_of_real_scans_is_detected_in_every_layout(count, shuffled, real_data):
    for pattern, width in (("semantickitti/**/000000.bin", 4), ("nuscenes/samples/*/*.bin", 5)):
        for path in sorted(real_data.glob(pattern))[:3]:
            points = np.fromfile(path, "<f4").reshape(-1, width)
            points = (np.random.default_rng(0).permutation(points) if shuffled else points)[:count]
            assert likely_width(points.ravel()) == width
            for layout in LAYOUTS:
                wide = rows_of(points[:, :3], points[:, 3], np.arange(len(points)) % 32, layout)
                assert likely_width(wide.ravel()) == wide.shape[1]


def test_intensities_in_crops_of_a_real_scan_are_not_mistaken_for_ids(real_data, predictor):
    path = min(real_data.glob("nuscenes/samples/LIDAR_TOP/*.bin"))
    points = np.fromfile(path, "<f4").reshape(-1, 5)
    for centre in points[::1500, :3]:
        crop = points[np.linalg.norm(points[:, :3] - centre, axis=1) < 4]
        if crop[:, 3].max() > 5 and np.linalg.norm(centre) > 5:
            assert predictor(crop).all()
