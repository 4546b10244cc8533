"""`ringvox export` and the ROS 2 node, against `ringvox.load` on scans that were never traced."""

import json
import runpy
import shutil
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import numpy as np
import pytest
import torch

pytest.importorskip("onnxscript")
import onnx
import onnxruntime
from drive_files import moved, pose_of
from helpers import SMALL_OCCUPANCY, occupancy_frame, small_joint, small_pvp, small_rapid_seg

import ringvox as package
from ringvox.checkpoint.spec import ModelSpec
from ringvox.datasets import NuScenesReader
from ringvox.datasets.street import Street
from ringvox.errors import ConfigError
from ringvox.inference.export import tracing
from ringvox.inference.export.ring_search import nearest_in_ring
from ringvox.inference.predictor import Predictor
from ringvox.models import LitePT
from ringvox.models.backbones.unet import UNetOptions
from ringvox.models.pvp.camera_branch import CameraOptions
from ringvox.sensors import Conventions, Provenance
from ringvox.structures import Batch

TOP = Path(__file__).parents[2]
NODE = runpy.run_path(str(TOP / "examples/ros2_node.py"))
# The joint model's files are in centimetres, with -x ahead and the sensor 1.2 m above the road.
CONVENTIONS = Conventions(height=1.2, forward="-x", units="cm")
COLUMNS = {"columns": "x,y,z,intensity,ring", "ring_field": "ring"}


def street_scan(columns, seed=1, beams=16):
    """Simulate (N, 5) rows of x, y and z in metres, intensity from 0 to 255, and the ring."""
    street = Street(np.random.default_rng(seed))
    rays = street.scan(pose_of(z=1.2), np.linspace(5, -30, beams), columns)
    return np.column_stack([rays.xyz, (255 * rays.reflectivity).round(), rays.ring]).astype("f4")


def in_centimetres(scan):
    return scan * np.float32([-100, -100, 100, 1, 1])


def loading(network, conventions=None):
    """Vary a network's outputs. Return a patch that lets `export` load it, and its predictor."""
    with torch.no_grad():
        for _ in range(20):  # so that the norms' statistics fit
            network.train()(Batch.collate([occupancy_frame(500)]))
        for layer in network.class_layers():
            for name, weight in layer.named_parameters():
                weight.normal_(0, 0.01 if "bias" in name else 0.5)
    frames = Provenance(sensor=NuScenesReader.sensor, conventions=conventions or Conventions())
    predictor = Predictor(network, ModelSpec.of(network, frames), "cpu")
    return patch("ringvox.inference.export.load", return_value=predictor), predictor


@pytest.fixture(scope="module")
def joint(tmp_path_factory):
    """A joint C and PVP with every addition, its predictor, and the result of exporting it."""
    torch.manual_seed(0)
    grid_from_lidar = tuple(map(tuple, pose_of(0.5, 0, 1, yaw=-90).tolist()))
    network = small_joint(
        replace(SMALL_OCCUPANCY, grid_from_lidar=grid_from_lidar),
        seg={"variant": "class", "unet": UNetOptions(8, (8,), (1,), (8,), (1,), 1, (1, 2))},
        occ={
            "downsampling": "spreading",
            "stacking": "3d",
            "point_pooling": "max",
            "return_spreads": (2,),
            "line_of_travel": True,
        },
    )
    patched, predictor = loading(network, CONVENTIONS)
    with patched:
        return predictor, package.export("joint.ckpt", tmp_path_factory.mktemp("onnx") / "j.onnx")


@pytest.fixture(scope="module")
def run(joint):
    """A function that gives the joint file's outputs for (N, 5) rows, on several threads."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 4
    session = onnxruntime.InferenceSession(joint[1].path, options)
    return lambda scan: session.run(None, {"points": scan[:, :4], "ring": scan[:, 4].astype("i8")})


def all_nodes(graph):
    for node in graph.node:
        yield node
        for attribute in node.attribute:
            yield from all_nodes(attribute.g)


def test_the_file_has_only_standard_operators_and_describes_itself(joint):
    predictor, result = joint
    model = onnx.load(result.path)
    onnx.checker.check_model(model, full_check=True)
    assert {node.domain for node in all_nodes(model.graph)} == {""} and not model.functions
    assert [each.name for each in model.graph.input] == ["points", "ring"]
    assert [each.name for each in model.graph.output] == ["labels", "confidence", "occupancy"]
    assert b"site-packages" not in (content := result.path.read_bytes()) and b".py" not in content
    assert "R-RAPiD-Seg" in result.notes[0]

    facts = {each.key: json.loads(each.value) for each in model.metadata_props}
    assert facts["labels"]["names"] == list(predictor.label_spaces["seg"].names)
    assert facts["occupancy"]["colours"][1] == list(SMALL_OCCUPANCY.colours[1])
    assert (facts["conventions"]["units"], facts["grid"]["shape"]) == ("cm", [64, 64, 16])
    expected = predictor.predict(in_centimetres(street_scan(32)), **COLUMNS).input_from_grid
    np.testing.assert_allclose(facts["grid"]["input_from_grid"], expected, atol=1e-9)


def damaged(scan):
    scan[::7, 0], scan[1::9, :3], scan[2::11, 2], scan[3::13, 3] = np.nan, 0, np.inf, np.nan
    return scan


SCANS = {
    "large": lambda: street_scan(700),  # which is more than one chunk
    "shuffled": lambda: np.random.default_rng(0).permutation(street_scan(150, seed=2)),
    "short rings": lambda: street_scan(30),
    "ten points": lambda: street_scan(30)[-10:],
    "one point": lambda: street_scan(30)[-1:],
    "damaged": lambda: damaged(street_scan(100)),
    "no return": lambda: street_scan(30) * np.float32([0, 0, 0, 1, 1]),
    "empty": lambda: street_scan(30)[:0],
}


@pytest.mark.parametrize("name", SCANS)
def test_the_file_gives_ringvoxs_results_on_a_scan_of_any_size(name, joint, run):
    scan = in_centimetres(SCANS[name]())
    expected = joint[0].predict(scan, intensity_max=255, **COLUMNS)
    labels, confidence, occupancy = run(scan)
    assert labels.shape == confidence.shape == (len(scan),)
    assert (labels != expected.labels).sum() <= 0.002 * len(scan)
    assert (abs(confidence - expected.confidence) > 0.01).sum() <= 0.005 * len(scan)
    assert (occupancy != expected.predicted.dense().numpy()).sum() <= 0.002 * (occupancy > 0).sum()
    if name == "large":
        assert len(np.unique(labels)) > 3 and len(np.unique(occupancy)) > 3


@pytest.mark.parametrize(("k", "max_distance"), [(10, 2.0), (40, np.inf)])
def test_the_ring_search_is_exact_where_its_window_is_too_narrow(k, max_distance):
    class Search(torch.nn.Module):
        input_names, output_names = ("points", "ring"), ("distances", "differences")

        def forward(self, points, ring):
            return nearest_in_ring(points[:, :3], points[:, 3], ring, ring, k, max_distance)

    rng = np.random.default_rng(0)
    ring = rng.choice([0, 1, 2, 5, 9], 2000, p=[0.6, 0.33, 0.04, 0.027, 0.003])
    angle, radius = rng.uniform(-np.pi, np.pi, 2000), np.where(ring, 9, rng.uniform(0.1, 3, 2000))
    points = np.stack([radius * np.cos(angle), radius * np.sin(angle), *rng.random((2, 2000))], 1)
    points[ring == 1, 2] = 0  # a smooth ring, for which the window is enough
    points = points.astype("f4")
    session = tracing.session_of(tracing.trace(Search(), "it").SerializeToString())
    distances, differences = session.run(None, {"points": points, "ring": ring})

    squares = np.square(points[:, None] - points)
    every = squares[..., :3].sum(2)
    every[(ring[:, None] != ring) | np.eye(2000, dtype=bool) | (every > max_distance**2)] = np.inf
    nearest = every.argsort(1)[:, :k]
    np.testing.assert_allclose(distances, np.take_along_axis(every, nearest, 1), rtol=1e-4)
    expected = np.take_along_axis(squares[..., 3], nearest, 1)
    assert np.isclose(differences, expected)[np.isfinite(distances)].mean() > 0.999  # but for ties


def test_intensity_may_be_from_0_to_1_and_a_stray_point_gets_no_label(run):
    scan = in_centimetres(street_scan(60))
    labels, *_ = run(scan)
    stray = np.float32([[1e9, 0, 0, 0.5, 0]])
    assert run(np.vstack([scan / np.float32([1, 1, 1, 255, 1]), stray]))[0].tolist() == [*labels, 0]


def test_the_command_proves_an_imported_minkunet_and_keeps_an_older_file_if_it_cannot(
    ringvox, monkeypatch, capsys
):
    unet = UNetOptions(8, (8, 8), (1, 1), (8, 8), (1, 1), head_strides=(1,), trim_edges=True)
    network = small_rapid_seg(variant="unet", raw_input="round", interpolate=False, unet=unet)
    patched, _ = loading(network)
    scan = street_scan(100)
    scan[:, :4].tofile("scan.bin")
    with patched:
        ringvox("export", "unet.ckpt", "--out=unet.onnx", "--scan=scan.bin")
        printed = capsys.readouterr()
        assert f"{len(scan):,} of {len(scan):,} points (100.00%)" in printed.out
        assert "takes points and gives labels, confidence" in printed.out and not printed.err

        shutil.copy("unet.onnx", "older.onnx")
        np.full((5, 4), np.nan, "f4").tofile("nothing.bin")
        with pytest.raises(SystemExit, match="proves nothing"):
            ringvox("export", "unet.ckpt", "--out=unet.onnx", "--scan=nothing.bin")
        monkeypatch.setattr(tracing, "trace", lambda *_: onnx.load("older.onnx"))
        network.ring_segmenter.head.layers["1"].weight.data.neg_()
        with pytest.raises(SystemExit, match="nothing is written"):
            ringvox("export", "unet.ckpt", "--out=unet.onnx")
    assert Path("unet.onnx").read_bytes() == Path("older.onnx").read_bytes()


@pytest.mark.parametrize(
    ("build", "cause"),
    [
        (lambda: small_pvp(camera=CameraOptions("resnet18", weights="random")), "has cameras"),
        (lambda: small_rapid_seg(variant="unet", backbone=LitePT), "has a LitePT"),
        (lambda: small_rapid_seg(variant="pdd"), "has PDD"),
    ],
)
def test_a_network_without_an_onnx_form_is_refused_by_name(build, cause):
    network = build()
    predictor = Predictor(network, ModelSpec.of(network, Provenance()), "cpu")
    with (
        patch("ringvox.inference.export.load", return_value=predictor),
        pytest.raises(ConfigError, match=f"my.ckpt {cause}"),
    ):
        package.export("my.ckpt", "my.onnx")


def test_a_pvp_that_finds_nothing_is_exported_and_says_so(monkeypatch):
    network = small_pvp()
    patched, _ = loading(network)
    for layer in network.class_layers():
        for name, weight in layer.named_parameters():
            weight.data.zero_()
            if "bias" in name:
                weight.data[0] = 9
    free = SMALL_OCCUPANCY.grid.shape  # spares a trace, which takes half a minute
    monkeypatch.setattr(
        tracing.WholeModel, "forward", lambda _, points: (points.new_zeros(free).byte(),)
    )
    with patched:
        result = package.export("my.ckpt", "my.onnx")
    assert result.agreement == {"occupancy": (0, 0)} and "no occupied voxel" in result.notes[-1]


def test_a_failed_trace_gives_a_short_error_and_leaves_ringvox_as_it_was():
    network = small_rapid_seg(variant="unet")
    patched, predictor = loading(network)
    network.ring_segmenter.register_forward_pre_hook(lambda _, args: args[0].lag.numpy().sort())
    expected = predictor(street_scan(30))
    with patched, pytest.raises(ConfigError, match=r"^my.ckpt cannot be exported \([^\n]*$"):
        package.export("my.ckpt", "my.onnx")
    assert (predictor(street_scan(30)) == expected).all() and not Path("my.onnx").exists()


def test_a_checkpoint_is_never_the_output(checkpoint):
    with pytest.raises(ConfigError, match=r"ends in \.onnx"):
        package.export(checkpoint, checkpoint)


def message_of(scan, names=("x", "y", "z", "intensity", "ring"), height=1, order="<"):
    """Build a stand-in for a PointCloud2, with padding after each point and each row."""
    rows = np.pad(scan, [(0, 0), (0, 1)]).reshape(height, -1)
    data = np.pad(rows, [(0, 0), (0, 3)]).astype(f"{order}f4")
    return SimpleNamespace(
        fields=[
            SimpleNamespace(name=name, offset=4 * n, datatype=7) for n, name in enumerate(names)
        ],
        height=height,
        width=len(scan) // height,
        point_step=24,
        row_step=data[0].nbytes,
        is_bigendian=order == ">",
        data=data.tobytes(),
    )


def xyz_of(rows):
    return np.column_stack([rows[axis] for axis in "xyz"])


def test_the_node_applies_its_mount_and_publishes_in_the_sensors_frame(joint, run):
    level = street_scan(100)
    labels, _, occupancy = run(in_centimetres(level))
    mount = pose_of(yaw=70, pitch=8, roll=-5)
    scan = moved(np.linalg.inv(mount), level) * [1, 1, 1, 4, 1]
    scan = np.vstack([scan, np.zeros(5)])  # a missing return
    options = {"height": 1.2, "yaw": 70, "pitch": 8, "roll": -5, "intensity_max": 1020}
    results = NODE["Labeller"](joint[1].path, **options)(message_of(scan, order=">"))

    points, voxels = results["labelled_points"], results["occupied_voxels"]
    np.testing.assert_allclose(xyz_of(points), scan[:, :3], atol=1e-4)
    assert (points["label"][:-1] == labels).mean() > 0.99 and points["label"][-1] == 0
    colour = joint[0].label_spaces["seg"].colours[points["label"][0]]
    assert tuple(points["rgb"][:1].tobytes()[2::-1]) == colour

    expected = joint[0].predict(in_centimetres(level), **COLUMNS)
    grid_from_sensor = (
        np.linalg.inv(expected.input_from_grid) @ np.diag([-100, -100, 100, 1]) @ mount
    )
    centres = torch.from_numpy(moved(grid_from_sensor, xyz_of(voxels))).float()
    cells = SMALL_OCCUPANCY.grid.locate(centres).numpy()
    assert (occupancy[*cells.T] == voxels["label"]).mean() > 0.99
    assert len(voxels) == pytest.approx((occupancy > 0).sum(), rel=0.01)


def test_the_node_skips_constant_fields_and_takes_a_cloud_on_the_road(joint, run):
    scan = street_scan(100)
    labels, *_ = run(in_centimetres(scan))
    names = "x", "y", "z", "intensity", "ring", "reflectivity"  # the last is the padding
    on_road = message_of(scan + np.float32([0, 0, 1.2, 0, 0]), names)
    points = NODE["Labeller"](joint[1].path, height=0)(on_road)["labelled_points"]
    assert (points["label"] == labels).mean() > 0.99
    for scale, cause in ((16, "as intensity_max"), (0, "no intensity that varies")):
        with pytest.raises(ValueError, match=cause):
            NODE["Labeller"](joint[1].path)(message_of(scan * [1, 1, 1, scale, 1]))


def test_the_node_converts_metres_for_a_model_that_keeps_its_own_frame(joint, run):
    model = onnx.load(joint[1].path)
    next(each for each in model.metadata_props if each.key == "input_from_vehicle").value = "null"
    scan = in_centimetres(street_scan(60))
    in_metres = message_of(scan / [100, 100, 100, 1, 1])
    points = NODE["Labeller"](model.SerializeToString())(in_metres)["labelled_points"]
    assert (points["label"] == run(scan)[0]).mean() > 0.99
    with pytest.raises(ValueError, match="Give no mount"):
        NODE["Labeller"](model.SerializeToString(), height=0)


def test_the_node_finds_rings_without_a_field_or_says_that_it_cannot():
    scan = street_scan(100)
    scan = scan[scan[:, 4] >= 6]  # the beams that always return
    names = "x", "y", "z", "intensity"

    def rings(scan, height=1):
        rows = NODE["rows_of"](message_of(scan, names, height))
        return NODE["rings_of"](rows, xyz_of(rows), height)

    assert (rings(scan) == scan[:, 4] - 6).all()
    gaps = scan.copy()
    gaps[::4, :3] = np.nan
    assert (rings(gaps) == scan[:, 4] - 6)[~np.isnan(gaps[:, 0])].all()
    assert (rings(scan[::-1], height=10) == 15 - scan[::-1, 4]).all()
    with pytest.raises(ValueError, match="`ring` field"):
        rings(np.random.default_rng(0).permutation(street_scan(400)))


def test_the_manuals_ten_lines_run_the_file(joint):
    code = (TOP / "docs/export.md").read_text().split("```python")[1].split("```")[0]
    shutil.copy(joint[1].path, "model.onnx")
    scan = street_scan(60)
    scan[:, :4].tofile("scan.bin")
    exec(code, names := {})
    assert (names["ring"] == scan[:, 4]).mean() > 0.9 and len(names["labels"]) == len(scan)
