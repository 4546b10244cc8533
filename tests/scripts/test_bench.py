"""Checks that the benchmarks run, and refuse to time wrong results. No test looks at a time."""

import importlib
import re
import runpy
from functools import partial
from pathlib import Path

import pytest
import torch

from ringvox.errors import RingvoxError
from ringvox.sparse import VoxelSet, convolve, numba_backend

BENCH = Path(__file__).parents[2] / "scripts/bench"


@pytest.fixture
def bench(kitti_root, nuscenes_root, tmp_path, monkeypatch):
    for root in (kitti_root, nuscenes_root):
        (tmp_path / root.name).symlink_to(root)
    monkeypatch.syspath_prepend(BENCH)
    main = runpy.run_path(str(BENCH / "__main__.py"))["main"]
    return lambda *sections: main(
        [f"--data={tmp_path}", "--device=cpu", "--seconds=0", "--only", *sections]
    )


def test_each_optimised_part_is_compared_with_its_plain_form(bench, capsys):
    bench("maps", "descriptor", "scoring", "twins")
    printed = capsys.readouterr().out
    assert "| trilinear sampling | PVP's prediction |" in printed
    assert all(
        f"ringvox | {peer} |" in printed for peer in ("27 searchsorted", "cKDTree", "bincount")
    )


def test_a_model_is_timed_through_fit_predict_and_label(bench, capsys, monkeypatch):
    calls = importlib.import_module("calls")
    monkeypatch.setitem(calls.MODELS, "tiny", ("seg/semantickitti-cpu", {"variant": "unet"}))
    monkeypatch.setattr(calls, "in_new_process", lambda function, *args: function(*args))
    monkeypatch.setattr(calls, "_time_python", lambda *args: 1.0)
    monkeypatch.setenv("WANDB_MODE", "offline")  # so that it is restored
    bench("calls", "--models", "tiny")
    header, _, row = capsys.readouterr().out.splitlines()[-3:]
    assert "| step | peak GB | forward | predict | label |" in header and row.count("x)") == 4


def test_labelling_a_drive_is_timed_for_each_kind_of_output(bench, kitti_root, tmp_path, capsys):
    (tmp_path / "drive").symlink_to(kitti_root / "sequences/08/velodyne")
    checkpoint = BENCH.parents[1] / "tests/released/0.2.0/seg/checkpoints/last.ckpt"
    bench("drive", "--models", str(checkpoint))
    header, _, row = capsys.readouterr().out.splitlines()[-3:]
    assert header == "| model | folder | MCAP | MCAP and map |"
    assert re.fullmatch(r"\| \S+( \| [\d,]+){3} \|", row)


def test_an_onnx_file_is_timed_beside_ringvox_and_in_a_new_process(bench, capsys, monkeypatch):
    pytest.importorskip("onnxscript")
    exported = importlib.import_module("exported")
    monkeypatch.setattr(exported, "in_new_process", lambda function, *args: function(*args))
    monkeypatch.setenv("WANDB_MODE", "offline")  # so that it is restored
    released = BENCH.parents[1] / "tests/released"
    models = "0.2.0/cameras", "0.3.0/imported"
    bench("onnx", "--models", *(str(released / each / "checkpoints/last.ckpt") for each in models))
    printed = capsys.readouterr()
    header, _, row = printed.out.splitlines()[-3:]
    assert header == "| model | ringvox | ONNX | first label, cold | peak GB | file MB |"
    assert "imported" in row and row.count(" ms") == 3 and "has cameras" in printed.err


def test_a_sparse_convolution_counts_two_flops_for_each_multiply_add(bench):
    voxels = VoxelSet.full(1, (1, 1, 4), (0, 0, 0), torch.device("cpu"))
    job = partial(convolve, torch.ones(4, 5), torch.ones(27, 5, 7), voxels.kernel_map((3, 3, 3)))
    assert importlib.import_module("measure").count_flops(job) == 2 * (4 + 3 + 3) * 5 * 7


def test_a_wrong_kernel_is_not_timed(bench, monkeypatch):
    gradient = numba_backend._weight_gradient
    monkeypatch.setattr(numba_backend, "_weight_gradient", lambda *args: 1.01 * gradient(*args))
    with pytest.raises(RingvoxError, match="disagrees"):
        bench("layers")
