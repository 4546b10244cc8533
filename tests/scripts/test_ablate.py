import json
import runpy
from pathlib import Path

import pytest
import torch

from ringvox.errors import ConfigError

SCRIPTS = Path(__file__).parents[2] / "scripts"
VARIANTS = SCRIPTS / "ablations/rapid_seg.yaml"
ablate = runpy.run_path(str(SCRIPTS / "ablate.py"))


def test_the_table_gives_the_mean_and_the_sample_deviation():
    facts = {"frames": 3, "expected_frames": 4071, "synthetic": False}
    text = ablate["table"]({"a": [facts | {"miou": miou} for miou in (0.1, 0.2, 0.6)]})
    assert "| a | 30.0 ± 26.5 | 10.0, 20.0, 60.0 |" in text
    assert "3 of 4,071 frames" in text


def test_the_charts_get_each_score_s_mean():
    runs = [{"frames": 3, "per_class": {"a": iou, "b": None}} for iou in (0.25, None, 0.75)]
    assert ablate["mean_of"](runs) == {"frames": 3, "per_class": {"a": 0.5, "b": None}}


def test_every_pvp_variant_is_made_of_real_options(ringvox, capsys):
    configs = set()
    for options in ablate["read_variants"](SCRIPTS / "ablations/pvp.yaml", None).values():
        with pytest.raises(SystemExit, match="0"):
            ringvox("fit", "-c", "occ/openoccupancy-fusion-cpu", *options, "--print_config")
        configs.add(capsys.readouterr().out)
    assert len(configs) == 21 and sum("additions: false" in config for config in configs) == 4


def test_variants_become_options():
    variants = ablate["read_variants"](VARIANTS, ["pdd-k7", "no-attention"])
    assert variants == {
        "pdd-k7": ["--model.network.variant=pdd", "--model.network.descriptor.k=[7, 7, 7]"],
        "no-attention": ["--model.network.attention=false"],
    }
    with pytest.raises(ConfigError, match="no variant k9"):
        ablate["read_variants"](VARIANTS, ["k9"])


def test_a_run_is_trained_once_in_a_wandb_group(kitti_root, tmp_path, capsys):
    out = tmp_path / "my-study"
    args = [str(VARIANTS), "--only", "pdd-k5", "--seeds", "4", f"--out={out}", "--"]
    args += ["-c", "seg/sample", f"--data.root={kitti_root}", "--trainer.max_steps=2"]
    for _ in range(2):
        ablate["main"](args)
    run = out / "pdd-k5-seed4"
    miou = json.loads((run / "metrics.json").read_text())["miou"]
    assert f"| pdd-k5 | {100 * miou:.1f} |" in capsys.readouterr().out
    network = torch.load(run / "checkpoints/last.ckpt")["ringvox"]["model"]["network"]["init_args"]
    assert (network["variant"], network["descriptor"]["k"]) == ("pdd", [5, 5, 5])
    (log,) = run.glob("wandb/offline-run-*/*.wandb")
    from wandb.proto.wandb_internal_pb2 import RunRecord

    for field in (RunRecord(run_group="my-study"), RunRecord(job_type="pdd-k5")):
        assert field.SerializeToString() in log.read_bytes()
    with pytest.raises(ConfigError, match="other options"):
        ablate["main"]([*args, "--trainer.max_steps=3"])
