"""`ringvox ablate`, `report` over seeds, the record of a user's code, and the example project."""

import csv
import importlib
import json
import os
import shutil
import statistics
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from run_helpers import metrics, saved, wandb_records

from ringvox.cli import main
from ringvox.errors import ConfigError
from ringvox.recipes import ABLATIONS
from ringvox.training.run import ablation
from ringvox.training.run.user_code import CodeRecorder, describe_changes, git_commit

BLOCK = "bottleneck_block"


def fit_options(root):
    short = ["--trainer.max_steps=2", "--data.batch_size=1", "--model.network.variant=unet"]
    return ["--", "-c", "seg/sample", f"--data.root={root}", *short]


def table_rows(out):
    with Path(out, "table.csv").open(newline="") as file:
        return {row["run"]: row for row in csv.DictReader(file)}


@pytest.fixture(scope="module")
def trained_study(kitti_root, tmp_path_factory):
    """A copy of the example project, in which its new block has been trained with two seeds."""
    project = tmp_path_factory.mktemp("research") / "my project"
    main(["example", str(project)])
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(project)
        patch.syspath_prepend(project)
        patch.setenv("PYTHONPATH", f".{os.pathsep}{os.environ.get('PYTHONPATH', '')}")
        study = ["study.yaml", "--out=study", "--only", "bottleneck", "--seeds", "0", "1"]
        main(["ablate", *study, *fit_options(kitti_root)])
    sys.modules.pop(BLOCK)
    return project


@pytest.fixture
def project(trained_study, monkeypatch):
    """Work in that project, and restore its code and its study afterwards."""
    backup = shutil.copytree(trained_study, trained_study.with_name("backup"), symlinks=True)
    monkeypatch.chdir(trained_study)
    monkeypatch.syspath_prepend(trained_study)
    yield trained_study
    sys.modules.pop(BLOCK, None)
    shutil.rmtree(trained_study)
    backup.rename(trained_study)


@pytest.fixture
def in_process(monkeypatch):
    """Make `ablate` train in this process. The list gets each run's environment variables."""
    slots = []

    def train(trial, slot):
        slots.append(slot)
        main(["fit", *trial.words])
        (trial.path / "finished").touch()

    monkeypatch.setattr(ablation, "_train", train)
    monkeypatch.setattr(ablation.ThreadPoolExecutor, "map", lambda _, *args: map(*args))
    return slots


def test_a_study_tabulates_the_mean_and_deviation_of_its_seeds(project):
    runs = [metrics(project / f"study/bottleneck-seed{seed}") for seed in (0, 1)]
    row = table_rows("study")["Bottleneck blocks (ours)"]
    for title, scores in {
        "mIoU": [100 * run["miou"] for run in runs],
        "road": [100 * run["per_class"]["road"] for run in runs],
    }.items():
        assert row[title] == f"{statistics.mean(scores):.1f}"
        assert row[f"{title} std"] == f"{statistics.stdev(scores):.1f}"
    weights = saved(project / "study/bottleneck-seed0")["state_dict"]
    count = sum(w.numel() for n, w in weights.items() if n.endswith(("weight", "bias")))
    assert row["parameters (M)"] == f"{count / 1e6:.2f}" and float(row["latency (ms)"]) > 0
    assert "U-Net with Bottleneck; from the recipe seg/sample" in row["marks"]
    assert (
        rf"{row['mIoU']}{{\scriptsize$\pm${row['mIoU std']}}}"
        in Path("study/table.tex").read_text()
    )
    records = wandb_records(project / "study/bottleneck-seed1")
    (start,) = [record.run for record in records if record.HasField("run")]
    assert (start.run_group, start.job_type) == ("study", "bottleneck")


def test_only_trains_its_variants_and_keeps_the_other_rows(
    ringvox, project, kitti_root, in_process
):
    study = ["ablate", "study.yaml", "--out=study", "--seeds", "0"]
    for _ in range(2):
        ringvox(*study, "--only", "baseline", *fit_options(kitti_root))
    assert len(in_process) == 1
    rows = table_rows("study")
    assert list(rows) == ["Residual blocks", "Bottleneck blocks (ours)"]
    assert rows["Bottleneck blocks (ours)"]["mIoU std"] and not rows["Residual blocks"]["mIoU std"]
    assert "other options" not in Path("study/results.md").read_text()


def test_runs_with_other_options_are_refused_or_marked(ringvox, project, kitti_root, in_process):
    study = ["ablate", "study.yaml", "--out=study", "--seeds", "0"]
    longer = [*fit_options(kitti_root), "--trainer.max_steps=3"]
    with pytest.raises(SystemExit, match=r"bottleneck-seed0 was .* options: trainer.max_steps"):
        ringvox(*study, *longer)
    assert not in_process
    ringvox(*study, "--only", "baseline", *longer)
    assert "trained with other options" in table_rows("study")["Bottleneck blocks (ours)"]["marks"]


def test_seeds_with_different_options_are_not_averaged(ringvox, project, kitti_root, in_process):
    study = ["ablate", "study.yaml", "--out=study", "--only=bottleneck", "--seeds=2"]
    ringvox(*study, *fit_options(kitti_root), "--trainer.max_steps=3")
    titles = [f"Bottleneck blocks (ours) (seed {seeds})" for seeds in ("0, 1", "2")]
    assert list(table_rows("study")) == titles


def test_a_folder_of_libraries_on_the_path_is_not_the_user_s_code(monkeypatch):
    Path("libraries/other-1.0.dist-info").mkdir(parents=True)
    Path("libraries/a_library.py").touch()
    monkeypatch.syspath_prepend(Path("libraries").absolute())
    monkeypatch.setitem(sys.modules, "a_library", importlib.import_module("a_library"))
    assert "a_library.py" not in CodeRecorder({}, Path("code")).digests
    named = {"model": {"class_path": "a_library.Network"}}
    assert "a_library.py" in CodeRecorder(named, Path("code")).digests


def test_a_recorded_file_s_name_imports_nothing(monkeypatch):
    Path("canary.py").write_text("raise SystemExit('imported')")
    monkeypatch.syspath_prepend(".")
    assert describe_changes({"canary.v2.py": "0", "canary.py": "0"}) == "canary.py"


def test_report_groups_seeds_and_takes_row_names(ringvox, project):
    runs = ["study/bottleneck-seed0", "study/bottleneck-seed1"]
    ringvox("report", *runs, "--out=grouped")
    mean = statistics.mean(100 * metrics(Path(run))["miou"] for run in runs)
    assert table_rows("grouped")["bottleneck"]["mIoU"] == f"{mean:.1f}"

    ringvox("report", *runs, "--out=named", "--names", "first", "second")
    assert list(table_rows("named")) == ["first", "second"]

    config = Path(runs[1], "config.yaml")
    config.write_text(config.read_text().replace("learning_rate: 0.01", "learning_rate: 0.02"))
    ringvox("report", *runs, "--out=apart")
    assert len(table_rows("apart")) == 2


def test_a_run_keeps_the_user_s_code_and_says_when_it_has_changed(
    ringvox, project, kitti_root, capsys
):
    run = Path("study/bottleneck-seed0")
    source = Path(f"{BLOCK}.py")
    original = source.read_text()
    assert (run / "code/step0" / source).read_text() == original
    assert not (run / "code/step0/fog.py").exists()  # which it did not import
    assert not (run / "code/step0/torch").exists()
    commands = [
        [
            "ablate",
            "study.yaml",
            "--out=study",
            "--only=bottleneck",
            "--seeds=0",
            *fit_options(kitti_root),
        ],
        ["validate", f"--ckpt_path={run}/checkpoints/last.ckpt", "--trust_checkpoint"],
        ["fit", "-c", run / "config.yaml", f"--run_dir={run}"],
    ]
    for edited in (False, True):
        source.write_text(original.replace(".relu()", ".tanh()") if edited else original)
        for command in commands:
            ringvox(*command)
            said = [line for line in "".join(capsys.readouterr()).splitlines() if "CHANGED" in line]
            assert bool(said) == edited and all(f"{BLOCK}.py" in line for line in said)
    assert "code changed since" in table_rows("study")["Bottleneck blocks (ours)"]["marks"]
    assert (run / "code/step0" / source).read_text() == original


def test_a_commit_is_dirty_if_the_file_is_edited_or_untracked(tmp_path):
    def git(*words):
        identity = ["-c", "user.name=test", "-c", "user.email=test@example.com"]
        return subprocess.check_output(["git", *identity, *words], cwd=tmp_path, text=True).strip()

    tracked, untracked, ignored = (tmp_path / f"{name}.py" for name in "abc")
    tracked.touch()
    assert git_commit(tracked) is None
    git("init", "-q")
    git("add", ".")
    git("commit", "-qm", "Start")
    untracked.touch()
    ignored.touch()
    (tmp_path / ".gitignore").write_text("c.py")
    commit = git("rev-parse", "HEAD")
    assert [*map(git_commit, (tracked, untracked, ignored))] == [commit, f"{commit}-dirty", None]
    tracked.write_text("edited = True")
    assert git_commit(tracked) == f"{commit}-dirty"


@pytest.mark.parametrize(
    ("devices", "visible", "expected"),
    [(1, None, ["0", "1", "2", "3"]), (2, "4,5,6,7", ["4,5", "6,7", "4,5", "6,7"])],
)
def test_each_run_gets_gpus_of_its_own(
    ringvox, in_process, monkeypatch, devices, visible, expected
):
    monkeypatch.setattr(ablation, "_train", lambda trial, slot: in_process.append(slot))
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 4)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    if visible:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    study = ["rapid_seg", "--out=out", "--only", "unet", "ring", "--seeds", "0", "1"]
    ringvox("ablate", *study, "--", "-c", "seg/semantickitti", f"--trainer.devices={devices}")
    assert [slot["CUDA_VISIBLE_DEVICES"] for slot in in_process] == expected


@pytest.mark.parametrize("status", [0, 1])
def test_a_slurm_array_runs_each_task_s_own_command(ringvox, status):
    root = "my $(touch hacked) 'data'"
    study = ["rapid_seg", "--out=out", "--only", "unet", "k5", "--seeds=7", "--slurm"]
    ringvox("ablate", *study, "--", "-c", "seg/semantickitti", f"--data.root={root}")
    script = Path("out/array.sbatch")
    assert {"#SBATCH --array=0-1", "#SBATCH --gpus-per-node=1"} <= {*script.read_text().split("\n")}

    Path("bin").mkdir()
    Path("bin/srun").write_text(f'#!/bin/sh\nprintf "%s\\n" "$WANDB_JOB_TYPE" "$@"\nexit {status}')
    Path("bin/srun").chmod(0o755)
    Path("out/k5-seed7").mkdir()
    path = f"{Path('bin').absolute()}:{os.environ['PATH']}"
    variables = {"PATH": path, "SLURM_ARRAY_TASK_ID": "1", "SLURM_JOB_ID": "5"}
    job = subprocess.run(["bash", script], env=variables, capture_output=True, text=True)
    job_type, *words = job.stdout.splitlines()
    assert job_type == "k5" and not Path("hacked").exists()
    assert words[-4:] == [
        f"--data.root={root}",
        "--model.network.descriptor.k=[5, 5, 5]",
        "--seed_everything=7",
        f"--run_dir={Path('out/k5-seed7').absolute()}",
    ]
    assert (job.returncode, Path("out/k5-seed7/finished").exists()) == (status, status == 0)


@pytest.mark.parametrize(
    ("name", "recipe"),
    [
        ("rapid_seg", "seg/semantickitti-paper"),
        ("pvp", "occ/openoccupancy-fusion-cpu"),
        ("joint", "joint/sample"),
    ],
)
def test_every_built_in_variant_is_made_of_real_options(ringvox, name, recipe):
    ringvox("ablate", name, "--out=out", "--seeds=0", "--slurm", "--", "-c", recipe)
    variants = ablation.read_variants(ABLATIONS / f"{name}.yaml")
    assert f"--array=0-{len(variants) - 1}\n" in Path("out/array.sbatch").read_text()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a: {model.network.varient: ring}", "In the variant a.*Did you mean variant"),
        ("a: {title: b}\nb: {}", "two rows called b"),
        ("good: {}", "has good twice"),
        ("a: {seed_everything: 3}", "sets --seed_everything itself"),
        ("../a: {}", "like `plain-name"),
    ],
)
def test_a_bad_variant_is_refused_before_anything_trains(text, message):
    Path("variants.yaml").write_text(f"good: {{}}\n{text}")
    with pytest.raises(ConfigError, match=message):
        ablation.ablate("variants.yaml", "out", ["-c", "seg/sample"])
    assert not Path("out").exists()


def test_the_example_head_and_transform_train_and_score(ringvox, project, kitti_root):
    own = ["--model.network.head=flat_head.FlatHead", "--data.train_transforms+=fog.Fog"]
    data = ["--data=SemanticKittiData", f"--data.root={kitti_root}", "--data.sweeps=0"]
    short = ["--trainer.max_steps=2", "--data.batch_size=1", "--model.network.head.width=8"]
    ringvox("fit", "-c", "occ/sample", *data, *own, *short, "--run_dir=run")
    assert json.loads(Path("run/metrics.json").read_text())["model"] == "PVP with FlatHead"
    assert saved(Path("run"))["state_dict"]["network.head.layers.0.weight"].shape[0] == 8
    with pytest.raises(SystemExit, match=r"names flat_head\.FlatHead"):
        ringvox("validate", "--ckpt_path=run/checkpoints/last.ckpt")
    with pytest.raises(SystemExit, match="head_width is only for PVP's own head"):
        ringvox("fit", "-c", "occ/sample", *own, "--model.network.head_width=8")


def test_the_example_replaces_no_file(ringvox, project):
    with pytest.raises(SystemExit, match="exists already"):
        ringvox("example", ".")
