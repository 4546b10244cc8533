"""No command replaces a file that it was not asked to, or leaves one half written."""

import shutil
from functools import partialmethod
from pathlib import Path

import numpy as np
import pytest
from filelock import FileLock
from run_helpers import (
    LAST,
    NO_VALIDATION,
    VALIDATE_ONE_FRAME,
    callback_option,
    copy_run,
    file_contents,
    last_checkpoint,
    metrics,
    room_for,
)

from ringvox.datasets import SemanticKittiReader
from ringvox.errors import WriteError
from ringvox.io.files import npy_bytes, write_file
from ringvox.training import Task
from ringvox.training.run.directory import RunDirectory

pytestmark = pytest.mark.usefixtures("without_wandb")


@pytest.fixture
def finished_run(trained):
    """Put a copy of a finished segmentation run in the directory `run`."""
    copy_run(trained("seg"))


def test_a_fast_dev_run_saves_nothing(fit_seg, capsys):
    fit_seg("--trainer.fast_dev_run=true", callback_option("LearningRateMonitor"))
    assert not list(Path().iterdir())
    assert "nothing was saved" in capsys.readouterr().out


def test_a_fast_dev_run_neither_resumes_nor_changes_an_existing_run(finished_run, fit_seg, capsys):
    before = file_contents(Path("run").rglob("*"))
    fit_seg("--trainer.fast_dev_run=true")
    assert "Step 1 of 1:" in capsys.readouterr().out
    assert file_contents(Path("run").rglob("*")) == before


def test_runs_that_start_in_the_same_second_get_different_directories(tmp_path):
    for _ in range(3):
        RunDirectory.fresh(tmp_path, "seg").path.mkdir()
    assert len(list(tmp_path.iterdir())) == 3


def test_a_second_process_may_not_write_to_a_directory_except_to_predict_beside_training(
    trained, fit_seg, ringvox, monkeypatch
):
    predict = ["predict", "--ckpt_path", last_checkpoint(trained("seg")), "--run_dir=run"]
    monkeypatch.setattr(FileLock, "acquire", partialmethod(FileLock.acquire, timeout=0))

    def while_training(task):
        config = Path("run/config.yaml").read_bytes()
        with pytest.raises(SystemExit, match="Another process is writing to run"):
            fit_seg("--seed_everything=1")
        assert Path("run/config.yaml").read_bytes() == config
        ringvox(*predict)

    def while_predicting(task):
        with pytest.raises(SystemExit, match="Another process is writing to run"):
            ringvox(*predict)

    monkeypatch.setattr(Task, "on_train_start", while_training)
    monkeypatch.setattr(Task, "on_predict_start", while_predicting)
    fit_seg("--trainer.max_steps=1", NO_VALIDATION)
    assert len(list(Path("run/predictions").rglob("*.label"))) == 3


def test_resuming_from_a_checkpoint_elsewhere_does_not_write_over_a_run(finished_run, fit_seg):
    shutil.copy(LAST, "elsewhere.ckpt")
    with pytest.raises(SystemExit, match="already holds a run"):
        fit_seg("--ckpt_path=elsewhere.ckpt")


def test_a_config_yaml_that_the_user_wrote_is_kept(finished_run, fit_seg, ringvox):
    own = Path("mine/config.yaml")
    own.parent.mkdir()
    own.write_text("seed_everything: 1")
    for _ in range(2):  # the second replaces the first one's files
        ringvox("validate", "--ckpt_path", LAST, VALIDATE_ONE_FRAME, "--run_dir=mine")
    assert metrics("mine")["frames"] == 1
    fit_seg("-c", own, "--trainer.max_steps=1", NO_VALIDATION, "--run_dir=mine")
    assert own.read_text() == "seed_everything: 1"
    assert {path.stem for path in Path("mine").glob("*.yaml")} == {"config", "validate", "fit"}


def test_another_program_s_metrics_json_is_kept(finished_run, fit_seg, ringvox):
    Path("other").mkdir()
    Path("other/metrics.json").write_text("[1]")
    ringvox("validate", "--ckpt_path", LAST, VALIDATE_ONE_FRAME, "--run_dir=other")
    with pytest.raises(SystemExit, match="already holds"):
        fit_seg("--run_dir=other")
    assert metrics("other") == [1]


@pytest.mark.parametrize("command", ["validate", "test"])
def test_an_evaluation_in_a_run_s_directory_keeps_the_run_s_own_scores(
    command, finished_run, ringvox, capsys
):
    Path("one.txt").write_text("00/000001")
    before = file_contents(Path("run").glob("[!.]*"))
    ringvox(command, "--ckpt_path", LAST, "--run_dir=run", "--data.val_split=one.txt")
    assert file_contents(Path("run").glob("[!.]*")) == before
    (scores,) = Path("run").glob("evaluations/*/metrics.json")
    assert str(scores) in capsys.readouterr().out
    assert metrics(scores.parent)["frames"] == 1


def test_the_scores_of_test_do_not_replace_those_of_validate(finished_run, ringvox):
    ringvox("validate", "--ckpt_path", LAST, "--run_dir=both", VALIDATE_ONE_FRAME)
    ringvox("test", "--ckpt_path", LAST, "--run_dir=both", "--trainer.limit_test_batches=2")
    (tested,) = Path("both/evaluations").iterdir()
    assert metrics("both")["frames"] == 1
    assert metrics(tested)["frames"] == 2


def test_predictions_from_other_options_or_data_never_join_earlier_ones(
    finished_run, ringvox, kitti_copy
):
    predict = ["predict", "--ckpt_path", LAST]
    ringvox(*predict)
    for change in ("--model.tta=2", f"--data.root={kitti_copy}"):
        with pytest.raises(SystemExit, match="another checkpoint or other options"):
            ringvox(*predict, change)


@pytest.mark.parametrize(
    ("command", "owner", "method", "name"),
    [
        ("predict", SemanticKittiReader, "write_prediction", "000000.label"),
        ("validate", RunDirectory, "write_metrics", "metrics.json"),
    ],
)
def test_a_full_disk_gives_a_short_error_and_leaves_no_partial_file(
    command, owner, method, name, finished_run, ringvox, monkeypatch
):
    monkeypatch.setattr(owner, method, room_for(100)(getattr(owner, method)))
    with pytest.raises(SystemExit, match=rf"^error: Cannot write \S*{name}: .*Make room"):
        ringvox(command, "--ckpt_path", LAST, "--run_dir=out")
    assert not list(Path("out").rglob(f"*{name}*"))


def test_a_full_disk_leaves_no_partial_file_even_of_an_array_that_fits_in_the_write_buffer():
    with room_for(200), pytest.raises(WriteError):
        write_file(Path("small.npy"), npy_bytes(np.zeros(100, np.uint8)))
    assert not list(Path().iterdir())
