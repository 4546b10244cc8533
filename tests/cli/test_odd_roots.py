"""Roots in a benchmark's layout whose files mean something else, and files that could hang or
crash a command."""

import json
import os
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

from ringvox.datasets import NuScenesReader, SemanticKittiCompletionReader, SemanticKittiReader
from ringvox.errors import DataError

CHECKPOINT = Path(__file__).parents[1] / "released/0.1.0/seg/checkpoints/last.ckpt"


@pytest.fixture
def faults(ringvox, capsys):
    def check(root):
        with pytest.raises(SystemExit, match="fault"):
            ringvox("check", root)
        return "\n".join(re.findall("Fault: .*", capsys.readouterr().out))

    return check


@pytest.fixture
def reader(kitti_copy):
    return SemanticKittiReader(kitti_copy)


def rewrite_first_scan(reader, change):
    path = reader.drive.scan_path("08/000000")
    change(np.fromfile(path, "<f4").reshape(-1, 4)).astype("<f4").tofile(path)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda p: p * [1, 1, 1, 255], "remission from .* above 1.*Rescale it to 0-1"),
        (lambda p: p * [1, 1, 1, 1 / 255], "too dim"),
        (lambda p: p * [1, 1, 1, 0], "intensity_field none"),
        (lambda p: p * [1, 1, 1, 0] + [0, 0, 0, 1], "no remission that varies"),
        (lambda p: p * [100, 100, 100, 1], "in metres"),
        (lambda p: p + np.array([900, 0, 0, 0]), "map's frame"),
        (lambda p: np.column_stack([p, p[:, 0] * 0]), "five floats a point"),
        (lambda p: np.column_stack([p, p[:, 0] * 0])[: len(p) // 4 * 4], "five floats a point"),
        (lambda p: np.column_stack([p, np.ones_like(p)]), "eight floats a point"),
    ],
)
def test_check_and_the_screening_of_a_run_refuse_implausible_scans(
    change, cause, reader, kitti_copy, faults
):
    for sequence in kitti_copy.glob("sequences/[01][0-79]"):  # which leaves 08, for a quick check
        shutil.rmtree(sequence)
    rewrite_first_scan(reader, change)
    found = faults(kitti_copy)
    assert re.search(cause, found) and "truncated" not in found
    with pytest.raises(DataError, match=cause):
        reader.check_files("08/000000", labelled=True)
        reader.screen()


def test_validate_and_fit_refuse_an_implausible_scan(reader, kitti_copy, ringvox):
    rewrite_first_scan(reader, lambda points: points * [100, 100, 100, 1])
    Path("one.txt").write_text("08/000000")
    data = f"--data.root={kitti_copy}", "--data.val_split=one.txt"
    for command in (["validate", "--ckpt_path", CHECKPOINT], ["fit", "-c", "seg/sample"]):
        with pytest.raises(SystemExit, match="in metres"):
            ringvox(*command, *data)


def test_check_finds_eight_floats_a_point_in_an_unlabelled_scan(kitti_copy, faults):
    path = kitti_copy / "sequences/11/velodyne/000001.bin"
    x, y, z, i = np.fromfile(path, "<f4").reshape(-1, 4).T
    np.column_stack([x, y, z, x * 0 + 1, i, x * 0, x * 0, x * 0]).tofile(path)
    assert "eight floats a point" in faults(kitti_copy)


def test_nuscenes_intensity_from_0_to_1_is_a_fault_and_missing_rings_are_recovered(
    nuscenes_copy, faults
):
    reader = NuScenesReader(nuscenes_copy)
    path = reader.drive.scan_path(reader.key_frame(reader.frame_ids[0]).row)
    rows, rings = np.fromfile(path, "<f4").reshape(-1, 5), reader[0].scan.ring
    (rows * np.float32([1, 1, 1, 1 / 255, 1])).tofile(path)
    assert "Rescale it to 0-255" in faults(nuscenes_copy)
    (rows * np.float32([1, 1, 1, 1, 0])).tofile(path)  # with no rings, they are recovered
    assert len(torch.stack([reader[0].scan.ring, rings]).unique(dim=1).T) == len(rings.unique())


def test_shuffled_points_get_their_rings_back(reader):
    path, rings = reader.drive.scan_path("08/000000"), reader.scan("08/000000").ring
    order = torch.randperm(len(rings))
    np.fromfile(path, "<f4").reshape(-1, 4)[order].tofile(path)
    assert torch.equal(reader.scan("08/000000").ring, 63 - rings[order])


def test_labels_of_another_width_or_numbering_get_a_remedy_that_works(reader, kitti_copy, faults):
    path, truth = reader.truth_path("08/000000"), reader.truth("08/000000")
    reader.raw_labels("08/000000").astype("<i8").tofile(path)
    assert re.search("8 bytes a label.*Save it as uint32", faults(kitti_copy))
    truth.numpy().astype("<u4").tofile(path)
    listed = re.search(r"look like ids 0-19. Map them to the raw ids: (.*)\.", faults(kitti_copy))
    np.array(listed[1].split(", "), "<u4")[truth].tofile(path)
    assert torch.equal(reader.truth("08/000000"), truth)


def test_a_misnamed_scan_is_reported_as_left_out(reader, kitti_copy, faults, ringvox, capsys):
    path = reader.drive.scan_path(reader.frame_ids[1])
    path.rename(path.with_name(f"0{path.name}"))
    assert f"0{path.name} is left out" in faults(kitti_copy)
    ringvox("validate", "--ckpt_path", CHECKPOINT, f"--data.root={kitti_copy}", "--run_dir=run")
    assert re.search(f"Left out .*0{path.name}", capsys.readouterr().out)


@pytest.mark.parametrize("with_bin", [True, False])
def test_voxels_that_are_shifted_up_are_refused(with_bin, kitti_copy, faults):
    reader = SemanticKittiCompletionReader(kitti_copy)
    path, shape = reader.truth_path("08/000000"), (256, 256, 32)
    np.roll(np.fromfile(path, "<u2").reshape(shape), 1, 2).tofile(path)
    bits = np.unpackbits(np.fromfile(path.with_suffix(".bin"), "u1")).reshape(shape)
    np.packbits(np.roll(bits, 1, 2)).tofile(path.with_suffix(".bin"))
    if not with_bin:
        path.with_suffix(".bin").unlink()
    assert "before August 2020" in faults(kitti_copy)
    with pytest.raises(DataError, match="shifted up by one voxel"):
        reader.truth("08/000000")


def test_check_recognises_the_real_shifted_voxels_of_2019(real_data, faults):
    for folder, source in (
        ("velodyne", "semantickitti/sequences/08/velodyne"),
        ("voxels", "real-labels/semantickitti-2019/08"),
    ):
        Path("08", folder).mkdir(parents=True)
        Path("08", folder, "000000.bin").symlink_to(real_data / source / "000000.bin")
    assert "before August 2020" in faults(".")


def test_unofficial_nuscenes_scenes_are_used_through_the_split_all(nuscenes_copy, ringvox, capsys):
    whole = len(NuScenesReader(nuscenes_copy, "trainval"))
    path = nuscenes_copy / "v1.0-mini/scene.json"
    scenes = json.loads(path.read_text())
    scenes[0]["name"] = "yard"
    path.write_text(json.dumps(scenes))
    assert "`all` has them" in NuScenesReader(nuscenes_copy, "trainval").notes[0]
    path.write_text(json.dumps([scene | {"name": scene["token"]} for scene in scenes]))
    ringvox("check", nuscenes_copy)
    assert "No faults" in capsys.readouterr().out
    fit = "fit", "-c", "seg/finetune", "--init_from", CHECKPOINT, "--data=NuScenesData"
    fit += f"--data.root={nuscenes_copy}", "--trainer.max_steps=1", "--run_dir=run"
    with pytest.raises(SystemExit, match="Give `all` as the split"):
        ringvox(*fit)
    with pytest.raises(SystemExit, match="no validation scenes"):
        ringvox(*fit, "--data.train_split=all")
    ringvox(*fit, "--data.train_split=all", "--data.val_split=all")
    ringvox("predict", "--ckpt_path=run/checkpoints/last.ckpt")
    capsys.readouterr()
    ringvox("score", "nuscenes", nuscenes_copy, "run", "--json")
    scores = json.loads(capsys.readouterr().out)
    assert (scores["split"], scores["frames"]) == ("all", whole)
    assert scores["miou"] == json.loads(Path("run/metrics.json").read_text())["miou"]


ALIAS_EXPLOSION = "a0: &a0 [x]\n" + "".join(
    f"a{n + 1}: &a{n + 1} [{f'*a{n}, ' * 9}]\n" for n in range(12)
)


@pytest.mark.parametrize(
    "text", ["a: " + "[" * 5000 + "]" * 5000, "a: &a {b: *a}", ALIAS_EXPLOSION], ids=len
)
def test_endlessly_nested_options_are_refused(text, ringvox):
    Path("deep.yaml").write_text(text)
    with pytest.raises(SystemExit, match=r"deep\.yaml is nested too deeply"):
        ringvox("fit", "-c", "deep.yaml")
    with pytest.raises(SystemExit, match="is nested too deeply"):
        ringvox("fit", "-c", "seg/finetune", "--data.classes", text)


def test_report_refuses_what_it_cannot_chart(ringvox):
    def write(name, classes):
        Path(name).write_text(
            json.dumps({"benchmark": "folder", "frames": 1, "per_class": classes})
        )
        return name

    first = write("a.json", {"ground": 0.5, "car": 0.1})
    with pytest.raises(SystemExit, match="different classes, such as car"):
        ringvox("report", first, write("b.json", {"ground": 0.5, "wall": 0.2}), "--out=charts")
    Path("deep.json").write_text("[" * 100_000)
    for other in ("deep.json", write("c.json", ["ground"]), write("d.json", {"ground": "high"})):
        with pytest.raises(SystemExit, match="holds no scores"):
            ringvox("report", first, other, "--out=charts")
    ringvox(
        "report", first, write(os.fsdecode(b"\xe9.json"), {"car": 0, "ground": 1}), "--out=charts"
    )
    assert Path("charts/class_radar.png").is_file()


def test_a_root_whose_name_is_not_utf8_is_checked_and_scored_but_needs_a_link_for_a_run(
    kitti_copy, ringvox
):
    root = kitti_copy.rename(os.fsdecode(b"donn\xe9es"))
    ringvox("check", root)
    predict = "predict", "--ckpt_path", CHECKPOINT, "--run_dir=run", "--data.root"
    with pytest.raises(SystemExit, match=r"donn.xe9es is not UTF-8.*a link"):
        ringvox(*predict, root)
    Path("plain").symlink_to(root)
    ringvox(*predict, "plain")
    ringvox("score", "semantickitti", root, "run")
    assert len(list(Path("run").rglob("*.label"))) == len(SemanticKittiReader(root))
