import numpy as np
import pytest
import torch
from PIL import Image

from ringvox.datasets import NuScenesReader, OpenOccupancyReader
from ringvox.datasets.nuscenes.classes import OPENOCCUPANCY
from ringvox.errors import ConfigError, DataError
from ringvox.io.voxels import read_occupancy, write_occupancy
from ringvox.structures import NOISE


@pytest.fixture
def read(tmp_path):
    def save_and_read(rows):
        np.save(tmp_path / "frame.npy", rows)
        return read_occupancy(tmp_path / "frame.npy", "Remedy.", OPENOCCUPANCY)

    return save_and_read


@pytest.mark.parametrize("dtype", [np.int16, np.uint16, np.int64, np.float32, ">f8"])
@pytest.mark.parametrize("row", [[30, 100, 400, 4], [30, 100, 400, 9, 8, 7, 4]])
def test_an_off_centre_voxel_lands_on_its_point(read, row, dtype):
    occupancy = read(np.array([row], dtype))
    centre = occupancy.grid.centres(occupancy.voxels)
    torch.testing.assert_close(centre, torch.tensor([[28.9, -31.1, 1.1]]))
    assert occupancy.labels.tolist() == [4]


def test_repeated_voxels_take_the_commonest_class_then_the_lowest_and_noise_last(read):
    votes = [[5, 5, 2], [7, 3], [0, 9], [0, 0, 9], [0]]
    rows = [[0, 0, x, label] for x, labels in enumerate(votes) for label in labels]
    assert read(np.array(rows)).labels.tolist() == [5, 3, 9, NOISE, NOISE]


@pytest.mark.parametrize("shape", [(0,), (0, 4), (0, 7)])
def test_a_label_file_without_rows_is_all_free(read, shape):
    assert not read(np.zeros(shape)).dense().any()


def test_written_occupancy_has_the_layout_of_the_label_files(read, tmp_path):
    rows = np.array([[1, 2, 3, 0], [39, 0, 511, 16]])
    write_occupancy(tmp_path / "out.npy", read(rows))
    np.testing.assert_array_equal(np.load(tmp_path / "out.npy"), rows)


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([[150, 20, 3, 4]], "SurroundOcc"),
        ([[1, 2, 3, 17]], "classes up to 16"),
        ([1, 2, 3, 4], "not 4 or 7 columns"),
        ([None], "not a .npy file of numbers"),
    ],
)
def test_label_files_in_other_layouts_are_refused(read, rows, message):
    with pytest.raises(DataError, match=f"frame.npy.*{message}"):
        read(np.array(rows))


def test_labels_are_found_under_the_archives_name_or_where_named(nuscenes_copy, tmp_path):
    token = NuScenesReader(nuscenes_copy).frame_ids[0]
    expected = OpenOccupancyReader(nuscenes_copy).truth(token).voxels
    folder = nuscenes_copy.parent / "nuScenes-Occupancy"
    folder = folder.rename(f"{folder}-v0.1")
    assert torch.equal(OpenOccupancyReader(nuscenes_copy).truth(token).voxels, expected)
    folder = folder.rename(tmp_path / "elsewhere")
    with pytest.raises(DataError, match=r"npy is missing.*occupancy_root"):
        OpenOccupancyReader(nuscenes_copy).truth(token)
    reader = OpenOccupancyReader(nuscenes_copy, occupancy_root=folder)
    assert torch.equal(reader.truth(token).voxels, expected)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda path: path.unlink(), r"is missing.*--data\.cameras"),
        (lambda path: path.write_bytes(path.read_bytes()[:900]), "is damaged"),
        (lambda path: Image.new("RGB", (80, 45)).save(path), "is 80 x 45, but its calibration"),
    ],
)
def test_a_bad_image_is_named_unless_its_camera_is_off(spoil, message, nuscenes_copy):
    for path in nuscenes_copy.glob("samples/CAM_BACK/*"):
        spoil(path)
    both, one = (
        OpenOccupancyReader(nuscenes_copy, cameras=names, image_size=(64, 128))
        for names in (["CAM_BACK", "CAM_FRONT"], ["CAM_FRONT"])
    )
    with pytest.raises(DataError, match=rf"CAM_BACK__\d+\.jpg {message}"):
        both.frame(both.frame_ids[0])
    assert one.frame(one.frame_ids[0]).cameras.images.shape == (1, 3, 64, 128)


def test_a_mistyped_camera_or_size_is_refused(nuscenes_root):
    with pytest.raises(ConfigError, match="no camera FRONT"):
        OpenOccupancyReader(nuscenes_root, cameras=["FRONT"])
    with pytest.raises(ConfigError, match="multiples of 32"):
        OpenOccupancyReader(nuscenes_root, image_size=(900, 1600))


@pytest.mark.parametrize("source", ["nuscenes_root", "real_data"])
def test_labelled_points_lie_in_voxels_of_their_class(source, request):
    root = request.getfixturevalue(source)  # the real folder holds nuscenes/
    token = NuScenesReader(root).frame_ids[-1]
    scan, truth = NuScenesReader(root).frame(token).scan, OpenOccupancyReader(root).truth(token)
    voxels = truth.grid.locate(scan.xyz)
    kept = truth.grid.contains(voxels) & (scan.labels > 0)
    assert (truth.dense()[voxels[kept].unbind(1)] == scan.labels[kept]).float().mean() > 0.9
