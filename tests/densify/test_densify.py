import json
import weakref

import numpy as np
import pytest
import torch
from scipy.spatial.transform import Rotation

from ringvox.datasets import NuScenesReader, OpenOccupancyReader, SemanticKittiCompletionReader
from ringvox.datasets.nuscenes.classes import OPENOCCUPANCY_GRID
from ringvox.datasets.semantickitti import densify as semantickitti
from ringvox.datasets.semantickitti.classes import COMPLETION_GRID
from ringvox.datasets.superimposing import mark_rays
from ringvox.io.files import write_file
from ringvox.structures import FREE, NOISE, Grid

MOTORCYCLE, RAW_MOTORCYCLE, RAW_EGO = 6, 21, 31  # the generated streets have none


def agreement(root, out):
    """Compare the labels in `out` with the root's own.

    Returns the voxels a frame, the fraction that both occupy, and how many of those agree.
    """
    ours, theirs = (OpenOccupancyReader(root, occupancy_root=folder) for folder in (out, None))
    pairs = []
    for token in ours.frame_ids:
        made = ours.truth(token)
        pairs.append(torch.stack([made.labels, theirs.truth(token).dense()[made.voxels.unbind(1)]]))
    made, given = torch.cat(pairs, 1)
    same = (made == given)[given != FREE].float().mean()
    return len(made) / len(pairs), float((given != FREE).float().mean()), float(same)


def test_densified_sample_scenes_agree_with_the_sample_s_labels(
    nuscenes_root, tmp_path, ringvox, capsys
):
    ringvox("densify", nuscenes_root, "--out", tmp_path / "labels")
    assert "Wrote 20 frames" in capsys.readouterr().out
    voxels, occupied, same = agreement(nuscenes_root, tmp_path / "labels")
    assert voxels > 2000 and occupied > 0.999 and same > 0.95


def test_densified_real_frames_agree_with_their_occupancy_labels(real_data, tmp_path, ringvox):
    ringvox("densify", real_data / "nuscenes", "--out", tmp_path / "labels")
    voxels, occupied, same = agreement(real_data / "nuscenes", tmp_path / "labels")
    assert voxels > 100_000 and occupied > 0.9 and same > 0.95


def test_a_boxed_object_is_carried_and_the_ego_vehicle_dropped(nuscenes_copy, tmp_path, ringvox):
    """Each scan sees one end of a motorcycle, which drives and turns between them."""
    reader, annotations = NuScenesReader(nuscenes_copy), []
    places = {
        (5.1, 10.1, 1.1): (0, 1.0),
        (-7.1, 3.1, 1.1): (90, -1.0),
    }  # to its yaw, and the end seen
    for token, (centre, (yaw, end)) in zip(reader.frame_ids, places.items(), strict=False):
        row = reader.drive.index.key_frames[token].row
        turn, world = (
            Rotation.from_euler("z", yaw, degrees=True),
            reader.drive.index.world_from_lidar[row],
        )
        points = [[*(centre + turn.apply([end, 0, 0])), 9, 0], [0.1, 0.1, -0.3, 9, 0]]
        with (
            reader.drive.scan_path(row).open("ab") as scan,
            reader.truth_path(token).open("ab") as ids,
        ):
            scan.write(np.array(points, "<f4").tobytes())
            ids.write(bytes([RAW_MOTORCYCLE, RAW_EGO]))
        annotations.append(
            {
                "sample_token": token,
                "instance_token": "motorcycle",
                "translation": (world @ [*centre, 1])[:3].tolist(),
                "rotation": np.roll(
                    (Rotation.from_matrix(world[:3, :3]) * turn).as_quat(), 1
                ).tolist(),
                "size": [0.6, 2.2, 1.0],
            }
        )
    table = nuscenes_copy / "v1.0-mini/sample_annotation.json"

    def motorcycle_in(frame, boxes):
        table.write_text(json.dumps(boxes))
        ringvox("densify", nuscenes_copy, "--out", tmp_path / "labels", "--split=val")
        made = OpenOccupancyReader(nuscenes_copy, "val", tmp_path / "labels").truth(
            reader.frame_ids[frame]
        )
        centres = OPENOCCUPANCY_GRID.centres(made.voxels)
        assert centres.norm(dim=1).min() > 1
        return centres[made.labels == MOTORCYCLE].double().round(decimals=2).tolist()

    assert motorcycle_in(0, annotations) == [[4.1, 10.1, 1.1], [6.1, 10.1, 1.1]]
    assert motorcycle_in(1, annotations) == [[-7.1, 2.1, 1.1], [-7.1, 4.1, 1.1]]
    assert motorcycle_in(0, annotations[1:]) == [[6.1, 10.1, 1.1]]


def write_drive(root, scans):
    """Write a sequence that moves a metre a scan along x.

    Each scan has three points: a pole at x = 30.1, a person who keeps pace, and the ego vehicle.
    """
    sequence = root / "sequences/08"
    for folder in ("velodyne", "labels"):
        (sequence / folder).mkdir(parents=True)
    for number in range(scans):
        pole = [30.1 - number, 5.1, 0.1 + 0.2 * (number % 3), 0]
        np.array([pole, [10.1, -3.1, 0.1, 0], [1, 0, -0.7, 0]], "<f4").tofile(
            sequence / f"velodyne/{number:06d}.bin"
        )
        np.array([80, 254 | 7 << 16, 10], "<u4").tofile(sequence / f"labels/{number:06d}.label")
    # The camera looks along the LiDAR's x with its own z.
    (sequence / "calib.txt").write_text("P0: 1\nTr: 0 -1 0 0 0 0 -1 -0.08 1 0 0 -0.27\n")
    (sequence / "poses.txt").write_text(
        "".join(f"1 0 0 0 0 1 0 0 0 0 1 {n}\n" for n in range(scans))
    )
    return root


def test_moving_objects_come_from_the_current_scan_alone(tmp_path, ringvox):
    ringvox("densify", write_drive(tmp_path / "root", 8), "--out", tmp_path / "labels")
    reader = SemanticKittiCompletionReader(tmp_path / "root", occupancy_root=tmp_path / "labels")
    assert reader.frame_ids == ["08/000000", "08/000005"]
    truth = reader.truth("08/000005")
    real = truth.labels != NOISE
    assert truth.labels[real].tolist() == [6, 18, 18, 18]
    assert COMPLETION_GRID.centres(truth.voxels[real]).double().round(decimals=2).tolist() == [
        [10.1, -3.1, 0.1],
        *([25.1, 5.1, z] for z in (0.1, 0.3, 0.5)),
    ]
    halfway, behind = COMPLETION_GRID.locate(torch.tensor([[12.5, 2.55, 0.25], [37.6, 7.65, 0.45]]))
    assert truth.dense()[*halfway] == FREE and truth.dense()[*behind] == NOISE


def test_a_long_sequence_keeps_only_a_window_of_scans(tmp_path, monkeypatch):
    alive, most, superimpose = weakref.WeakValueDictionary(), [], semantickitti.superimpose

    def watched(grid, sources, poses):
        alive.update({id(source): source for source in sources})
        most.append(len(alive))
        return superimpose(grid, sources[:1], poses[:1])

    monkeypatch.setattr(semantickitti, "superimpose", watched)
    reader = semantickitti.SemanticKittiReader(write_drive(tmp_path, 160))
    for _ in semantickitti.densified_frames(reader, reader.frame_ids[::5]):
        pass
    assert 70 <= max(most) <= 75


def test_marked_rays_agree_with_finely_sampled_rays():
    rng, grid = np.random.default_rng(0), Grid((20, 30, 10), (0, -3, -1), 0.2)
    for sensor in ([0.0, 0, 0], [-2, 1, 0.3], [2.05, 0.5, 0.1]):
        ends = np.vstack(
            [rng.uniform(-6, 6, (200, 3)) * [1, 1, 0.3], [sensor], np.add([sensor], [9, 0, 0])]
        )
        seen, crossed = np.zeros((2, *grid.shape), bool)
        mark_rays(seen, grid, np.array(sensor), ends)
        samples = sensor + np.linspace(0, 1, 5000)[:, None, None] * (ends - sensor)
        voxels = grid.locate(torch.from_numpy(samples.reshape(-1, 3)))
        crossed[tuple(voxels[grid.contains(voxels)].numpy().T)] = True
        assert (seen & ~crossed).sum() <= 0.01 * seen.sum() and seen.sum() > 0.6 * crossed.sum()


def test_scores_on_densified_labels_are_marked(kitti_root, tmp_path, ringvox, capsys):
    ringvox("densify", kitti_root, "--out", tmp_path / "labels", "--split=val")
    reader = SemanticKittiCompletionReader(kitti_root, occupancy_root=tmp_path / "labels")
    write_file(tmp_path / reader.prediction_path("08/000000"), bytes(2 * COMPLETION_GRID.size))
    score = ("score", "semantickitti-completion", kitti_root, tmp_path)
    for extra, marked in (([], False), (["--occupancy_root", tmp_path / "labels"], True)):
        ringvox(*score, *extra)
        assert ("NOT THE BENCHMARK'S" in capsys.readouterr().out) == marked
        ringvox(*score, *extra, "--json")
        assert json.loads(capsys.readouterr().out)["densified"] == marked


def test_a_benchmark_s_labels_are_never_replaced(nuscenes_copy, kitti_copy, ringvox):
    for root, out in (
        (nuscenes_copy, nuscenes_copy.parent / "nuScenes-Occupancy"),
        (kitti_copy,) * 2,
        (kitti_copy.parent,) * 2,
    ):
        before = {path: path.stat().st_mtime_ns for path in out.rglob("*")}
        with pytest.raises(SystemExit, match="files that densify did not write"):
            ringvox("densify", root, "--out", out)
        assert {path: path.stat().st_mtime_ns for path in out.rglob("*")} == before


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("poses.txt", "1 0 0 0 0 1 0 0 0 0 1 0\n", "ends before the pose of scan 2"),
        ("poses.txt", "1 0 0 0 0 1\n", "lacks lines of 12 numbers"),
        ("calib.txt", "P0: 1\n", "lacks a line of `Tr:`"),
    ],
)
def test_bad_poses_are_named_and_nothing_is_written(name, text, message, tmp_path, ringvox):
    (write_drive(tmp_path / "root", 3) / "sequences/08" / name).write_text(text)
    with pytest.raises(SystemExit, match=f"{name} .*{message}"):
        ringvox("densify", tmp_path / "root", "--out", tmp_path / "labels")
    assert not (tmp_path / "labels").exists()
