"""The charts and tables of `ringvox report`."""

import csv
import json

import numpy as np
import pytest
from PIL import Image

from ringvox.training.run.compare import compare_runs
from ringvox.viz.charts import class_radar, range_bands


def run(car, **facts):
    """Make the metrics of an occupancy run with this IoU for cars."""
    bands = {"0-10m": {"iou": 0.5, "miou": car}, "50m+": {"iou": None, "miou": None}}
    per_class = {"car": car, "bus": None, "road": 0.7, "tree": 0.1}
    return {"per_class": per_class, "by_range": bands, "frames": 3, "benchmark": "b"} | facts


def test_the_radar_chart_draws_each_run_as_a_closed_line_over_the_scored_classes():
    figure = class_radar({"_first": run(0.2), "second": run(0.4, densified=True)})
    (axes,) = figure.axes
    assert [label.get_text() for label in axes.get_xticklabels()] == ["car", "road", "tree"]
    assert [list(line.get_ydata()) for line in axes.lines] == [[c, 0.7, 0.1, c] for c in (0.2, 0.4)]
    assert [text.get_text() for text in figure.legends[0].texts] == [
        "_first (frames: 3)",
        "second (frames: 3; not the benchmark's labels)",
    ]


def test_a_range_band_without_voxels_is_a_gap_in_the_chart():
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


def test_every_table_format_has_the_scores_and_marks_with_names_escaped(tmp_path):
    base = {"benchmark": "folder", "split": "val", "frames": 3, "expected_frames": 3}
    first = {"miou": 0.5, "per_class": {"traffic_cone": 0.70004, "50%": None}, "tta": 8}
    second = {"miou": 0.4, "per_class": {"50%": 0.1, "traffic_cone": 0.7}, "synthetic": True}
    runs = {"=a|b": base | first, "c": base | second | {"expected_frames": 9}}
    for name, metrics in runs.items():
        (tmp_path / name).write_text(json.dumps(metrics))
    written = compare_runs([str(tmp_path / name) for name in runs], str(tmp_path / "out"))
    lines = {path.name: path.read_bytes().decode("latin-1").splitlines() for path in written}

    assert lines["table.md"] == [
        "| run | split | frames | marks | mIoU | traffic_cone | 50% |",
        "| --- | --- | --- | --- | ---: | ---: | ---: |",
        r"| =a\|b | val | 3 | TTA x8 | **50.0** | **70.0** | - |",
        "| c | val | 3 | synthetic; incomplete | 40.0 | **70.0** | **10.0** |",
    ]
    assert list(csv.reader(lines["table.csv"]))[1] == [
        "'=a|b",
        "val",
        "3",
        "TTA x8",
        "50.0",
        "70.0",
        "",
    ]
    latex = lines["table.tex"]
    assert latex[3].endswith(r"\rotatebox{90}{traffic\_cone} & \rotatebox{90}{50\%} \\")
    assert latex[5] == r"=a\textbar{}b & TTA x8 & \textbf{50.0} & \textbf{70.0} & - \\"
    assert "All rows: split: val; frames: 3." in latex[-2]
    assert lines["class_radar.pdf"][0].startswith("%PDF")
