"""Tests of the RAPiD descriptor: its agreement with brute force, and its invariances."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.spatial.transform import Rotation

from ringvox import devices, rapid
from ringvox.datasets import NuScenesReader, SemanticKittiReader
from ringvox.errors import ConfigError
from ringvox.models.rapid_seg.descriptor import Descriptor
from ringvox.neighbours import kd_tree, torch_search
from ringvox.sparse import use_backend


def brute_force(xyz, reflectivity, region, k=(10, 7, 5), cut=2.0):
    """Compute the RAPiD rows point by point, straight from the definition."""
    xyz, reflectivity = xyz.astype(float), reflectivity.astype(float)
    found = []
    for j, point in enumerate(xyz):
        others = np.flatnonzero((region == region[j]) & (np.arange(len(xyz)) != j))
        distances = np.linalg.norm(xyz[others] - point, axis=1)
        contrasts = abs(reflectivity[others] - reflectivity[j])
        count = k[int(np.linalg.norm(point) >= 20) + int(np.linalg.norm(point) >= 35)]
        nearest = np.lexsort([contrasts, distances])[:count]
        nearest = nearest[distances[nearest] < cut]
        found.append((count, distances[nearest], contrasts[nearest]))
    inliers = np.concatenate([distances for _, distances, _ in found])
    slope = np.ptp(inliers) / np.ptp(reflectivity) if len(inliers) and np.ptp(reflectivity) else 0
    rows = []
    for count, distances, contrasts in found:
        row = sorted(np.minimum(np.hypot(distances, slope * contrasts), cut))
        row += [cut] * (count - len(row))
        rows.append(row + row[-1:] * (max(k) - count))
    return np.array(rows)


@st.composite
def clouds(draw):
    """Draw a scan with a cluster in each range band and some duplicate points, in 1-4 regions."""
    rng = np.random.default_rng(draw(st.integers(0, 2**32)))
    count = draw(st.integers(1, 250))
    centres = np.array([[0, 0, 0], [-9, 0, 0], [0, 20, 0], [30, -18, 1], [60, 5, 0]])
    xyz = centres[rng.integers(5, size=count)] + rng.normal(0, draw(st.floats(0.05, 2)), (count, 3))
    xyz[rng.integers(count, size=count // 8)] = xyz[0]
    return (
        xyz,
        rng.integers(100, size=count) / 100,
        rng.integers(draw(st.integers(1, 4)), size=count),
    )


@pytest.mark.parametrize("host_devices", [{"cpu"}, set()], ids=["k-d tree", "torch search"])
@given(clouds(), st.sampled_from([2.0, None]))
def test_rapid_rows_equal_brute_force(host_devices, cloud, cut):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(devices, "HOST_DEVICES", host_devices)
        # Small limits, so that these small clouds take every branch.
        patch.setattr(kd_tree, "_LARGE_REGION", 60)
        patch.setattr(torch_search, "_RUN_LENGTH", 16)
        patch.setattr(torch_search, "_RUN_PAIRS_AT_ONCE", 7)
        patch.setattr(torch_search, "_BOX_PAIRS_AT_ONCE", 40)
        actual = rapid(*cloud, max_distance=cut)
    np.testing.assert_allclose(actual, brute_force(*cloud, cut=cut or np.inf), atol=1e-5)


@given(clouds(), st.sampled_from([2.0, None]))
@settings(max_examples=25 if torch.cuda.is_available() else 4)
def test_the_triton_search_equals_brute_force(cloud, cut):
    fused = pytest.importorskip("ringvox.sparse.backends.triton_backend.neighbours")
    use_backend("triton")
    cloud = cloud if torch.cuda.is_available() else [column[:100] for column in cloud]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(devices, "HOST_DEVICES", set())
        patch.setattr(fused, "_BOXES", 2)
        where = "cuda" if torch.cuda.is_available() else "cpu"
        actual = rapid(*(torch.tensor(column, device=where) for column in cloud), max_distance=cut)
    np.testing.assert_allclose(actual.cpu(), brute_force(*cloud, cut=cut or np.inf), atol=1e-5)


@pytest.mark.parametrize("normalisation", ["log", "scan_max"])
def test_a_scan_has_the_same_rows_alone_and_in_a_batch(normalisation, device):
    sizes = [900, 0, 40, 500]
    descriptor = Descriptor(normalisation=normalisation)
    scans = [
        (torch.randn(n, 3) * n / 300, torch.rand(n) * n, torch.randint(3, (n,))) for n in sizes
    ]
    joined = [
        *map(torch.cat, zip(*scans, strict=True)),
        torch.repeat_interleave(torch.tensor(sizes)),
    ]
    actual = descriptor.rows(*(column.to(device) for column in joined), len(sizes))
    expected = [descriptor.rows(*(column.to(device) for column in scan)) for scan in scans]
    torch.testing.assert_close(actual, torch.cat(expected))


@given(clouds(), st.integers(0, 1000), st.sampled_from([1, -1]))
def test_rows_are_unchanged_by_rotation_and_reflection(cloud, seed, handedness):
    xyz, *rest = cloud
    turned = handedness * Rotation.random(random_state=seed).apply(xyz)
    np.testing.assert_allclose(rapid(turned, *rest), rapid(*cloud), atol=1e-5)


@given(clouds(), st.tuples(*[st.floats(-500, 500)] * 3))
def test_rows_with_one_k_are_unchanged_by_translation(cloud, shift):
    xyz, *rest = cloud
    np.testing.assert_allclose(rapid(xyz + shift, *rest, k=6), rapid(*cloud, k=6), atol=1e-5)


@given(clouds(), st.booleans())
def test_rows_follow_their_points_when_shuffled(cloud, on_lattice):
    if on_lattice:  # where distances tie
        cloud = (np.round(cloud[0] * 2) / 2, *cloud[1:])
    order = np.random.default_rng(0).permutation(len(cloud[0]))
    shuffled = [column[order] for column in cloud]
    np.testing.assert_array_equal(rapid(*shuffled), rapid(*cloud)[order])
    assert rapid(*shuffled, sort_rows=True).tolist() == sorted(rapid(*cloud).tolist())


def test_rapid_matches_a_worked_example_for_arrays_and_tensors(device):
    # Neighbour distances span 0.3 to 0.4, so g has slope 0.1 over reflectivities 0 to 1.
    cloud = np.array([[5, 0, 0], [5, 0.3, 0], [5, 0.7, 0]]), np.array([0, 0, 1.0]), np.zeros(3)
    expected = [[0.3], [0.3], [np.hypot(0.4, 0.1)]]
    np.testing.assert_allclose(rapid(*cloud, k=1), expected, rtol=1e-6)
    np.testing.assert_allclose(rapid(*cloud, k=1, geometry=False), [[0], [0], [0.1]], rtol=1e-6)
    rows = rapid(*(torch.tensor(column, device=device) for column in cloud), k=1)
    assert rows.device.type == device
    np.testing.assert_allclose(rows.cpu(), expected, rtol=1e-6)


def test_a_stray_point_leaves_the_other_rows_alone():
    xyz = np.random.default_rng(0).normal(size=(200, 3))
    reflectivity = np.linspace(0, 1, 200)
    with_stray = rapid(np.vstack([xyz, [1e4, 0, 0]]), np.append(reflectivity, 0.5), np.zeros(201))
    np.testing.assert_array_equal(with_stray[:-1], rapid(xyz, reflectivity, np.zeros(200)))


def test_one_region_of_100_000_points_on_a_line_has_exact_rows():
    line = np.column_stack([np.zeros((100_000, 2)), np.arange(100_000) * 0.01])
    rows = rapid(line, np.zeros(len(line)), np.zeros(len(line)), k=4)
    np.testing.assert_allclose(rows[2:-2], [[0.01, 0.01, 0.02, 0.02]] * 99_996, atol=1e-6)


def test_scan_max_normalisation_replaces_large_entries():
    xyz = torch.tensor([[1.0, 0, 0], [1, 1, 0], [1, 10, 0]])
    rows = Descriptor((2, 2, 2), normalisation="scan_max").rows(xyz, torch.zeros(3), torch.zeros(3))
    torch.testing.assert_close(rows[0], torch.tensor([0.1, 0.1]))


def test_rapid_refuses_wrong_shapes_and_nan():
    with pytest.raises(ConfigError, match=r"xyz \(N, 3\)"):
        rapid(np.zeros((3, 4)), np.zeros(3), np.zeros(3))
    with pytest.raises(ConfigError, match="finite"):
        rapid(np.full((1, 3), np.nan), np.zeros(1), np.zeros(1))


@pytest.mark.parametrize(
    ("reader", "folder"), [(SemanticKittiReader, "semantickitti"), (NuScenesReader, "nuscenes")]
)
def test_rows_of_real_scans_equal_brute_force_and_spread_over_the_unit_range(
    real_data, reader, folder
):
    reader = reader(real_data / folder)
    scan = reader.scan(reader.frame_ids[0])
    assert len(scan.ring.unique()) == reader.sensor.beams
    part = scan.select((scan.ring == 1) | (scan.ring == 25))
    cloud = [column.numpy() for column in (part.xyz, part.reflectivity, part.ring)]
    np.testing.assert_allclose(rapid(*cloud), brute_force(*cloud), atol=1e-5)
    rows = Descriptor().rows(scan.xyz, scan.reflectivity, scan.ring)
    assert 0.2 < rows.median() < 0.8
    assert rows.std() > 0.1
