"""The tasks and data modules under a stock Lightning Trainer, without `ringvox fit`."""

from dataclasses import replace
from functools import partial

import pytest
import torch
from helpers import SMALL_OCCUPANCY, Pointwise, occupancy_frame, small_pvp, small_rapid_seg
from lightning.pytorch.callbacks import LambdaCallback, ModelCheckpoint
from run_helpers import fit_and_save, loader_of, metrics, quiet_trainer
from torch import nn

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
    SegmentationTask,
    SemanticKittiData,
    Task,
)


def points_of(scan):
    """Return a scan as an (N, 4) tensor of x, y, z and reflectivity."""
    return torch.column_stack([scan.xyz, scan.reflectivity])


def test_a_stock_trainer_s_checkpoint_opens_in_lightning_in_load_and_on_the_command_line(
    kitti_data, ringvox
):
    task = SegmentationTask(small_rapid_seg(variant="ring"), Optimiser(warmup=0.3), tta=1)
    trainer = fit_and_save(task, kitti_data, max_epochs=2)
    miou = float(trainer.callback_metrics["val/miou"])
    first_labels = trainer.predict(task, kitti_data)[0]["seg"][0]
    assert miou > 0

    loaded = SegmentationTask.load_from_checkpoint("model.ckpt")
    assert loaded.optimiser == task.optimiser
    assert loaded.network.variant == "ring"
    assert quiet_trainer().validate(loaded, kitti_data)[0]["val/miou"] == miou
    assert SegmentationTask.load_from_checkpoint("model.ckpt", map_location="cpu", tta=2).tta == 2
    with pytest.raises(DataError, match="for the task 'seg', not 'occ'"):
        OccupancyTask.load_from_checkpoint("model.ckpt")

    labels = package.load("model.ckpt")(points_of(kitti_data.reader("predict")[0].scan))
    assert (labels == first_labels).float().mean() > 0.999

    ringvox("validate", "--ckpt_path=model.ckpt", "--run_dir=scored")
    assert metrics("scored")["miou"] == pytest.approx(miou)
    with pytest.raises(SystemExit, match=r"not trained by `ringvox fit`.*--init_from"):
        ringvox("fit", "-c", "seg/sample", "--ckpt_path=model.ckpt")


def test_a_checkpoint_records_the_sensor_and_inputs_of_a_plain_data_loader(nuscenes_root, ringvox):
    reader = OpenOccupancyReader(nuscenes_root, sweeps=1, min_distance=2.0)
    task = OccupancyTask(small_pvp(reader.label_space.grid, trained_blocks=0.02, split_threshold=1))
    trainer = fit_and_save(task, loader_of([reader[0]]), max_steps=1)
    spec = package.load("model.ckpt").spec
    assert spec.sensor == reader.sensor
    assert spec.inputs == Inputs(sweeps=1, min_distance=2.0)

    (predictions,) = trainer.predict(task, loader_of([reader[1]]))
    assert predictions["occ"][0].grid == spec.label_spaces["occ"].grid

    one_frame = [f"--data.root={nuscenes_root}", "--trainer.limit_test_batches=1"]
    ringvox("test", "--ckpt_path=model.ckpt", *one_frame, "--run_dir=scored")
    assert metrics("scored")["inputs"] == "1 sweeps, 0 cameras"


def test_a_model_whose_frames_named_no_sensor_labels_scans_without_moving_them():
    frame = occupancy_frame(400)
    task = SegmentationTask(small_rapid_seg(variant="unet"))
    fit_and_save(task, loader_of([frame]), max_steps=2)
    expected = task.eval().predict(Batch.collate([frame]))["seg"][0]
    predictor = package.load("model.ckpt")
    assert predictor(points_of(frame.scan)).tolist() == expected.tolist()
    with pytest.raises(ConfigError, match="did not name their sensor"):
        predictor(points_of(frame.scan), height=2.0)


def test_a_data_module_with_other_classes_or_another_task_is_refused(nuscenes_root):
    data = NuScenesData(root=nuscenes_root)
    with pytest.raises(ConfigError, match="other classes: nuscenes"):
        fit_and_save(SegmentationTask(small_rapid_seg()), data, max_steps=1)
    with pytest.raises(ConfigError, match='task="occ"'):
        PVP(data.label_space)


@pytest.mark.parametrize("device_batch_size", [2, 1])
def test_gradient_accumulation_multiplies_the_batch(device_batch_size, kitti_root):
    step_of_each_frame = []

    def record(trainer, task, batch, batch_idx):
        step_of_each_frame.extend([trainer.global_step] * len(batch))

    data = SemanticKittiData(
        root=kitti_root, batch_size=2, device_batch_size=device_batch_size, epoch_size=12
    )
    trainer = fit_and_save(
        SegmentationTask(small_rapid_seg(variant="unet")),
        data,
        max_epochs=1,
        accumulate_grad_batches=3,
        limit_val_batches=0,
        callbacks=LambdaCallback(on_train_batch_start=record),
    )
    assert step_of_each_frame == [0] * 6 + [1] * 6
    assert trainer.accumulate_grad_batches == 3


def test_resuming_within_an_epoch_ends_on_the_same_weights(kitti_data):
    options = {"max_epochs": 3, "accumulate_grad_batches": 2, "limit_val_batches": 0}
    uninterrupted = SegmentationTask(small_rapid_seg())
    resumed = SegmentationTask(small_rapid_seg())
    saving = ModelCheckpoint("steps", "{step}", every_n_train_steps=3, save_top_k=-1)
    fit_and_save(uninterrupted, kitti_data, **options, callbacks=saving)
    quiet_trainer(**options).fit(resumed, kitti_data, ckpt_path="steps/step=3.ckpt")
    torch.testing.assert_close(resumed.state_dict(), uninterrupted.state_dict(), rtol=0, atol=0)


def test_subclasses_may_add_loss_terms_weights_and_an_optimiser(kitti_data):
    class PenalisesLargeLogits(RapidSeg):
        def class_losses(self, logits, labels):
            return super().class_losses(logits, labels) | {"peak": logits.square().mean()}

    class OwnTask(SegmentationTask):
        """A task with one more weight, whose gradient is always `-pull`."""

        def __init__(self, pull=1.0, **options):
            super().__init__(**options)
            self.save_hyperparameters()
            self.pull = pull
            self.extra = nn.Parameter(torch.zeros(()))

        def losses(self, batch):
            return super().losses(batch) | {"pull": -self.pull * self.extra}

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.01)

    unet = UNetOptions(width=0.125)
    network = PenalisesLargeLogits(kitti_data.label_space, voxel_size=0.5, unet=unet)
    task = OwnTask(2.0, network=network)
    trainer = fit_and_save(task, kitti_data, max_steps=4, limit_val_batches=0)
    assert task.extra.item() == pytest.approx(4 * 0.01 * 2.0)
    assert trainer.callback_metrics["train/loss_peak"] > 0
    assert network.stage == "class"

    loaded = OwnTask.load_from_checkpoint("model.ckpt", network=network)
    assert loaded.pull == 2.0
    assert loaded.extra.item() == task.extra.item()


def test_a_network_argument_that_cannot_be_stored_gives_a_warning_before_training(kitti_data):
    network = RapidSeg(kitti_data.label_space, backbone=lambda channels: Pointwise(channels))
    with pytest.warns(UserWarning, match="not plain data"):
        fit_and_save(SegmentationTask(network), kitti_data, max_steps=1)
    with pytest.raises(DataError, match="could not store its network's backbone"):
        package.load("model.ckpt")
    assert SegmentationTask.load_from_checkpoint("model.ckpt", network=network).network is network


@pytest.mark.parametrize(
    "build_network",
    [partial(small_rapid_seg, variant="ring"), partial(small_pvp, grp_blocks=0)],
    ids=["seg", "occ"],
)
def test_a_compiled_task_reaches_the_same_loss_and_its_checkpoint_opens(build_network):
    frames = loader_of([occupancy_frame(300)])
    losses = []
    for compiled in (False, True):
        torch.manual_seed(0)
        network = build_network()
        task = Task(network, Optimiser("sgd"))
        if compiled:
            task = torch.compile(task, backend="eager")
        trainer = fit_and_save(task, frames, frames, max_steps=2)
        losses.append(trainer.callback_metrics["train/loss"])
    torch.compiler.reset()
    torch.testing.assert_close(*losses)
    assert type(package.load("model.ckpt").network) is type(network)


def test_each_task_of_a_network_is_scored_on_the_frames_that_have_its_labels():
    frame = occupancy_frame(300)

    class FixedAnswers(Network):
        """A network that gets every voxel right, and gives every point class 1."""

        def losses(self, batch):
            raise NotImplementedError

        def predictions(self, batch):
            return {"seg": [torch.ones_like(frame.scan.labels)], "occ": [frame.occupancy]}

    task = Task(FixedAnswers([own_classes("abcde"), SMALL_OCCUPANCY]))
    (scores,) = quiet_trainer().validate(task, loader_of([frame, replace(frame, occupancy=None)]))
    point_miou = float((frame.scan.labels == 1).float().mean()) / 5
    assert scores["val/seg/miou"] == pytest.approx(point_miou)
    assert scores["val/occ/miou"] == pytest.approx(1)
    assert scores["val/miou"] == pytest.approx((point_miou + 1) / 2)
    assert task.scores["seg"].frames == 2
    assert task.scores["occ"].frames == 1


def test_ckpt_path_refuses_a_network_with_other_options_unless_loading_is_not_strict(kitti_data):
    fit_and_save(SegmentationTask(small_rapid_seg()), kitti_data, max_steps=1)
    finer = SegmentationTask(small_rapid_seg(voxel_size=0.1))
    with pytest.raises(ConfigError, match="another voxel_size"):
        quiet_trainer().validate(finer, kitti_data, ckpt_path="model.ckpt")
    finer.strict_loading = False
    (scores,) = quiet_trainer().validate(finer, kitti_data, ckpt_path="model.ckpt")
    assert "val/miou" in scores


def test_torch_s_seed_chooses_the_frames_if_lightning_has_no_seed(kitti_root, monkeypatch):
    monkeypatch.delenv("PL_GLOBAL_SEED", raising=False)

    def first_frames(seed):
        torch.manual_seed(seed)
        return next(iter(SemanticKittiData(kitti_root, batch_size=8).train_dataloader())).frame_ids

    assert first_frames(1) == first_frames(1)
    assert first_frames(1) != first_frames(2)
