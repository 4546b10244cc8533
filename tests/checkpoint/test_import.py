"""Importing other toolboxes' checkpoints, checked against the outputs of their own code."""

import json
import os
import warnings
from argparse import Namespace
from collections import defaultdict, deque
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from published_files import FOLDER, points, save, state_dict

import ringvox as package
from ringvox.checkpoint.file import read_checkpoint
from ringvox.datasets import NuScenesReader, SemanticKittiReader
from ringvox.structures import Batch, Frame, Scan
from ringvox.training import SegmentationTask
from ringvox.training.run.run import Run

LAYOUTS = ["torchsparse", "torchsparse_v2", "spconv", "openpcseg", "litept"]


def frame(rows):
    rows = torch.from_numpy(rows)
    return Frame("", Scan.from_sensor(rows[:, :3], rows[:, 3], torch.zeros(len(rows)).long()))


@pytest.mark.parametrize("layout", LAYOUTS)
def test_an_imported_network_gives_the_toolbox_s_logits_in_any_batch(layout, imported, device):
    network = package.load(imported(layout), device).network
    clouds = [points()[:700] * 2, points()[:0], points(), points()[:1]]
    with torch.no_grad():
        logits = network(Batch.collate([*map(frame, clouds)]).to(device))[700:-1].cpu()
    expected = np.load(FOLDER / f"{layout}.npz")["logits"]
    np.testing.assert_allclose(logits[::20], expected, atol=1e-3)


class Hostile:
    """An object that creates the folder `ran` if its pickle is ever run."""

    def __reduce__(self):
        return os.mkdir, ("ran",)


def test_pickled_objects_are_skipped_and_never_run(ringvox, imported, capsys):
    hub = {"log": defaultdict(list, a=[np.arange(3)]), "set": {1}, "queue": deque([Namespace(b=2)])}
    meta = {"cfg": "voxel_layer=dict(voxel_size=[\n    0.1,\n    0.1])", "hook": Hostile()}
    ringvox("import", save("spconv", "a.pth", message_hub=hub, meta=meta), "--out=a.ckpt")
    assert not Path("ran").exists() and "0.1 m, from its config" in capsys.readouterr().out
    ringvox("import", "a.pth", "--out=b.ckpt", "--voxel_size=0.05")
    assert package.load("a.ckpt").network.voxel_size == 0.1
    assert np.array_equal(
        *(package.load(each)(points()) for each in ("b.ckpt", imported("spconv")))
    )


@pytest.mark.parametrize(
    ("layout", "change", "message"),
    [
        (
            "torchsparse",
            {"backbone.point_transforms.0.weight": torch.ones(2)},
            "has backbone.point_",
        ),
        ("torchsparse", {"backbone.encoder.1.2.net.3.kernel": None}, "is missing where"),
        ("spconv", {"decode_head.conv_seg.bias": torch.full((19,), np.nan)}, "NaN or infinite"),
        ("spconv", {"decode_head.conv_seg.bias": None}, "lacks some"),
        ("spconv", {"backbone.conv_input.0.0.weight": torch.ones(4, 3, 3, 3, 5)}, r"\(27, 5, 4\)"),
        ("openpcseg", {"classifier.0.bias": torch.ones(23)}, "has 22 classes"),
        ("litept", {"backbone.enc.enc1.block0.attn.rpe": torch.ones(3)}, "where that has none"),
        (
            "litept",
            {"backbone.embedding.stem.conv.weight": None},
            "not a network that ringvox knows",
        ),
    ],
)
def test_a_checkpoint_with_extra_missing_or_misshapen_tensors_is_refused(
    layout, change, message, ringvox
):
    tensors = {name: w for name, w in (state_dict(layout) | change).items() if w is not None}
    torch.save({"state_dict": tensors}, "a.pth")
    with pytest.raises(SystemExit, match=rf"a\.pth .*{message}"):
        ringvox("import", "a.pth", "--out=a.ckpt")
    assert not Path("a.ckpt").exists()


def test_import_refuses_other_kinds_of_file_and_an_existing_output(ringvox, imported, monkeypatch):
    Path("cut.pth").write_bytes(Path(save("spconv", "a.pth")).read_bytes()[:-99])
    torch.save([1], "list.pth")
    with warnings.catch_warnings(action="ignore"):
        torch.jit.trace(torch.nn.ReLU(), torch.ones(1)).save("script.pth")
    monkeypatch.setattr(torch.jit, "load", lambda *_, **__: Path("ran").mkdir())
    for name in ("cut.pth", "list.pth", "script.pth"):
        with pytest.raises(SystemExit, match=name):
            ringvox("import", name, "--out=a.ckpt")
    assert not Path("ran").exists()
    with pytest.raises(SystemExit, match="already exists"):
        ringvox("import", "a.pth", "--out=a.pth")
    with pytest.raises(SystemExit, match="is a ringvox checkpoint"):
        ringvox("import", imported("spconv"), "--out=a.ckpt")
    with pytest.raises(SystemExit, match="ringvox import"):
        ringvox("validate", "--ckpt_path=a.pth")


def test_bfloat16_does_not_round_the_coordinates(imported):
    network = package.load(imported("torchsparse"), "cpu").network
    stems = []
    network.ring_segmenter.backbone.stem[0][0].register_forward_hook(lambda *a: stems.append(a[2]))
    for half in (False, True):
        with torch.autocast("cpu", torch.bfloat16, enabled=half):
            network(Batch.collate([frame(points())]))
    assert torch.equal(stems[0].features, stems[1].features)


def test_an_imported_checkpoint_validates_predicts_and_loads_in_lightning(
    imported, ringvox, nuscenes_root, capsys
):
    checkpoint = imported("litept")
    reader = NuScenesReader(nuscenes_root)
    for command in ("validate", "predict"):
        ringvox(
            command, "--ckpt_path", checkpoint, "--data.root", nuscenes_root, "--run_dir", command
        )
    ringvox("submit", "nuscenes", nuscenes_root, "predict", "--split=val", "--out=a.zip")
    capsys.readouterr()
    ringvox("score", "nuscenes", nuscenes_root, "predict", "--json")
    scores = json.loads(Path("validate/metrics.json").read_text())
    assert json.loads(capsys.readouterr().out)["miou"] == scores["miou"]
    network = SegmentationTask.load_from_checkpoint(checkpoint).network.eval()
    saved = reader.read_prediction(Path("predict/predictions"), reader.frame_ids[0])
    assert torch.equal(network(Batch.collate([reader[0]])).argmax(1) + 1, saved)


@pytest.mark.parametrize(
    ("layout", "recipe"),
    [
        ("torchsparse_v2", "semantickitti-warm"),
        ("spconv", "semantickitti"),
        ("litept", "nuscenes-warm"),
        ("litept", "nuscenes-litept"),
    ],
)
def test_a_warm_start_keeps_the_imported_logits_and_trains_every_new_weight(
    layout, recipe, imported, ringvox, kitti_root, nuscenes_root, monkeypatch
):
    started = []
    kitti = "kitti" in recipe
    monkeypatch.setattr(Run, "execute", lambda run: started.append(run.task.network))
    root = kitti_root if kitti else nuscenes_root
    source = imported(layout)
    ringvox("fit", "-c", f"seg/{recipe}", "--init_from", source, "--data.root", root)
    (network,) = started
    scan = (SemanticKittiReader if kitti else NuScenesReader)(root)[0].scan
    scan = scan.select(scan.ring % 3 == 0)  # fewer points are quicker
    beside = replace(scan, xyz=scan.xyz + 0.01, reflectivity=1 - scan.reflectivity)
    batch = Batch.collate([Frame("", Scan.merge([scan, beside]))])  # so that voxels have two points
    expected = package.load(source, "cpu").network(batch)
    assert list(network.stages) == ["autoencoder", "ring", "class"]
    for stage in network.stages:
        network.stage = stage
        torch.testing.assert_close(network.eval()(batch), expected, atol=1e-4, rtol=1e-4)

    optimiser = torch.optim.Adam(network.parameters(), 1e-3)
    trained = set()
    for stage in network.stages:
        network.train().begin_stage(stage)
        for _ in range(3):
            optimiser.zero_grad()
            sum(network.losses(batch).values()).backward()
            weights = network.named_parameters()
            trained |= {name for name, w in weights if w.grad is not None and w.grad.any()}
            optimiser.step()
    new = {
        name for name, _ in network.named_parameters() if "segmenter.backbone.blocks" not in name
    }
    assert new <= trained


def test_an_imported_network_is_fine_tuned_on_new_classes_with_or_without_rapid(imported, ringvox):
    for split in ("train", "val"):
        Path(split).mkdir()
        points().tofile(f"{split}/a.bin")
        (1 + (points()[:, 2] > -1)).astype("<u4").tofile(f"{split}/a.label")
    fit = "fit", "-c", "seg/finetune", "--init_from", imported("openpcseg"), "--data.root=."
    for variant in ("unet", "class"):
        options = "--data.classes=[low, high]", f"--model.network.variant={variant}"
        ringvox(*fit, *options, "--trainer.max_steps=2", f"--run_dir={variant}")
        saved = read_checkpoint(f"{variant}/checkpoints/last.ckpt")
        assert not saved.imported and any("encoders" in n for n in saved.weights) == (
            variant == "class"
        )
        assert set(package.load(saved.path)(points())) <= {1, 2}


# As mmdetection3d's SemanticKITTI config spells them.
TOOLBOX_S_NAMES = [
    {"other-vehicle": "bus", "trunk": "trunck", "terrain": "terrian"}.get(name, name)
    for name in SemanticKittiReader.label_space.names[1:]
]
OWN_NAMES = [f"thing ({number})" for number in range(19)]


def prefixed(prefix):
    return {prefix + name: weight for name, weight in state_dict("spconv").items()}


@pytest.mark.parametrize("zipped", [True, False], ids=["zip", "legacy"])
@pytest.mark.parametrize(
    "wrap",
    [
        lambda: {"model": prefixed("")},
        lambda: {"model": {"state_dict": prefixed("module.")}, "rng": torch.get_rng_state()},
        lambda: {"model_state_dict": prefixed("module._orig_mod."), "mask": torch.ones(3) > 0},
        lambda: prefixed("_orig_mod.module."),
        lambda: {n.replace("backbone.", "backbone._orig_mod."): w for n, w in prefixed("").items()},
        lambda: {n: w for n, w in prefixed("").items() if "num_batches" not in n},
        lambda: {"state_dict": prefixed(""), "hub": [Hostile(), np.arange(3), torch.ones(0)]},
    ],
)
def test_every_usual_wrapping_of_the_state_dict_gives_the_same_weights(
    wrap, zipped, ringvox, imported
):
    torch.save(wrap(), "a.pth", _use_new_zipfile_serialization=zipped)
    ringvox("import", "a.pth", "--out=a.ckpt")
    ours, plain = (read_checkpoint(each).weights for each in ("a.ckpt", imported("spconv")))
    assert all(torch.equal(ours[name], plain[name]) for name in plain if "num_batches" not in name)
    assert not Path("ran").exists()


@pytest.mark.parametrize("length", [-4, 3000, 40])
def test_a_legacy_file_that_is_cut_short_is_refused(length, ringvox):
    torch.save(state_dict("spconv"), "a.pth", _use_new_zipfile_serialization=False)
    Path("a.pth").write_bytes(Path("a.pth").read_bytes()[:length])
    with pytest.raises(SystemExit, match=r"a\.pth is not a whole checkpoint"):
        ringvox("import", "a.pth", "--out=a.ckpt")


@pytest.mark.parametrize(
    "config",
    [
        "voxel_layer=dict(voxel_size=(0.1, 0.1, 0.1))",
        "voxel_layer=dict(\n  voxel_size=(\n    0.1,\n    0.1,\n    0.1,\n  ))",
        "voxel_layer=dict(voxel_size=[1e-1, 1e-1, .1])",
        "# voxel_size = 0.2\nvoxel_size = 0.1\n",
        "voxel_size = [0.05, 0.05, 0.05]\nmodel = dict(voxel_layer=dict(voxel_size=[0.1, 0.1]))",
        {"model": {"voxel_layer": {"voxel_size": (0.1, 0.1, 0.1)}}},
    ],
)
def test_the_voxel_size_is_read_from_the_stored_config(config, ringvox):
    ringvox("import", save("spconv", "a.pth", meta={"cfg": config}), "--out=a.ckpt")
    assert package.load("a.ckpt").network.voxel_size == 0.1


@pytest.mark.parametrize(
    ("meta", "own"),
    [
        ({"dataset_meta": {"classes": tuple(TOOLBOX_S_NAMES)}}, False),
        ({"CLASSES": ["unlabeled", *TOOLBOX_S_NAMES]}, False),
        ({"cfg": f"class_names = {TOOLBOX_S_NAMES}\nnum_classes=19"}, False),
        ({"dataset_meta": {"classes": OWN_NAMES}, "cfg": f"class_names = {TOOLBOX_S_NAMES}"}, True),
        ({"cfg": f"metainfo = dict(classes={tuple(OWN_NAMES)})"}, True),
    ],
)
def test_the_classes_are_read_from_the_stored_metadata(meta, own, ringvox):
    ringvox("import", save("spconv", "a.pth", meta=meta), "--out=a.ckpt")
    space = package.load("a.ckpt").label_space
    assert list(space.names[1:]) == OWN_NAMES if own else space == SemanticKittiReader.label_space
    ringvox("import", "a.pth", "--out=b.ckpt", "--benchmark_classes")
    assert package.load("b.ckpt").label_space == SemanticKittiReader.label_space


def test_a_network_with_another_number_of_classes_needs_their_names(ringvox):
    tensors = {n: w[:3] if "conv_seg" in n else w for n, w in state_dict("spconv").items()}
    for names, message in ((None, "has 3 classes"), (OWN_NAMES, "names 19 classes")):
        torch.save({"state_dict": tensors, "meta": {"CLASSES": names}}, "a.pth")
        with pytest.raises(SystemExit, match=message):
            ringvox("import", "a.pth", "--out=a.ckpt")
    torch.save({"state_dict": tensors, "meta": {"dataset_meta": {"classes": [*"abc"]}}}, "a.pth")
    ringvox("import", "a.pth", "--out=a.ckpt")
    assert set(package.load("a.ckpt")(points())) <= {1, 2, 3}
