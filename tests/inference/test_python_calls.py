"""`ringvox.label`, `ringvox.densify` and `ringvox.show`, called from Python."""

import re
import subprocess
import sys
from collections import Counter
from pathlib import Path

import numpy as np
import pytest

pytest.importorskip("kiss_icp")
from drive_files import generated, save_folder, save_kitti

import ringvox as package
from ringvox.datasets.own.densified import DensifiedReader
from ringvox.drives import recording
from ringvox.errors import ConfigError
from ringvox.io import manifest

pytestmark = pytest.mark.usefixtures("seen")


@pytest.fixture(autouse=True)
def _drive(_away_from_the_checkout):
    """Three scans in the folder `in`, with their poses and labels."""
    drive = generated(count=3)
    save_folder("in", drive.scans)
    save_kitti("in/poses.txt", drive.poses)
    for number, ids in enumerate(drive.ids):
        np.where(ids == 40, 1, 2).astype("<u4").tofile(f"in/{number:06d}.label")


def contents(folder):
    files = (path for path in Path(folder).rglob("*") if path.is_file())
    return {path.relative_to(folder): path.read_bytes() for path in files}


def test_label_writes_the_same_files_as_the_command(label, checkpoint):
    label("in", "--height=2", "--tilt", 0, 0, 0, "--poses=in/poses.txt", "--colour")
    options = {"height": 2, "tilt": np.zeros(3), "poses": Path("in/poses.txt"), "colour": True}
    result = package.label(checkpoint, "in", "python", **options)
    assert contents("python") == contents("out")
    assert (result.labelled, result.outputs, result.failed) == (3, [Path("python")], {})
    again = package.label(str(checkpoint), [Path("in")], Path("out"), **options)
    assert (again.labelled, again.already_labelled) == (0, 3)


def test_label_returns_its_failed_inputs_and_takes_a_loaded_model(predictor):
    Path("in/000002.bin").write_bytes(b"cut")
    result = package.label(predictor, "in", "drive.mcap", map="map.ply")
    assert (result.labelled, len(result.inputs)) == (2, 3)
    assert result.outputs == [Path("drive.mcap")] and result.maps == [Path("map.ply")]
    assert list(result.failed) == [Path("in/000002.bin")]
    assert "000002.bin" in result.failed[Path("in/000002.bin")]


def test_a_lone_scan_gets_the_same_copy_with_and_without_options_for_drives(predictor):
    package.label(predictor, "in/000000.bin", "lone", height=2)
    package.label(predictor, "in/000000.bin", "as_drive", height=2, every=1)
    assert contents("lone") == contents("as_drive")
    assert package.label(predictor, "in/000000.bin", "lone", height=2).already_labelled == 1


def test_an_earlier_copy_or_map_is_hashed_once(predictor, monkeypatch):
    package.label(predictor, "in", "out", map="map.ply")
    hashed = Counter()

    def counting(path, original=manifest.file_digest):
        hashed[path.name] += 1
        return original(path)

    monkeypatch.setattr(manifest, "file_digest", counting)
    package.label(predictor, "in", "out", map="map.ply", height=2, overwrite=True)
    assert hashed["000001.bin.pcd"] == hashed["map.ply"] == 1


def test_densify_writes_the_same_labels_as_the_command(ringvox):
    options = "--classes", '{"road": [1], "rest": [2]}', "--ignored=[0]", "--movable", "--range=8"
    ringvox("densify", "in", "--out=command", *options)
    classes = {"road": [1], "rest": [2]}
    result = package.densify("in", "python", classes=classes, ignored=[0], movable=[], range=8)
    assert contents("python") == contents("command")
    assert (result.frames, result.out, result.failed) == (3, Path("python"), {})
    assert DensifiedReader("python").label_space.names[1:] == ("road", "rest")


def test_densify_returns_the_scans_that_it_left_out(monkeypatch):
    Path("in/000002.label").unlink()
    reads = Counter()

    def counting(path, columns, original=recording.read_cloud):
        reads[path.name] += 1
        return original(path, columns)

    monkeypatch.setattr(recording, "read_cloud", counting)
    result = package.densify(Path("in"), "dense", classes=["road", "rest"], range=8)
    assert (result.frames, result.failed_scans) == (2, 1)
    assert list(result.failed) == [Path("in/000002.bin")]
    assert reads["000001.bin"] <= 3  # as a sample, to test its pose, and for its points


def test_show_returns_the_files_that_it_wrote(kitti_root):
    assert package.show("in", "drive.html", frame=1) == [Path("drive.html")]
    assert "000000.bin" not in Path("drive.html").read_text()
    assert "000002.bin" in Path("drive.html").read_text()
    package.show("semantickitti", [Path("frame.html")], root=kitti_root, frame="08/000001")
    assert "semantickitti 08/000001" in Path("frame.html").read_text()


@pytest.mark.parametrize(
    ("call", "options"),
    [
        ("label", {"grid_format": "npz"}),
        ("label", {"sweeps": 1.5}),
        ("label", {"every": 0}),
        ("label", {"height": "tall"}),
        ("label", {"forward": "north"}),
        ("label", {"extrinsic": [1, 2, 3]}),
        ("label", {"topic": 7}),
        ("densify", {"benchmark": "semantickitti"}),
        ("densify", {"range": "far"}),
        ("densify", {"ignored": ["road"]}),
        ("densify", {"units": "km"}),
        ("densify", {"split": "val"}),
        ("show", {"view": "below"}),
        ("show", {"forward": "z"}),
        ("show", {"frame": -1}),
        ("show", {"predictions": "run"}),
    ],
)
def test_a_bad_value_is_refused_by_its_name_before_anything_is_written(call, options, predictor):
    arguments = [predictor, "in"] if call == "label" else ["in"]
    with pytest.raises(ConfigError, match=next(iter(options))):
        getattr(package, call)(*arguments, "out.png", **options)
    assert not Path("out.png").exists()


def test_a_misspelt_option_is_a_type_error(predictor):
    with pytest.raises(TypeError, match="hieght"):
        package.label(predictor, "in", "out", hieght=2)


@pytest.mark.parametrize("command", ["label", "densify", "show"])
def test_every_option_of_a_command_is_documented_for_its_call(command, ringvox, capsys):
    with pytest.raises(SystemExit):
        ringvox(command, "--help")
    options = set(re.findall(r"^  --(\w+)", capsys.readouterr().out, re.MULTILINE))
    docstring = getattr(package, command).__doc__
    if command == "densify":  # it refers to `label` for the options that they share
        docstring += package.label.__doc__
    assert len(options) > 5 and options <= set(re.findall(r"^ +(\w+): ", docstring, re.MULTILINE))


def test_importing_ringvox_and_asking_for_help_do_not_import_torch():
    program = "import sys, ringvox.cli; ringvox.cli.main(['--help']); print('torch' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", program]).endswith(b"False\n")
