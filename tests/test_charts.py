import json

import numpy as np
import pytest
from PIL import Image

from ringvox.viz.charts import class_radar, range_bands


def run(car, **facts):
    bands = {"0-10m": {"iou": 0.5, "miou": car}, "50m+": {"iou": None, "miou": None}}
    per_class = {"car": car, "bus": None, "road": 0.7, "tree": 0.1}
    return {"per_class": per_class, "by_range": bands, "frames": 3, "benchmark": "b"} | facts


def test_each_run_is_a_closed_ring_over_the_scored_classes():
    figure = class_radar({"_first": run(0.2), "second": run(0.4, densified=True)})
    (axes,) = figure.axes
    assert [label.get_text() for label in axes.get_xticklabels()] == ["car", "road", "tree"]
    assert [list(line.get_ydata()) for line in axes.lines] == [[c, 0.7, 0.1, c] for c in (0.2, 0.4)]
    assert [text.get_text() for text in figure.legends[0].texts] == [
        "_first (frames: 3)",
        "second (frames: 3; not the benchmark's labels)",
    ]


def test_a_band_without_voxels_is_a_gap():
    iou, miou = range_bands({"a": run(0.2)}).axes
    np.testing.assert_array_equal(iou.lines[0].get_ydata(), [0.5, np.nan])
    np.testing.assert_array_equal(miou.lines[0].get_ydata(), [0.2, np.nan])


def test_report_overlays_runs_whatever_their_names(ringvox, tmp_path):
    folders = [tmp_path / name / "run" for name in (r"$\bad{$", "b", "c")]
    for folder, metrics in zip(folders, [run(0.2), run(0.4), run(0.4, benchmark="x")], strict=True):
        folder.mkdir(parents=True)
        (folder / "metrics.json").write_text(json.dumps(metrics))
    ringvox("report", *folders[:2], "--out", tmp_path / "out")
    for name in ("class_radar", "range_bands"):
        colours = {
            colour[:3] for _, colour in Image.open(tmp_path / f"out/{name}.png").getcolors(2**24)
        }
        assert {(31, 119, 180), (255, 127, 14)} <= colours  # matplotlib's first two
        assert list(tmp_path.glob(f"out/wandb/offline-run-*/files/media/images/report/{name}*.png"))
    with pytest.raises(SystemExit, match="on b and x"):
        ringvox("report", *folders, "--out", tmp_path / "out")
    with pytest.raises(SystemExit, match=r"metrics\.json is missing"):
        ringvox("report", tmp_path, "--out", tmp_path / "out")
