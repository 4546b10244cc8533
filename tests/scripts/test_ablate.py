"""scripts/ablate.py, and the lists of variants in scripts/ablations."""

import runpy

import pytest
from run_helpers import CHECKOUT, metrics, saved, wandb_records

from ringvox.errors import ConfigError

RAPID_SEG_VARIANTS = CHECKOUT / "scripts/ablations/rapid_seg.yaml"
PVP_VARIANTS = CHECKOUT / "scripts/ablations/pvp.yaml"
ablate = runpy.run_path(str(CHECKOUT / "scripts/ablate.py"))


def test_the_table_gives_the_mean_and_the_sample_standard_deviation():
    facts = {"frames": 3, "expected_frames": 4071, "synthetic": False}
    text = ablate["markdown_table"]({"a": [facts | {"miou": miou} for miou in (0.1, 0.2, 0.6)]})
    assert "| a | 30.0 ± 26.5 | 10.0, 20.0, 60.0 |" in text
    assert "3 of 4,071 frames" in text


def test_the_mean_over_seeds_skips_missing_scores():
    runs = [{"frames": 3, "per_class": {"a": iou, "b": None}} for iou in (0.25, None, 0.75)]
    assert ablate["mean_over_seeds"](runs) == {"frames": 3, "per_class": {"a": 0.5, "b": None}}


def test_every_pvp_variant_is_made_of_real_options(ringvox, capsys):
    configs = set()
    for options in ablate["read_variants"](PVP_VARIANTS, None).values():
        with pytest.raises(SystemExit, match="0"):
            ringvox("fit", "-c", "occ/openoccupancy-fusion-cpu", *options, "--print_config")
        configs.add(capsys.readouterr().out)
    assert len(configs) == 21
    assert sum("additions: false" in config for config in configs) == 4


def test_variants_become_command_line_options():
    variants = ablate["read_variants"](RAPID_SEG_VARIANTS, ["pdd-k7", "no-attention"])
    assert variants == {
        "pdd-k7": ["--model.network.variant=pdd", "--model.network.descriptor.k=[7, 7, 7]"],
        "no-attention": ["--model.network.attention=false"],
    }
    with pytest.raises(ConfigError, match="no variant k9"):
        ablate["read_variants"](RAPID_SEG_VARIANTS, ["k9"])


def test_a_variant_is_trained_once_and_logged_in_the_study_s_wandb_group(
    kitti_root, tmp_path, capsys
):
    out = tmp_path / "my-study"
    study = [str(RAPID_SEG_VARIANTS), "--only", "pdd-k5", "--seeds", "4", f"--out={out}"]
    fit_options = ["-c", "seg/sample", f"--data.root={kitti_root}", "--trainer.max_steps=2"]
    for _ in range(2):
        ablate["main"]([*study, "--", *fit_options])
    run = out / "pdd-k5-seed4"
    assert f"| pdd-k5 | {100 * metrics(run)['miou']:.1f} |" in capsys.readouterr().out

    network = saved(run)["ringvox"]["model"]["network"]["init_args"]
    assert network["variant"] == "pdd"
    assert network["descriptor"]["k"] == [5, 5, 5]
    (start,) = [record.run for record in wandb_records(run) if record.HasField("run")]
    assert (start.run_group, start.job_type) == ("my-study", "pdd-k5")

    with pytest.raises(ConfigError, match="other options"):
        ablate["main"]([*study, "--", *fit_options, "--trainer.max_steps=3"])
