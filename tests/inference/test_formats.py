"""PCD, PLY and LAS files: unusual but valid ones, wrong headers, and lossless copies."""

import csv
import os
import struct
import tracemalloc
from pathlib import Path

import numpy as np
import pytest

pytest.importorskip("pypcd4")
import laspy
from scan_files import parse_las, parse_pcd, points_of, save_las, save_pcd, save_ply
from scipy.spatial.transform import Rotation

from ringvox.datasets.label_spaces import own_classes
from ringvox.inference.outputs import class_table, classes_beside
from ringvox.io.clouds import ply


@pytest.fixture
def points(scan):
    return points_of(scan)


def edit(path, old, new):
    """Replace the first occurrence of the bytes `old` in a file."""
    content = Path(path).read_bytes()
    assert old in content
    Path(path).write_bytes(content.replace(old, new, 1))


def save_with_viewpoint(path, points, position, rotation):
    save_pcd(path, points)
    pose = " ".join(map(str, [*position, *np.roll(rotation.as_quat(), 1)]))
    edit(path, b"VIEWPOINT 0.0 0.0 0.0 1.0 0.0 0.0 0.0", f"VIEWPOINT {pose}".encode())


@pytest.mark.parametrize("encoding", ["ascii", "binary"])
@pytest.mark.parametrize(
    "edits",
    [
        [
            (b"x y z", b"x _ y z"),
            (b"SIZE 4", b"SIZE 4 1"),
            (b"TYPE F", b"TYPE F U"),
            (b"COUNT 1", b"COUNT 1 0"),
        ],
        [(b"VERSION 0.7", b"VERSION .5"), (b"VIEWPOINT 0.0 0.0 0.0 1.0 0.0 0.0 0.0\n", b"")],
        [(b"VERSION", b"\xef\xbb\xbf# surveyed at dawn\r\nVERSION")],
    ],
)
def test_a_pcd_with_an_unusual_header_is_labelled(edits, encoding, points, label, expected):
    save_pcd("a.pcd", points, encoding)
    for old, new in edits:
        edit("a.pcd", old, new)
    label("a.pcd")
    after = parse_pcd("out/a.pcd")
    assert after.dtype.names == (*points.dtype.names, "label", "confidence")
    assert np.allclose(after["z"], points["z"]) and (after["label"] == expected).mean() > 0.99
    assert (b"at dawn" in Path("out/a.pcd").read_bytes()) == (b"at dawn" in edits[0][1])


def test_a_pcd_may_end_in_padding_but_not_in_undeclared_points(points, label, refusal):
    save_pcd("a.pcd", points[:300])
    Path("padded.pcd").write_bytes(Path("a.pcd").read_bytes() + bytes(4096))
    label("padded.pcd")
    edit("a.pcd", b"POINTS 300", b"POINTS 200")
    assert "correct the header" in refusal("a.pcd")


def test_a_comment_after_the_rows_of_an_ascii_pcd_is_kept(points, label):
    save_pcd("a.pcd", points[:200], "ascii")
    Path("a.pcd").write_text(Path("a.pcd").read_text() + "# the end\n")
    label("a.pcd")
    assert len(parse_pcd("out/a.pcd")) == 200 and "# the end" in Path("out/a.pcd").read_text()


def test_a_pcd_viewpoint_places_the_sensor_only_if_it_fits_the_points(
    scan, points, label, expected, capsys
):
    rotation = Rotation.from_euler("zy", [70, 10], degrees=True)
    position = [20, -10, 4]
    x, y, z = (rotation.apply(scan.xyz.double().numpy()) + position).T
    save_with_viewpoint("moved.pcd", points_of(scan, x=x, y=y, z=z), position, rotation)
    save_with_viewpoint("stayed.pcd", points, [200, 0, 0], rotation)
    label("moved.pcd", "stayed.pcd")
    printed = capsys.readouterr().out
    assert "placed by VIEWPOINT" in printed and "VIEWPOINT is not used" in printed
    for name in ("moved", "stayed"):
        assert (parse_pcd(f"out/{name}.pcd")["label"] == expected).mean() > 0.99


@pytest.mark.parametrize("second", ["group", "confidence"])
def test_a_las_keeps_the_fields_of_all_its_extra_bytes_records(second, scan, label, expected):
    save_las(Path("a.las"), points_of(scan, intensity=(scan.reflectivity * 255).round().numpy()))
    las = laspy.read("a.las")
    kinds = {"slope": "f4", second: "u2", "flag": "u1"}
    las.add_extra_dims([laspy.ExtraBytesParams(*each) for each in kinds.items()])
    for name in kinds:
        las[name] = np.arange(len(scan)) % (200 + len(name))
    las.write("one.las")
    # Split the record of three 192-byte descriptors in two, by inserting a 54-byte record header.
    content = bytearray(Path("one.las").read_bytes())
    start = 375  # the size of a LAS 1.4 header
    record = content[start : start + 54]
    first = start + 54 + 192
    struct.pack_into("<H", content, start + 20, 192)
    struct.pack_into("<H", record, 20, 2 * 192)
    for place, form, more in ((96, "<I", 54), (100, "<I", 1), (235, "<Q", 54)):
        struct.pack_into(form, content, place, struct.unpack_from(form, content, place)[0] + more)
    Path("a.las").write_bytes(content[:first] + record + content[first:])
    label("a.las")
    before, after = parse_las("a.las"), parse_las("out/a.las")
    assert all(np.array_equal(before[name], after[name]) for name in ("usual", *kinds))
    ours = after.dtype.names[-2]
    assert (laspy.read("out/a.las")[ours] == expected).mean() > 0.99 and ours.endswith("label")


def test_the_copy_of_a_copc_file_is_plain_laz(scan, label, expected):
    save_las(Path("a.laz"), points_of(scan, intensity=(scan.reflectivity * 255).round().numpy()))
    las = laspy.read("a.laz")
    las.vlrs.insert(0, laspy.VLR("copc", 1, "", bytes(160)))
    las.evlrs.append(laspy.VLR("copc", 1000, "", bytes(32)))
    las.write("a.copc.laz")
    label("a.copc.laz")
    after = laspy.read("out/a.copc.laz.laz")
    assert [each.user_id for each in (*after.vlrs, *after.evlrs)] == ["LASF_Spec", "mine"]
    assert (after.label == expected).mean() > 0.99


@pytest.mark.parametrize("name", ["a.pcd", "a.ply", "a.las"])
def test_overwrite_replaces_only_an_unedited_copy(name, scan, label, refusal):
    save = {"a.pcd": save_pcd, "a.ply": save_ply, "a.las": save_las}[name]
    points = points_of(scan, intensity=(scan.reflectivity * 255).round().numpy())[:500]
    save(Path(name), points)
    label(name)
    label(name, "--overwrite")
    target = Path("out", name)
    edited = bytearray(target.read_bytes())
    edited[-200] ^= 1
    added = {"label": np.ones(len(scan), "u1"), "confidence": np.ones(len(scan), "f4")}
    save(Path(f"own_{name}"), points_of(scan, **added))
    for users in (bytes(edited), Path(f"own_{name}").read_bytes(), b"notes"):
        target.write_bytes(users)
        assert "Move it" in refusal(name, "--overwrite") and target.read_bytes() == users
    target.rename("elsewhere")
    label(name)


def test_a_class_name_stays_text_in_a_spreadsheet():
    names = ["=1+1", "+a", "-b", "@c", "'=d", "e,f", "it's"]
    Path("classes.csv").write_bytes(class_table(own_classes(names)))
    cells = [row["name"] for row in csv.DictReader(Path("classes.csv").read_text().splitlines())]
    assert cells[1:] == ["'=1+1", "'+a", "'-b", "'@c", "''=d", "e,f", "it's"]
    assert list(classes_beside(Path("a.pcd")).names[1:]) == names


def test_files_that_are_not_scans_are_listed_as_left_out(points, label, capsys):
    Path("in/deep").mkdir(parents=True)
    save_pcd("in/a.pcd", points[:200])
    for name in ("b.e57", *(f"deep/{n}.csv" for n in range(5))):
        Path("in", name).touch()
    label("in")
    printed = capsys.readouterr().out
    assert "in/b.e57" in printed and "in/deep/2.csv and 2 more" in printed


def test_the_other_files_are_labelled_when_one_copy_cannot_be_written(points, refusal, monkeypatch):
    save_ply(Path("a.ply"), points[:200])
    save_pcd("b.pcd", points[:200])
    monkeypatch.setattr(ply, "_TYPES", {})
    assert "a.ply cannot be copied" in refusal("a.ply", "b.pcd")
    assert sorted(path.name for path in Path("out").glob("*.???")) == ["b.pcd", "classes.csv"]


def npy_header(path, descr, shape):
    """Write a .npy whose header declares this dtype and shape, but which holds only 64 bytes."""
    with Path(path).open("wb") as file:
        header = {"descr": descr, "fortran_order": False, "shape": shape}
        np.lib.format.write_array_header_1_0(file, header)
        file.write(bytes(64))


def test_headers_that_declare_too_much_are_refused_without_a_large_allocation(
    points, refusal, label
):
    for name, encoding in (
        ("count", "binary"),
        ("points", "binary"),
        ("size", "binary_compressed"),
    ):
        save_pcd(f"{name}.pcd", points[:400:40].repeat(40), encoding)
    label("count.pcd")  # so that the imports are done
    Path("out").rename("first")
    edit("count.pcd", b"COUNT 1 1 1 1", b"COUNT 1 1 1 2000000000")
    edit("points.pcd", b"COUNT 1 1 1 1", b"COUNT 1 1 1 4000")
    edit("points.pcd", b"POINTS 400", b"POINTS 4000000")
    edit("size.pcd", struct.pack("<I", 6400), b"\xff" * 4)
    npy_header("rows.npy", "<f4", (4 * 10**9, 4))
    npy_header("vast.npy", "<f4", (2**62, 4))
    npy_header("wide.npy", [("x", "<f4", (10**8,))], (0,))
    save_las(Path("long.las"), points[:400])
    content = bytearray(Path("long.las").read_bytes())
    struct.pack_into("<H", content, 105, 60_000)
    struct.pack_into("<Q", content, 247, 4_000_000)
    Path("long.las").write_bytes(content)
    files = sorted(Path().glob("*.*"))
    tracemalloc.start()
    errors = refusal(*files)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert [line.split()[1] for line in errors.splitlines()] == list(map(str, files))
    assert peak < 50e6 and "Memory" not in errors and "allocate" not in errors


def test_a_file_whose_name_is_not_utf8_is_labelled_and_shown(points, label, ringvox):
    name = os.fsdecode(b"caf\xe9.pcd")
    save_pcd(name, points[:200])
    label(name)
    ringvox("show", "out", "--out", "a.png", "a.html")
    assert len(parse_pcd(Path("out", name))) == 200
    assert "caf\\xe9.pcd" in Path("a.html").read_text() and Path("a.png").stat().st_size
