"""Optimisers, schedulers, frozen norms and weight averaging, under a stock Lightning Trainer."""

from functools import partial
from pathlib import Path

import pytest
import torch
from helpers import occupancy_frame, small_pvp, small_rapid_seg
from lightning.pytorch.callbacks import EMAWeightAveraging, LambdaCallback
from lightning.pytorch.tuner import Tuner
from run_helpers import fit_and_save, loader_of, quiet_trainer
from torch import nn
from torch.optim.lr_scheduler import OneCycleLR, ReduceLROnPlateau, StepLR

from ringvox.errors import ConfigError
from ringvox.training import OccupancyTask, Optimiser, ParameterGroup, SegmentationTask


def fit_and_record_learning_rates(task, data, **options):
    """Fit a task. Return each step's list of learning rates by group, and the Trainer."""
    learning_rates = []

    def record(trainer, *_):
        learning_rates.append([group["lr"] for group in trainer.optimizers[0].param_groups])

    recording = LambdaCallback(on_train_batch_start=record)
    trainer = fit_and_save(task, data, callbacks=recording, limit_val_batches=0, **options)
    return learning_rates, trainer


@pytest.mark.parametrize(
    ("scheduler", "peak"),
    [("torch.optim.lr_scheduler.OneCycleLR", 0.02), (partial(OneCycleLR, max_lr=0.5), 0.5)],
)
def test_one_cycle_with_parameter_groups_follows_torch_s_own_schedule(scheduler, peak, kitti_data):
    groups = [ParameterGroup("*.bias", weight_decay=0), ParameterGroup("*.backbone.*", rate=0.1)]
    kind = {"class_path": "torch.optim.RMSprop", "init_args": {"alpha": 0.9}}
    optimiser = Optimiser(kind, 0.02, 0.3, scheduler=scheduler, groups=groups)
    task = SegmentationTask(small_rapid_seg(), optimiser)
    learning_rates, trainer = fit_and_record_learning_rates(task, kitti_data, max_epochs=2)

    reference = torch.optim.RMSprop([torch.zeros(1)])
    cycle = OneCycleLR(reference, peak, total_steps=8)
    for by_group in learning_rates:
        (expected,) = cycle.get_last_lr()
        assert by_group == pytest.approx([expected, expected, expected / 10])
        reference.step()
        cycle.step()

    others, biases, backbone = trainer.optimizers[0].param_groups
    assert (others["weight_decay"], others["alpha"]) == (0.3, 0.9)
    assert biases["weight_decay"] == 0
    names = {weight: name for name, weight in task.network.named_parameters()}
    assert {names[weight] for weight in backbone["params"]} == {
        name for name in names.values() if ".backbone." in name and not name.endswith(".bias")
    }
    assert SegmentationTask.load_from_checkpoint("model.ckpt").optimiser.groups == tuple(groups)


def test_per_epoch_steps_the_scheduler_once_an_epoch(kitti_data):
    halving = partial(StepLR, step_size=1, gamma=0.5)
    optimiser = Optimiser(partial(torch.optim.SGD, lr=0.1), scheduler=halving, per_epoch=True)
    task = SegmentationTask(small_rapid_seg(), optimiser)
    learning_rates, _ = fit_and_record_learning_rates(task, kitti_data, max_epochs=2)
    assert learning_rates == [[0.1]] * 4 + [[0.05]] * 4


def test_a_plateau_scheduler_follows_the_validation_miou(kitti_data):
    task = SegmentationTask(small_rapid_seg(), Optimiser(scheduler=ReduceLROnPlateau))
    trainer = fit_and_save(task, kitti_data, max_epochs=1, limit_val_batches=1)
    assert trainer.lr_scheduler_configs[0].scheduler.best == trainer.callback_metrics["val/miou"]


def test_a_parameter_group_that_matches_no_weight_is_refused(kitti_data):
    task = SegmentationTask(small_rapid_seg(), Optimiser(groups=[ParameterGroup("*.unet.*")]))
    with pytest.raises(ConfigError, match=r"group \*\.unet\.\*"):
        fit_and_save(task, kitti_data, max_steps=1)


def test_a_weight_that_a_task_adds_is_trained(kitti_data):
    class PullsOnExtraWeight(SegmentationTask):
        def losses(self, batch):
            return super().losses(batch) | {"pull": -self.extra}

    task = PullsOnExtraWeight(small_rapid_seg(), partial(torch.optim.SGD, lr=0.5))
    task.extra = nn.Parameter(torch.zeros(()))
    fit_and_save(task, kitti_data, max_steps=1)
    # The only step is in the C stage, which takes a quarter of the learning rate.
    assert task.extra.item() == pytest.approx(0.5 * 0.25)


def test_frozen_norms_thaw_for_a_fit_that_follows_lr_find_or_another_fit(kitti_data):
    task = SegmentationTask(small_rapid_seg(), Optimiser(frozen_norm=0.5))
    norm = task.network.ring_segmenter.norm.norm
    norm_is_training = []
    recording = LambdaCallback(on_train_batch_end=lambda *_: norm_is_training.append(norm.training))
    options = {"max_steps": 4, "limit_val_batches": 1, "callbacks": recording}
    tuned = quiet_trainer(**options)
    Tuner(tuned).lr_find(task, kitti_data, num_training=4, update_attr=False)
    for trainer in (tuned, quiet_trainer(**options)):
        norm_is_training.clear()
        trainer.fit(task, kitti_data)
        assert norm_is_training == [True, True, False, False]


def test_moving_average_works_with_a_stock_trainer(kitti_data):
    task = SegmentationTask(small_rapid_seg(variant="unet"), Optimiser(moving_average=0.9))
    fit_and_save(task, kitti_data, max_epochs=1, limit_val_batches=0)
    (path,) = Path("checkpoints").iterdir()
    checkpoint = torch.load(path)
    name = "network.ring_segmenter.head.layers.1.bias"
    assert not torch.equal(checkpoint["state_dict"][name], checkpoint["current_model_state"][name])


def test_weight_averaging_spoils_none_of_pvp_s_constants():
    """Lightning averages buffers too, which could round a constant integer down."""
    task = OccupancyTask(small_pvp())
    assert {name for name, _ in task.named_buffers()} <= task.state_dict().keys()
    frames = loader_of([occupancy_frame(300)])
    averaging = EMAWeightAveraging(decay=0.7)
    trainer = fit_and_save(
        task, frames, frames, max_steps=8, check_val_every_n_epoch=8, callbacks=averaging
    )
    loaded = OccupancyTask.load_from_checkpoint("model.ckpt")
    (scores,) = quiet_trainer().validate(loaded, frames)
    assert scores["val/iou"] == float(trainer.callback_metrics["val/iou"])


def test_the_averaged_c_stage_starts_from_the_averaged_r_stage(kitti_data):
    task = SegmentationTask(small_rapid_seg())
    fit_and_save(task, kitti_data, max_steps=5, callbacks=EMAWeightAveraging(decay=0.999))
    ring_head = task.network.ring_segmenter.head.state_dict()
    class_head = task.network.class_segmenter.head.state_dict()
    torch.testing.assert_close(class_head, ring_head, atol=1e-4, rtol=0)
