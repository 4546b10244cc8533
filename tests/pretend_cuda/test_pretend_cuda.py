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
@pytest.mark.parametrize(("case", "operations", "waits"), [("ring", 1600, 12), ("pvp", 3600, 20)])
def test_a_pass_on_several_ranks_has_few_operations_and_waits(outcomes, case, operations, waits):
    counts = outcomes[f"paper-size {case}"]
    assert "error" not in counts, counts["error"]
    assert counts["operations"].pop("nccl") > 100  # the norms are synchronised
    assert sum(counts["operations"].values()) <= operations, counts
    assert sum(counts["waits"].values()) <= waits, counts


def test_the_pretend_device_refuses_long_half_sums_and_mixed_devices(outcomes):
    assert "adds 1000 terms in torch.bfloat16" in outcomes["half sum"]["error"]
    assert "on both cuda:0 and the CPU" in outcomes["mixed devices"]["error"]
