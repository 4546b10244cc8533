import csv
import json

import pytest


@pytest.fixture
def tables(ringvox, tmp_path):
    base = {"benchmark": "folder", "split": "val", "frames": 3, "expected_frames": 3}
    runs = {
        "=a|b": base | {"miou": 0.5, "per_class": {"traffic_cone": 0.70004, "50%": None}, "tta": 8},
        "c": base
        | {
            "miou": 0.4,
            "per_class": {"50%": 0.1, "traffic_cone": 0.7},
            "expected_frames": 9,
            "synthetic": True,
        },
    }
    for name, metrics in runs.items():
        (tmp_path / name).write_text(json.dumps(metrics))
    ringvox("report", *(tmp_path / name for name in runs), "--out", tmp_path / "out")
    return lambda name: (tmp_path / "out" / name).read_bytes().decode("latin-1").splitlines()


def test_each_form_has_the_scores_the_best_and_the_marks(tables):
    assert tables("table.md") == [
        "| run | split | frames | marks | mIoU | traffic_cone | 50% |",
        "| --- | --- | --- | --- | ---: | ---: | ---: |",
        r"| =a\|b | val | 3 | TTA x8 | **50.0** | **70.0** | - |",
        "| c | val | 3 | synthetic; incomplete | 40.0 | **70.0** | **10.0** |",
    ]
    assert list(csv.reader(tables("table.csv")))[1] == [
        "'=a|b",
        "val",
        "3",
        "TTA x8",
        "50.0",
        "70.0",
        "",
    ]
    latex = tables("table.tex")
    assert latex[3].endswith(r"\rotatebox{90}{traffic\_cone} & \rotatebox{90}{50\%} \\")
    assert latex[5] == r"=a\textbar{}b & val & 3 & TTA x8 & \textbf{50.0} & \textbf{70.0} & - \\"
    assert tables("class_radar.pdf")[0].startswith("%PDF")
