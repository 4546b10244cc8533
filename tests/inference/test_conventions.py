"""Scans in any sensor's conventions become the scan that a model expects, or are refused."""

import subprocess
import sys

import numpy as np
import pytest
import torch

from ringvox.datasets import NuScenesReader, SemanticKittiReader
from ringvox.errors import ConfigError, DataError
from ringvox.io.clouds.arrays import as_pcd, cloud_of
from ringvox.scans.conventions import adapt_scan
from ringvox.scans.rings import recover_rings
from ringvox.sensors import Conventions


@pytest.fixture
def columns(scan):
    x, y, z = scan.xyz.double().numpy().T
    return {"x": x, "y": y, "z": z, "intensity": scan.reflectivity.numpy()}


def adapted(columns, sensor=SemanticKittiReader.sensor, **conventions):
    return adapt_scan(as_pcd("scan.pcd", "", columns), Conventions(**conventions), sensor).scan


def renamed(columns, **names):
    return {names.get(name, name): column for name, column in columns.items()}


@pytest.mark.parametrize(
    ("change", "conventions"),
    [
        (lambda c: c | {a: c[a] * 1000 for a in "xyz"}, {"units": "mm"}),
        (lambda c: c | {"y": c["y"] + 5e6}, {"origin": (0, 5e6, 0)}),
        (lambda c: c | {"z": c["z"] + 1.73}, {"height": 0}),
        (lambda c: c | {"x": -c["y"], "y": c["x"]}, {"forward": "y"}),
        (lambda c: c | {"x": -c["y"], "y": -c["z"], "z": c["x"]}, {"forward": "z", "up": "-y"}),
        (lambda c: c | {"intensity": (c["intensity"] * 255).round()}, {}),
        (lambda c: c | {"intensity": c["intensity"] * 65535}, {"intensity_max": 65535}),
        (lambda c: c | {"intensity": c["intensity"] / 255}, {"intensity_max": 1 / 255}),
        (lambda c: renamed(c, x="X", intensity="scalar_Intensity"), {}),
        (lambda c: renamed(c, intensity="reflectivity") | {"intensity": c["x"] * 99}, {}),
        (lambda c: renamed(c, intensity="power"), {"intensity_field": "power"}),
        (lambda c: c | {"reflectivity": c["x"] * 0, "ring": c["x"] * 0}, {}),
        (lambda c: c | {"line": np.arange(len(c["x"])), "channel": c["x"] > 0}, {}),
        (lambda c: c | {"column_4": np.arange(len(c["x"])) % 9}, {}),
    ],
)
def test_each_convention_gives_the_same_scan(change, conventions, columns, scan):
    result = adapted(change(columns), **conventions)
    torch.testing.assert_close(result.xyz, scan.xyz)
    torch.testing.assert_close(result.reflectivity, scan.reflectivity, atol=0.002, rtol=0)
    assert torch.equal(result.ring, scan.ring)


def test_the_scan_is_turned_into_the_frame_of_the_model_s_sensor(columns, scan):
    sensor = NuScenesReader.sensor  # y is ahead
    torch.testing.assert_close(adapted(columns, sensor).xyz, scan.xyz)
    x, y, z = scan.xyz.T
    turned = adapted(columns, sensor, forward="x", height=1.73)
    torch.testing.assert_close(turned.xyz, torch.stack([-y, x, z - 0.11], 1))


@pytest.mark.parametrize(
    ("change", "conventions", "message"),
    [
        (lambda c: c | {a: c[a] * 1000 for a in "xyz"}, {}, "--units mm"),
        (lambda c: c | {a: c[a] * 100 for a in "xyz"}, {}, "--units cm"),
        (lambda c: c, {"units": "mm"}, "only 0.0.* in mm.*--units m\\."),
        (lambda c: c, {"units": "cm"}, "--units m\\."),
        (lambda c: c | {a: c[a] * 1000 for a in "xyz"}, {"units": "cm"}, "--units mm"),
        (lambda c: c | {a: c[a] / 500 for a in "xyz"}, {}, "Save it in metres"),
        (lambda c: c | {"intensity": c["intensity"] / 255}, {}, "too dim.*--intensity_max"),
        (lambda c: c, {"intensity_max": 255}, "too dim to be on 0-255"),
        (lambda c: c | {"intensity": c["intensity"] * 255}, {"intensity_max": 1}, "above 1"),
        (
            lambda c: c | {"x": np.where(np.arange(len(c["x"])) % 10, c["x"], 1000)},
            {},
            r"a twentieth of its points 1,000 m or more .* Take out the far points",
        ),
        (lambda c: c | {"x": c["x"] + 300}, {}, "map's frame.*--origin"),
        (
            lambda c: {n: v.astype("f4") for n, v in (c | {"x": c["x"] + 5e6}).items()},
            {"origin": (5e6, 0, 0)},
            "float32",
        ),
        (lambda c: c | {"intensity": (c["intensity"] * 4095).round()}, {}, "--intensity_max"),
        (lambda c: c | {"intensity": c["intensity"] * 100}, {}, "--intensity_max"),
        (lambda c: renamed(c, intensity="power"), {}, "power.*--intensity_field"),
        (lambda c: c | {"intensity": c["x"] * 0}, {}, "no intensity that varies"),
        (lambda c: c, {"ring_field": "beam"}, "no field beam"),
        (lambda c: renamed(c, z="height"), {}, "no x, y and z"),
    ],
)
def test_an_implausible_scan_is_refused_with_the_option_that_mends_it(
    change, conventions, message, columns
):
    with pytest.raises(DataError, match=rf"scan\.pcd .*{message}"):
        adapted(change(columns), **conventions)


def test_an_array_s_fifth_column_is_the_ring_if_it_is_one(columns, scan):
    assert torch.equal(
        adapted(columns | {"column_4": 70.0 - scan.ring.numpy()}).ring, 63 - scan.ring
    )


def test_a_scan_with_one_distant_point_is_accepted(columns):
    columns["x"][5] = 1e4
    assert len(adapted(columns)) == len(columns["x"])


def test_shuffled_points_get_their_own_rings_back(scan):
    order = torch.randperm(len(scan))
    rings, _ = recover_rings(scan.xyz[order].double(), beams=32)
    assert torch.equal(rings, 63 - scan.ring[order])


def test_a_shuffled_real_scan_gets_much_the_same_labels(real_data, predictor):
    reader = SemanticKittiReader(real_data / "semantickitti")
    scan = reader.scan(reader.frame_ids[0])
    points = torch.column_stack([scan.xyz, scan.reflectivity])
    order = torch.randperm(len(scan))
    assert (predictor(points[order]) == predictor(points)[order]).float().mean() > 0.95


def test_the_predictor_takes_arrays_and_tensors(predictor, scan, expected):
    points = torch.column_stack([scan.xyz, scan.reflectivity])
    assert isinstance(predictor(points), torch.Tensor)
    assert (predictor(points.numpy() * [100, 100, 100, 1], units="cm") == expected).mean() > 0.99
    assert predictor.label_space.names[1] == "car"
    with pytest.raises(ConfigError, match=r"Give \(N, 4\)"):
        predictor(np.zeros(4))


def test_loading_imports_neither_lightning_nor_wandb(checkpoint):
    program = "import sys, ringvox; ringvox.load(sys.argv[1]);"
    program += "print({'lightning', 'wandb'} & {*sys.modules})"
    assert subprocess.check_output([sys.executable, "-c", program, checkpoint]) == b"set()\n"


def test_a_real_nuscenes_array_keeps_its_rings(real_data):
    reader = NuScenesReader(real_data / "nuscenes")
    scan = reader.scan(reader.frame_ids[0])
    rows = torch.column_stack([scan.xyz, scan.reflectivity, scan.ring]).numpy()
    result = adapt_scan(cloud_of(rows, "rows", "", None), Conventions(), reader.sensor).scan
    assert torch.equal(result.ring, scan.ring[result.source_index])
