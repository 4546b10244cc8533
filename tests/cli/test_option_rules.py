"""Tests that every accepted option takes effect, and that any other is refused."""

import shlex
import shutil
from fnmatch import filter as matching
from pathlib import Path

import numpy as np
import pytest
import yaml
from helpers import SMALL_OCCUPANCY, Pointwise

import ringvox as package
from ringvox import training
from ringvox.errors import ConfigError
from ringvox.models import PVP, Joint, RapidSeg
from ringvox.models.backbones.unet import UNetOptions
from ringvox.option_rules import defaults_of, rules_of
from ringvox.recipes import find_recipe
from ringvox.training import OpenOccupancyData, Optimiser, SegmentationTask, SemanticKittiData
from ringvox.training.run.run import Run

RELEASED = Path(__file__).parents[1] / "released/0.3.0"
POINTS = SemanticKittiData.readers["seg"].label_space


@pytest.fixture
def fit(ringvox, options, monkeypatch):
    """Builds a training's run from extra command-line words, and does not execute it."""
    monkeypatch.setattr(Run, "execute", lambda _: None)

    def build(task, words):
        ringvox("fit", *options[task], *shlex.split(words.replace("--N.", "--model.network.")))

    return build


@pytest.mark.parametrize(
    ("task", "words", "name"),
    [
        ("occ", "--N.camera.neck_width 64", "neck_width"),
        ("occ", "--N.camera '{weights: random}'", "camera.weights"),
        ("occ", "--data.augment.camera_dropout 0.1", "camera_dropout"),
        ("occ", "--data.image_size [32,64]", "image_size"),
        ("occ", "--data.blank_images true", "blank_images"),
        ("occ", "--data.sweeps 0 --data.augment.backwards 0.5", "backwards"),
        ("occ", "--data.random_sweeps true --data.sweeps 0", "random_sweeps"),
        ("occ", "--N.grp_blocks 0 --N.init_args.drop_path=0.1", "drop_path"),
        ("occ", "--N.additions false --N.line_of_travel true", "line_of_travel"),
        ("seg", "--N.time_lag true", "time_lag"),
        ("seg", "--N.variant ring --N.class_share 0.3", "class_share"),
        ("seg", "--N.variant unet --N.descriptor.k [3,3,3]", "descriptor.k"),
        ("seg", "--N.backbone helpers.Pointwise --N.unet.width 2", "unet.width"),
        ("seg", "--model.optimiser.per_epoch true", "per_epoch"),
        ("joint", "--N.seg.class_share 0.3", "seg.class_share"),
        ("joint", "--N.occ.camera.depth_width 8", "depth_width"),
        ("joint", "--data.augment.image_turn 3", "image_turn"),
    ],
)
def test_an_option_that_cannot_take_effect_is_refused(task, words, name, fit):
    with pytest.raises(SystemExit, match=rf"--\S*{name} is only for .*Leave it out"):
        fit(task, words)


@pytest.mark.parametrize(
    "words",
    [
        "--N.occupied_threshold 20",
        "--N.split_threshold=-1",
        "--N.trained_blocks 0",
        "--N.dense_widths [8,0]",
        "--model.optimiser.warmup 500",
        "--model.optimiser.learning_rate .nan",
        "--data.augment.backwards 50",
    ],
)
def test_a_number_outside_its_range_is_refused(words, fit):
    with pytest.raises(SystemExit, match=r"--\S+ is .*Make it (at least|above)"):
        fit("occ", words)


@pytest.mark.parametrize(
    "word",
    [
        "--data.augment.turn=true",
        "--model.optimiser.learning_rate=1",
        "--data.batch_size=4",
        "--data.val_frames=1",
        "--trainer.max_epochs=4",
        "--data.predict_split=test",
        "--model.network.class_balance=0",
    ],
)
def test_an_evaluation_refuses_the_options_of_training(word, ringvox):
    with pytest.raises(SystemExit, match=f"{word.partition('=')[0]} is only for fit"):
        ringvox("validate", "--ckpt_path", RELEASED / "seg/checkpoints/last.ckpt", word)


def test_the_command_line_may_switch_off_a_part_that_the_recipe_sizes(fit, capsys):
    fit("seg", "--N.variant ring")
    assert "no effect in this run: model.network.class_share." in capsys.readouterr().out
    fit("occ", "--data.sweeps 0 --N.grp_blocks 0 --N.drop_path 0")
    assert "data.random_sweeps, model.network.grp_window" in capsys.readouterr().out


def test_a_recipe_that_contradicts_itself_is_refused_unless_a_later_source_mends_it(fit):
    recipe = yaml.safe_load(find_recipe("seg/sample").read_text())
    recipe["model"]["init_args"]["network"]["init_args"]["variant"] = "ring"
    Path("mine.yaml").write_text(yaml.safe_dump(recipe))
    with pytest.raises(SystemExit, match=r"The recipe's model\.network\.class_share is only for"):
        fit("seg", "-c mine.yaml")
    fit("seg", "-c mine.yaml --N.variant class")


@pytest.mark.parametrize(
    ("build", "name"),
    [
        (lambda: RapidSeg(POINTS, variant="ring", class_share=0.3), "class_share"),
        (lambda: RapidSeg(POINTS, backbone=Pointwise, unet=UNetOptions(width=2)), "unet.width"),
        (lambda: PVP(SMALL_OCCUPANCY, grp_blocks=0, drop_path=0.2), "drop_path"),
        (lambda: PVP(SMALL_OCCUPANCY, occupied_threshold=20), "occupied_threshold"),
        (lambda: SemanticKittiData("root", random_sweeps=True), "random_sweeps"),
        (lambda: OpenOccupancyData("root", task="seg", cameras=("CAM_FRONT",)), "cameras"),
        (lambda: SegmentationTask(RapidSeg, Optimiser(per_epoch=True), 1, POINTS), "per_epoch"),
    ],
)
def test_a_constructor_refuses_an_argument_that_cannot_take_effect(build, name):
    with pytest.raises(ConfigError, match=f"{name} is "):
        build()


def test_a_subclass_may_itself_set_what_an_option_needs(kitti_root):
    class WithSweeps(SemanticKittiData):
        def __init__(self, root, **options):
            super().__init__(root, sweeps=2, **options)

    assert WithSweeps(kitti_root, random_sweeps=True).reader("fit").inputs.random_sweeps


def test_every_rule_names_an_option_that_exists():
    owners = [RapidSeg, PVP, Joint, *(getattr(training, name) for name in training.__all__)]
    names = [name for owner in owners for name in defaults_of(owner)] + ["backbone.drop_path"]
    patterns = {each for owner in owners for rule in rules_of(owner) for each in rule.patterns}
    assert not [pattern for pattern in patterns if not matching(names, pattern)]


def test_a_model_that_never_had_sweeps_is_not_given_any(ringvox):
    checkpoint = RELEASED / "seg/checkpoints/last.ckpt"
    with pytest.raises(SystemExit, match="never trained with sweeps"):
        ringvox("label", checkpoint, RELEASED / "finetune/data/val/a.bin", "--out=a", "--sweeps=2")
    with pytest.raises(ConfigError, match="never trained with sweeps"):
        package.load(checkpoint).drive(sweeps=2)
    assert len(package.load(checkpoint)(np.random.default_rng(0).random((9, 4)), sweeps=0)) == 9


def test_a_number_out_of_range_is_refused_in_an_edited_config_and_on_resuming(ringvox, fit):
    shutil.copytree(RELEASED / "occ", "run")
    edited = Path("run/config.yaml").read_text().replace("threshold: 0.3", "threshold: 20")
    Path("mine.yaml").write_text(edited)
    with pytest.raises(SystemExit, match="occupied_threshold is 20"):
        ringvox("fit", "-c", "mine.yaml")
    with pytest.raises(SystemExit, match="device_batch_size is 0"):
        ringvox("fit", "-c", "run/config.yaml", "--run_dir=run", "--data.device_batch_size=0")
