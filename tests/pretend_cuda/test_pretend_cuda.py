"""Runs the code for GPUs on a pretend CUDA device, under CUDA's own autocast rules."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

HERE = Path(__file__).parent
pytestmark = pytest.mark.skipif(
    torch.cuda.is_available() or not torch.version.cuda or not shutil.which("cc"),
    reason="it needs torch's CUDA build, a C compiler, and no real GPU",
)


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    library = tmp_path_factory.mktemp("pretend") / "no_streams.so"
    subprocess.run(["cc", "-shared", "-fPIC", HERE / "no_streams.c", "-o", library], check=True)
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(HERE.parent), *sys.path])}
    command = [sys.executable, HERE / "passes.py", library]
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout.splitlines()[-1])


@pytest.mark.parametrize(
    "case",
    [
        "autoencoder",
        "ring",
        "class",
        "litept",
        "ancestors",
        "pvp",
        "fusion",
        "joint",
        "float16 autoencoder",
        "float16 joint",
    ],
)
def test_training_evaluation_and_scoring_stay_on_the_device_and_sum_in_float32(outcomes, case):
    assert outcomes[case] == {"frames": 1}, outcomes[case].get("error")


# The limits on operations are a fifth above the counts on torch 2.14, since another torch may split
# them differently. Waits come from our own code, so a new torch is no reason to allow more.
@pytest.mark.parametrize(("case", "plain", "replayed"), [("ring", 1650, 235), ("pvp", 3250, 165)])
def test_a_training_pass_has_few_operations_and_one_wait(outcomes, case, plain, replayed):
    counts = outcomes[f"paper-size {case}"]
    assert "error" not in counts, counts["error"]
    assert counts["plain"]["operations"].pop("nccl") > 100  # the norms are synchronised
    assert counts["replayed"]["operations"]["replay"] == 2
    for path, most in (("plain", plain), ("replayed", replayed)):
        assert sum(counts[path]["operations"].values()) <= most, counts
        assert sum(counts[path]["waits"].values()) == 1, counts


@pytest.mark.parametrize(("model", "waits"), [("R", 2), ("C", 2), ("PVP", 4)])
def test_a_prediction_is_one_graph_and_a_few_waits(outcomes, model, waits):
    counts = outcomes[f"{model}'s prediction"]
    assert "error" not in counts, counts["error"]
    assert (counts["operations"]["replay"], sum(counts["waits"].values())) == (1, waits), counts


def checked(outcome, tolerance=1e-4):
    """Require that a case gave its plain twin's results."""
    assert "said" in outcome, outcome["error"]
    assert outcome["error"] < tolerance, outcome
    return outcome


@pytest.mark.parametrize(
    "case",
    [
        *("ring", "class", "pvp", "C's prediction", "PVP's prediction"),
        *("with new weights", "with a new setting", "with a changed list"),
        *("under Lightning", "on several ranks"),
    ],
)
def test_replay_gives_the_plain_results_on_batches_that_it_did_not_capture(outcomes, case):
    # The plain twin's norms sum in another way, which RAPiD's nearly constant channels magnify.
    outcome = checked(outcomes[f"replayed {case}"], 0.03 if case in ("ring", "class") else 1e-4)
    assert outcome["said"].startswith("on for") and "off" not in outcome["said"]
    assert outcome["replays"] > outcome["captures"] > 0


def test_a_batch_that_was_indexed_ahead_is_not_indexed_again(outcomes):
    assert outcomes["replayed under Lightning"]["indexed"] == [10, 10]


def test_several_ranks_replay_only_if_asked_and_pad_to_the_largest_batch(outcomes):
    outcome = outcomes["replayed on several ranks"]
    assert outcome["by default"] == 0 and min(outcome["bucket"]) > 2000


@pytest.mark.parametrize(
    ("case", "reason"),
    [
        ("hook", "a module has a hook"),
        ("block", "OwnBlock is not ringvox's own"),
        ("pruning", "a module has a hook"),
        ("norm", "a BatchNorm1d in Sequential is not ringvox's own"),
        ("padded gradient", "they disagree"),
        ("wait", "waits for the GPU"),
        ("result", "they disagree"),
        ("gradient", "they disagree"),
    ],
)
def test_a_run_that_cannot_replay_says_why_and_goes_on_unharmed(outcomes, case, reason):
    said = checked(outcomes[f"refused {case}"])["said"]
    assert "off for training" in said and reason in said


def test_the_pretend_device_refuses_long_half_sums_and_mixed_devices(outcomes):
    assert "adds 1000 terms in torch.bfloat16" in outcomes["half sum"]["error"]
    assert "on both cuda:0 and the CPU" in outcomes["mixed devices"]["error"]
