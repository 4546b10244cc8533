"""`ringvox label`, on files that the formats' own libraries wrote."""

import json
import re
import sys
from functools import partial
from pathlib import Path

import numpy as np
import pytest

pytest.importorskip("pypcd4")
import laspy
from pypcd4 import PointCloud
from scan_files import points_of, save_bag, save_bin, save_las, save_pcd, save_ply
from trimesh.exchange.ply import load_ply

import ringvox as package


def read_pcd(path):
    return PointCloud.from_path(path).pc_data


def read_ply(path):
    with path.open("rb") as file:
        elements = load_ply(file)["metadata"]["_ply_raw"]
    assert b"comment kept" in path.read_bytes() and len(elements["face"]["data"]) == 1
    return elements["vertex"]["data"]


def agreement(labels, expected):
    """Return the fraction of the labels that are as expected."""
    return (np.ravel(labels) == expected).mean()


@pytest.mark.parametrize(
    ("name", "save", "read"),
    [
        *(
            ("a.pcd", partial(save_pcd, encoding=e), read_pcd)
            for e in ("ascii", "binary", "binary_compressed")
        ),
        *(
            ("a.ply", partial(save_ply, encoding=e), read_ply)
            for e in ("ascii", "binary_little_endian", "binary_big_endian")
        ),
        ("A.PLY", partial(save_ply, encoding="ascii", newline="\r\n"), read_ply),
    ],
)
def test_a_copy_keeps_every_row_and_field_and_gains_the_labels(
    name, save, read, label, scan, expected
):
    points = points_of(
        scan, time=1.7e9 + np.arange(len(scan)) / 3e5, flags=np.full(len(scan), 7, "u1")
    )
    points = np.insert(points, [0, 9], points[:2])
    points[0], points["y"][10] = 0, np.nan
    save(Path(name), points)
    label(name)
    before, after = read(Path(name)), read(Path("out", name))
    for field in points.dtype.names:
        assert after[field].dtype == before[field].dtype
        np.testing.assert_array_equal(after[field], before[field])
    labels, confidence = after["label"].ravel(), after["confidence"].ravel()
    assert not labels[[0, 10]].any() and not confidence[[0, 10]].any()
    assert agreement(np.delete(labels, [0, 10]), expected) > 0.99
    assert np.delete(confidence, [0, 10]).min() >= 1 / 19 and confidence.max() <= 1
    assert Path("out/classes.csv").read_text().splitlines()[2] == "1,car,#6496f5,10 252"


def test_an_ascii_pcd_keeps_tiny_values_and_may_have_loose_spacing(label):
    header = "VERSION .7\nFIELDS x y z intensity rgb n\n"
    header += "SIZE 4 4 4 4 4 2\nTYPE F F F F F I\nCOUNT 1 1 1 1 1 2\n"
    header += "WIDTH 1\nHEIGHT 2\nVIEWPOINT 0 0 1 1 0 0 0\nPOINTS 2\nDATA ascii\n"
    Path("a.pcd").write_text(
        header + "5  1\t-1 0.5 4.2108e-39 -3 4 \nnan nan nan 0 0 0 0\n\n", newline="\r\n"
    )
    label("a.pcd")
    copy = Path("out/a.pcd").read_text()
    assert "\n5  1\t-1 0.5 4.2108e-39 -3 4 " in copy and copy.endswith(
        "\nnan nan nan 0 0 0 0 0 0.0\n"
    )
    for line in ("COUNT 1 1 1 1 1 2 1 1", "HEIGHT 2", "VIEWPOINT 0.0 0.0 1.0 1.0", "DATA ascii"):
        assert f"\n{line}" in copy


@pytest.mark.parametrize("name", ["a.las", "a.laz"])
def test_a_georeferenced_las_keeps_its_records(name, label, scan, expected):
    points = points_of(
        scan,
        x=scan.xyz[:, 0].double().numpy() + 5e6,
        intensity=(scan.reflectivity * 65535).round().numpy(),
    )
    save_las(Path(name), points)
    with pytest.raises(SystemExit):
        label(name)
    label(name, "--origin", 5e6, 0, 0)
    before, after = laspy.read(name), laspy.read(f"out/{name}")
    for field in before.point_format.dimension_names:
        np.testing.assert_array_equal(after[field], before[field])
    assert after.header.are_points_compressed == name.endswith("z")
    assert after.evlrs[0].record_data == b"kept" and agreement(after.label, expected) > 0.99


def test_bare_arrays_get_a_pcd_each(label, scan, expected):
    Path("in/deep").mkdir(parents=True)
    five = points_of(scan, ring=scan.ring.numpy().astype("f4"))
    save_bin("in/four.bin", points_of(scan)[: len(scan) // 5 * 5])  # its size fits five floats too
    save_bin("in/deep/five.bin", five[: len(scan) // 4 * 4])
    np.save("in/named.npy", points_of(scan))
    np.save("in/plain.npy", np.column_stack([scan.xyz, scan.reflectivity]).astype(">f8"))
    Path("in/._four.bin").write_bytes(b"\0\5")
    label("in")
    copies = sorted(Path("out").rglob("*.pcd"))
    assert [path.name for path in copies] == [
        "five.bin.pcd",
        "four.bin.pcd",
        "named.npy.pcd",
        "plain.npy.pcd",
    ]
    for after in map(read_pcd, copies):
        np.testing.assert_array_equal(after["z"], scan.xyz[: len(after), 2])
        assert agreement(after["label"], expected[: len(after)]) > 0.99
    assert "ring" in read_pcd(copies[0]).dtype.names


@pytest.mark.parametrize("name", ["drive.bag", "drive"])
def test_each_message_of_a_bag_gets_a_pcd(name, label, scan, expected, capsys):
    save_bag(Path(name), points_of(scan), ["/top/points", "/../rear"], messages=2)
    label(".")
    copies = sorted(Path("out").rglob("*.pcd"))
    assert [path.relative_to(f"out/{name}").as_posix() for path in copies] == [
        f"{topic}/00000{n}_{n}.000000005.pcd" for topic in ("___rear", "top_points") for n in (0, 1)
    ]
    assert all(agreement(read_pcd(path)["label"], expected) > 0.99 for path in copies)
    with pytest.raises(SystemExit):
        label(name, "--topic=/packets")
    assert "Its topics: /../rear (sensor_msgs" in capsys.readouterr().err


def test_an_input_file_and_its_own_label_field_are_never_replaced(
    ringvox, label, checkpoint, scan, capsys
):
    save_pcd("a.pcd", points_of(scan, label=np.full(len(scan), 99, "u2")))
    original = Path("a.pcd").read_bytes()
    Path("here").symlink_to(".")
    with pytest.raises(SystemExit):
        ringvox("label", checkpoint, "a.pcd", "--out", "here", "--overwrite")
    assert "is an input" in capsys.readouterr().err and Path("a.pcd").read_bytes() == original
    label("a.pcd")
    after = read_pcd("out/a.pcd")
    assert (after["label"] == 99).all() and after["ringvox_label"].all()
    with pytest.raises(SystemExit, match="--overwrite"):
        label("a.pcd", "--height=2")
    label("a.pcd", "--height=2", "--overwrite")


def test_inputs_with_the_same_name_keep_their_folders(label, scan):
    for folder in "ab":
        Path(folder).mkdir()
        save_pcd(f"{folder}/0.pcd", points_of(scan)[:50])
    label("a/0.pcd", "b")
    assert sorted(map(str, Path("out").rglob("*.pcd"))) == ["out/a/0.pcd", "out/b/0.pcd"]


def test_good_files_are_labelled_after_bad_ones_and_the_command_fails(label, scan, capsys):
    points = points_of(scan, intensity=np.arange(len(scan), dtype="f4") % 99)[:500]
    Path("in").mkdir()
    savers = {
        "bin": save_bin,
        "pcd": save_pcd,
        "ply": save_ply,
        "las": save_las,
        "bag": save_bag,
        "npy": np.save,
    }
    for suffix, save in savers.items():
        path = Path(f"in/cut.{suffix}")
        save(path, points)
        path.write_bytes(path.read_bytes()[: path.stat().st_size // 2 + 1])
    Path("in/junk.ply").write_text("ply\nformat ascii 1.0\n")
    save_pcd("in/whole.pcd", points)
    with pytest.raises(SystemExit, match="8 of the 9 inputs failed"):
        label("in", "absent.pcd")
    errors = capsys.readouterr().err
    assert all(f"error: in/cut.{suffix} " in errors for suffix in savers) and len(errors) < 1600
    assert sorted(path.name for path in Path("out").glob("*.???")) == ["classes.csv", "whole.pcd"]


@pytest.mark.parametrize("count", [0, 1, 3])
def test_a_scan_of_few_points_is_labelled(count, label, scan):
    np.save("a.npy", points_of(scan)[:count])
    label("a.npy")
    assert read_pcd("out/a.npy.pcd")["label"].astype(bool).tolist() == [True] * count


def test_an_occupancy_checkpoint_writes_the_grid(ringvox, checkpoint, occupancy_checkpoint, scan):
    save_pcd("a.pcd", points_of(scan))
    ringvox("label", occupancy_checkpoint, "a.pcd", "--out", "out", "--forward", "-y", "--sweeps=0")
    z, y, x, classes = np.load("out/a.pcd.npy").T
    dense = package.load(occupancy_checkpoint)(points_of(scan), forward="-y", sweeps=0)
    assert len(classes) == (dense > 0).sum() > 1000 and (dense[x, y, z] == classes).all()
    assert json.loads(Path("out/grid.json").read_text())["origin"] == [-51.2, -51.2, -5.0]
    with pytest.raises(SystemExit, match="another model's"):
        ringvox("label", checkpoint, "a.pcd", "--out", "out", "--overwrite")


def test_a_missing_reader_library_gives_an_error_that_names_the_extra(label, monkeypatch, capsys):
    Path("a.las").touch()
    monkeypatch.delitem(sys.modules, "ringvox.io.clouds.las", raising=False)
    monkeypatch.setitem(sys.modules, "laspy", None)
    with pytest.raises(SystemExit):
        label("a.las")
    assert "ringvox[scans]" in capsys.readouterr().err


def test_real_files_are_labelled_or_refused_with_the_reason(label, real_data, capsys):
    if not (real_data / "scans").is_dir():
        pytest.skip("there are no real scan files")
    with pytest.raises(SystemExit, match="4 of the 7"):
        label(real_data / "scans")
    errors = capsys.readouterr().err
    assert (
        errors.count("in a map's frame") == 2 and "aerial" in errors and "lidar_packets" in errors
    )
    assert len(list(Path("out").glob("*.p??"))) == 3


@pytest.mark.parametrize("encoding", ["ascii", "binary", "binary_compressed"])
def test_a_pcd_with_odd_field_names_and_no_count_line_is_copied(encoding, label, scan, expected):
    save_pcd("a.pcd", points_of(scan, AAA=np.ones(len(scan)), ring=scan.ring.numpy()), encoding)
    content = Path("a.pcd").read_bytes().replace(b"AAA", b"Scalar_(#2)", 1)
    Path("a.pcd").write_bytes(content.replace(b"COUNT 1 1 1 1 1 1\n", b"", 1))
    label("a.pcd")
    copy = Path("out/a.pcd").read_bytes()
    assert b"FIELDS x y z intensity Scalar_(#2) ring label confidence\n" in copy
    Path("plain.pcd").write_bytes(copy.replace(b"Scalar_(#2)", b"AAA", 1))
    after = read_pcd("plain.pcd")
    assert (after["ring"] == scan.ring.numpy()).all() and agreement(after["label"], expected) > 0.99


def test_a_ply_as_pcl_writes_it_keeps_its_header_and_other_elements(label, scan):
    points = points_of(scan)
    header = (
        f"ply\nformat binary_little_endian 1.0\ncomment caf\xe9\nelement vertex {len(points)}\n"
    )
    header += "".join(f"property float {name}\n" for name in points.dtype.names)
    rest = b"element face 0\nelement camera 1\nproperty int viewportx\nend_header\n"
    Path("a.ply").write_bytes(header.encode("latin-1") + rest + points.tobytes() + b"1234\n")
    label("a.ply")
    start, _, body = Path("out/a.ply").read_bytes().partition(rest)
    assert re.sub(rb"comment ringvox.*\n", b"", start).startswith(
        header.encode("latin-1")
    ) and body.endswith(b"1234\n")
    after = np.frombuffer(body[:-5], [*points.dtype.descr, ("label", "u1"), ("confidence", "<f4")])
    assert (after["x"] == points["x"]).all() and after["label"].all()


def test_a_las_keeps_the_no_data_value_of_its_extra_bytes(label, scan):
    save_las(Path("a.las"), points_of(scan, intensity=(scan.reflectivity * 255).round().numpy()))
    las = laspy.read("a.las")
    las.add_extra_dim(laspy.ExtraBytesParams("slope", "f4", no_data=[-999]))
    las.write("a.las")
    label("a.las")
    (described,) = laspy.read("out/a.las").vlrs.get("ExtraBytesVlr")
    assert described.extra_bytes_structs[0].no_data == -999


def test_overwrite_spares_an_original_in_the_output_folder(ringvox, checkpoint, scan):
    Path("in/day").mkdir(parents=True)
    for name in ("in/0.pcd", "in/1.pcd", "in/day/1.pcd"):
        save_pcd(name, points_of(scan)[:50])
    original = Path("in/day/1.pcd").read_bytes()
    for _ in range(2):
        with pytest.raises(SystemExit, match="1 of the 2"):
            ringvox("label", checkpoint, "in", "--out=in/day", "--overwrite")
    assert Path("in/day/1.pcd").read_bytes() == original


def test_a_bin_of_three_columns_is_refused_and_not_read_as_four(label, scan, capsys):
    save_bin("xyz.bin", points_of(scan, intensity=None)[:2000])
    with pytest.raises(SystemExit):
        label("xyz.bin", "--intensity_max=255")
    assert "no intensity" in capsys.readouterr().err


def test_a_field_of_several_values_becomes_a_field_for_each(label, scan):
    points = points_of(scan)[:300]
    wide = np.zeros(300, [*points.dtype.descr, ("normal", "f4", 3)])
    wide[list(points.dtype.names)], wide["normal"] = points, [1, 2, 3]
    np.save("a.npy", wide)
    label("a.npy")
    assert (read_pcd("out/a.npy.pcd")["normal_2"] == 3).all()


def test_a_bag_that_is_half_labelled_is_finished(label, scan, seen):
    np.save("a.npy", points_of(scan)[:300])
    save_bag(Path("a.bag"), points_of(scan)[:300], messages=3)
    label("a.npy", "a.bag", "--topic=lidar/points")
    last = max(Path("out/a.bag").rglob("*.pcd"))
    last.unlink()
    label("a.bag")
    assert last.exists()
