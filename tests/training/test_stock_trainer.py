"""Lightning's own habits, without the command line."""

import json
from dataclasses import replace
from functools import partial
from pathlib import Path

import lightning as L
import pytest
import torch
from helpers import SMALL_OCCUPANCY, Pointwise, occupancy_frame, small_pvp, small_rapid_seg
from lightning.pytorch.callbacks import EMAWeightAveraging, LambdaCallback, ModelCheckpoint
from lightning.pytorch.tuner import Tuner
from torch import nn
from torch.optim.lr_scheduler import OneCycleLR, ReduceLROnPlateau, StepLR
from torch.utils.data import DataLoader

import ringvox as package
from ringvox.datasets import OpenOccupancyReader
from ringvox.datasets.label_spaces import own_classes
from ringvox.errors import ConfigError, DataError
from ringvox.models import PVP, Network, RapidSeg
from ringvox.models.backbones.unet import UNetOptions
from ringvox.sensors import Inputs
from ringvox.structures import Batch
from ringvox.training import (
    NuScenesData,
    OccupancyTask,
    Optimiser,
    ParameterGroup,
    SegmentationTask,
    SemanticKittiData,
    Task,
)


@pytest.fixture(autouse=True)
def _away_from_the_checkout(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def data(kitti_root):
    return SemanticKittiData(root=kitti_root, batch_size=1, epoch_size=4)


def trainer_of(**options):
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    return L.Trainer(**{"accelerator": "cpu", "num_sanity_val_steps": 0} | quiet | options)


def fitted(task, *data, **options):
    trainer = trainer_of(**options)
    trainer.fit(task, *data)
    trainer.save_checkpoint("model.ckpt")
    return trainer


def loader_of(frames):
    return DataLoader(frames, collate_fn=Batch.collate)


def points_of(scan):
    return torch.column_stack([scan.xyz, scan.reflectivity])


def test_a_trainer_s_checkpoint_opens_in_every_way(data, ringvox):
    task = SegmentationTask(small_rapid_seg(variant="ring"), Optimiser(warmup=0.3), tta=1)
    trainer = fitted(task, data, max_epochs=2)
    miou, (first, *_) = float(trainer.callback_metrics["val/miou"]), trainer.predict(task, data)

    loaded = SegmentationTask.load_from_checkpoint("model.ckpt")
    assert (loaded.optimiser, loaded.network.variant) == (task.optimiser, "ring")
    assert trainer_of().validate(loaded, data)[0]["val/miou"] == miou > 0
    assert SegmentationTask.load_from_checkpoint("model.ckpt", map_location="cpu", tta=2).tta == 2
    labels = package.load("model.ckpt")(points_of(data.reader("predict")[0].scan))
    assert (labels == first["seg"][0]).float().mean() > 0.999
    ringvox("validate", "--ckpt_path=model.ckpt", "--run_dir=scored")
    assert json.loads(Path("scored/metrics.json").read_text())["miou"] == pytest.approx(miou)
    with pytest.raises(SystemExit, match=r"not trained by `ringvox fit`.*--init_from"):
        ringvox("fit", "-c", "seg/sample", "--ckpt_path=model.ckpt")
    with pytest.raises(DataError, match="for the task 'seg', not 'occ'"):
        OccupancyTask.load_from_checkpoint("model.ckpt")


def test_plain_loaders_tell_the_checkpoint_of_their_sensor_and_inputs(nuscenes_root, ringvox):
    reader = OpenOccupancyReader(nuscenes_root, sweeps=1, min_distance=2.0)
    task = OccupancyTask(small_pvp(reader.label_space.grid, trained_blocks=0.02, split_threshold=1))
    trainer = fitted(task, loader_of([reader[0]]), loader_of([reader[1]]), max_steps=1)
    spec = package.load("model.ckpt").spec
    assert (spec.sensor, spec.inputs) == (reader.sensor, Inputs(sweeps=1, min_distance=2.0))
    assert (
        trainer.predict(task, loader_of([reader[1]]))[0]["occ"][0].grid
        == spec.label_spaces["occ"].grid
    )
    ringvox(
        "test",
        "--ckpt_path=model.ckpt",
        f"--data.root={nuscenes_root}",
        "--run_dir=scored",
        "--trainer.limit_test_batches=1",
    )
    assert json.loads(Path("scored/metrics.json").read_text())["inputs"] == "1 sweeps, 0 cameras"


def test_frames_of_no_reader_are_labelled_as_they_are_and_never_moved_by_a_guess():
    frame = occupancy_frame(400)
    task = SegmentationTask(small_rapid_seg(variant="unet"))
    fitted(task, loader_of([frame]), max_steps=2)
    predictor, points = package.load("model.ckpt"), points_of(frame.scan)
    expected = task.eval().predict(Batch.collate([frame]))["seg"][0]
    assert predictor(points).tolist() == expected.tolist()
    with pytest.raises(ConfigError, match="did not name their sensor"):
        predictor(points, height=2.0)


def test_a_data_module_of_other_classes_is_refused(nuscenes_root):
    with pytest.raises(ConfigError, match="other classes: nuscenes"):
        fitted(SegmentationTask(small_rapid_seg()), NuScenesData(root=nuscenes_root), max_steps=1)
    with pytest.raises(ConfigError, match='task="occ"'):
        PVP(NuScenesData.readers["seg"].label_space)


@pytest.mark.parametrize("device_batch_size", [2, 1])
def test_gradient_accumulation_multiplies_the_batch(device_batch_size, kitti_root):
    sizes = {"batch_size": 2, "device_batch_size": device_batch_size, "epoch_size": 16}
    seen = []
    watch = LambdaCallback(
        on_train_batch_start=lambda t, _, b, i: seen.extend([t.global_step] * len(b))
    )
    trainer = fitted(
        SegmentationTask(small_rapid_seg(variant="unet")),
        SemanticKittiData(root=kitti_root, **sizes),
        **{"max_epochs": 1, "accumulate_grad_batches": 4, "callbacks": watch},
    )
    assert seen == [0] * 8 + [1] * 8 and trainer.accumulate_grad_batches == 4


def test_resuming_within_an_epoch_ends_on_the_same_weights(data):
    options = {"max_epochs": 3, "accumulate_grad_batches": 2, "limit_val_batches": 0}
    whole, resumed = (SegmentationTask(small_rapid_seg()) for _ in range(2))
    each = ModelCheckpoint("steps", "{step}", every_n_train_steps=1, save_top_k=-1)
    fitted(whole, data, **options, callbacks=each)
    trainer_of(**options).fit(resumed, data, ckpt_path="steps/step=3.ckpt")
    torch.testing.assert_close(resumed.state_dict(), whole.state_dict(), rtol=0, atol=0)


def rates_of(task, data, **options):
    rates = []
    watch = LambdaCallback(
        on_train_batch_start=lambda t, *_: rates.append(
            [g["lr"] for g in t.optimizers[0].param_groups]
        )
    )
    return rates, fitted(task, data, **{"callbacks": watch, "limit_val_batches": 1} | options)


@pytest.mark.parametrize(
    ("scheduler", "peak"),
    [("torch.optim.lr_scheduler.OneCycleLR", 0.02), (partial(OneCycleLR, max_lr=0.5), 0.5)],
)
def test_one_cycle_with_groups_follows_torch_s_own(scheduler, peak, data):
    groups = [ParameterGroup("*.bias", weight_decay=0), ParameterGroup("*.backbone.*", rate=0.1)]
    kind = {"class_path": "torch.optim.RMSprop", "init_args": {"alpha": 0.9}}
    optimiser = Optimiser(kind, 0.02, 0.3, scheduler=scheduler, groups=groups)
    task = SegmentationTask(small_rapid_seg(), optimiser)
    rates, trainer = rates_of(task, data, max_epochs=2)

    reference = torch.optim.RMSprop([torch.zeros(1)])
    cycle = OneCycleLR(reference, peak, total_steps=8)
    for step in rates:
        (rate,) = cycle.get_last_lr()
        assert step == pytest.approx([rate, rate, rate / 10])
        reference.step(), cycle.step()
    plain, biases, slow = trainer.optimizers[0].param_groups
    assert (plain["weight_decay"], biases["weight_decay"], plain["alpha"]) == (0.3, 0, 0.9)
    names = {weight: name for name, weight in task.network.named_parameters()}
    assert {names[weight] for weight in slow["params"]} == {
        name for name in names.values() if ".backbone." in name and not name.endswith(".bias")
    }
    assert SegmentationTask.load_from_checkpoint("model.ckpt").optimiser.groups == tuple(groups)


def test_schedulers_by_epoch(data):
    halving = Optimiser(
        partial(torch.optim.SGD, lr=0.1),
        scheduler=partial(StepLR, step_size=1, gamma=0.5),
        per_epoch=True,
    )
    rates, _ = rates_of(SegmentationTask(small_rapid_seg(), halving), data, max_epochs=2)
    assert rates == [[0.1]] * 4 + [[0.05]] * 4
    plateau = SegmentationTask(small_rapid_seg(), Optimiser(scheduler=ReduceLROnPlateau))
    _, trainer = rates_of(plateau, data, max_epochs=1)
    assert trainer.lr_scheduler_configs[0].scheduler.best == trainer.callback_metrics["val/miou"]


def test_a_group_that_matches_nothing_is_refused():
    with pytest.raises(ConfigError, match=r"group \*\.unet\.\*"):
        Optimiser(groups=[ParameterGroup("*.unet.*")]).build(small_rapid_seg())


def test_a_subclass_brings_its_own_optimiser_and_loss_terms(data):
    class Peaked(RapidSeg):
        def class_losses(self, logits, labels):
            return super().class_losses(logits, labels) | {"peak": logits.square().mean()}

    class Own(SegmentationTask):
        def __init__(self, pull=1.0, **options):
            super().__init__(**options)
            self.save_hyperparameters()
            self.pull, self.extra = pull, nn.Parameter(torch.zeros(()))

        def losses(self, batch):
            return super().losses(batch) | {"pull": -self.pull * self.extra}

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.01)

    task = Own(2.0, network=Peaked(data.label_space, voxel_size=0.5, unet=UNetOptions(width=0.125)))
    logged = fitted(task, data, max_steps=4).callback_metrics
    assert task.extra.item() == pytest.approx(4 * 0.01 * 2.0) and logged["train/loss_peak"] > 0
    assert task.network.stage == "class"
    loaded = Own.load_from_checkpoint("model.ckpt", network=task.network)
    assert (loaded.pull, loaded.extra.item()) == (2.0, task.extra.item())


def test_a_backbone_is_chosen_by_class_path(ringvox, kitti_root):
    ringvox(
        *("fit", "-c", "seg/semantickitti", f"--data.root={kitti_root}", "--run_dir=run"),
        *("--model.network.backbone=helpers.Pointwise", "--model.network.backbone.width=5"),
        *("--trainer.max_steps=3", "--data.batch_size=1", "--data.num_workers=0"),
    )
    with pytest.raises(DataError, match=r"names helpers\.Pointwise"):
        package.load("run/checkpoints/last.ckpt")
    network = package.load("run/checkpoints/last.ckpt", trust=True).network
    assert network.class_segmenter.backbone.widths == {1: 5}


def test_an_argument_that_cannot_be_stored_is_named_before_training(data):
    network = RapidSeg(data.label_space, backbone=lambda channels: Pointwise(channels))
    with pytest.warns(UserWarning, match="not plain data"):
        fitted(SegmentationTask(network), data, max_steps=1)
    with pytest.raises(DataError, match="could not store its network's backbone"):
        package.load("model.ckpt")
    assert SegmentationTask.load_from_checkpoint("model.ckpt", network=network).network is network


@pytest.mark.parametrize("task", ["seg", "occ"])
def test_a_compiled_task_learns_the_same(task):
    results, frames = [], loader_of([occupancy_frame(300)])
    for wrap in (lambda module: module, partial(torch.compile, backend="eager")):
        torch.manual_seed(0)
        network = small_rapid_seg(variant="ring") if task == "seg" else small_pvp(grp_blocks=0)
        trainer = fitted(wrap(Task(network, Optimiser("sgd"))), frames, frames, max_steps=2)
        results.append(trainer.callback_metrics["train/loss"])
    torch.compiler.reset()
    torch.testing.assert_close(*results)
    assert type(package.load("model.ckpt").network) is type(network)


def test_weight_averaging_finds_no_constant_to_average():
    """Averaged, a whole number may be rounded down."""
    task = OccupancyTask(small_pvp())
    assert {name for name, _ in task.named_buffers()} <= task.state_dict().keys()
    frames = loader_of([occupancy_frame(300)])
    trainer = fitted(task, frames, frames, max_steps=8, callbacks=EMAWeightAveraging(decay=0.7))
    loaded = OccupancyTask.load_from_checkpoint("model.ckpt")
    logged = float(trainer.callback_metrics["val/iou"])
    assert trainer_of().validate(loaded, frames)[0]["val/iou"] == logged


def test_the_average_of_c_starts_from_the_average_of_r(data):
    task = SegmentationTask(small_rapid_seg())
    fitted(task, data, max_steps=5, callbacks=EMAWeightAveraging(decay=0.999))
    ring, classes = task.network.ring_segmenter.head, task.network.class_segmenter.head
    torch.testing.assert_close(classes.state_dict(), ring.state_dict(), atol=1e-4, rtol=0)


def test_one_task_module_scores_each_of_a_network_s_tasks_where_a_frame_has_its_labels():
    frame, points = occupancy_frame(300), own_classes("abcde")

    class Both(Network):
        """Right about the voxels, and says class 1 of every point."""

        def losses(self, batch):
            raise NotImplementedError

        def predictions(self, batch):
            return {"seg": [torch.ones_like(frame.scan.labels)], "occ": [frame.occupancy]}

    task = Task(Both([points, SMALL_OCCUPANCY]))
    (scores,) = trainer_of().validate(task, loader_of([frame, replace(frame, occupancy=None)]))
    share = float((frame.scan.labels == 1).float().mean())
    assert (scores["val/seg/miou"], scores["val/occ/miou"]) == pytest.approx((share / 5, 1))
    assert scores["val/miou"] == pytest.approx((share / 5 + 1) / 2)
    assert (task.scores["seg"].frames, task.scores["occ"].frames) == (2, 1)


def test_a_trainer_does_not_load_weights_into_another_model(data):
    fitted(SegmentationTask(small_rapid_seg()), data, max_steps=1)
    finer = SegmentationTask(small_rapid_seg(voxel_size=0.1))
    with pytest.raises(ConfigError, match="another voxel_size"):
        trainer_of().validate(finer, data, ckpt_path="model.ckpt")
    finer.strict_loading = False
    assert trainer_of().validate(finer, data, ckpt_path="model.ckpt")[0]["val/miou"] >= 0


def test_a_weight_that_a_task_adds_is_trained(data):
    class Pulled(SegmentationTask):
        def losses(self, batch):
            return super().losses(batch) | {"pull": -self.extra}

    task = Pulled(small_rapid_seg(), partial(torch.optim.SGD, lr=0.5))
    task.extra = nn.Parameter(torch.zeros(()))
    fitted(task, data, max_steps=1)
    assert task.extra.item() == pytest.approx(0.5 * 0.25)  # C's share of the rate


def test_torch_s_seed_counts_unless_lightning_has_one(kitti_root, monkeypatch):
    monkeypatch.delenv("PL_GLOBAL_SEED", raising=False)

    def first_frames(seed):
        torch.manual_seed(seed)
        return next(iter(SemanticKittiData(kitti_root, batch_size=8).train_dataloader())).frame_ids

    assert first_frames(1) == first_frames(1) != first_frames(2)


def test_a_task_can_be_tuned_and_fitted_again_with_its_norms_thawed(data):
    task, training = SegmentationTask(small_rapid_seg(), Optimiser(frozen_norm=0.5)), []
    norm = task.network.ring_segmenter.norm.norm
    watch = LambdaCallback(on_train_batch_end=lambda *_: training.append(norm.training))
    tuned = trainer_of(max_steps=4, callbacks=watch)
    Tuner(tuned).lr_find(task, data, num_training=4, update_attr=False)
    for trainer in (tuned, trainer_of(max_steps=4, callbacks=watch)):
        training.clear()
        trainer.fit(task, data)
        assert training == [True, True, False, False]
