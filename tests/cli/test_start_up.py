"""What a run asks of the file system before its first step."""

import os
from collections import Counter
from pathlib import Path

import pytest

from ringvox.training import LidarData, data


@pytest.mark.parametrize("task", ["seg", "occ"])
def test_each_file_is_looked_at_once_and_not_on_resuming(task, options, ringvox, monkeypatch):
    asked, stat, check = Counter(), os.stat, LidarData.check

    def counting(path, **options):
        asked[str(path)] += Path(path).suffix in (".bin", ".label", ".npy")
        return stat(path, **options)

    def counted(self, *args):
        self._opened.clear()  # so that opening the splits counts too
        with monkeypatch.context() as patch:
            patch.setattr(os, "stat", counting)
            return check(self, *args)

    monkeypatch.setattr(LidarData, "check", counted)
    monkeypatch.setattr(data.Reader, "screen", lambda *_: [])  # which reads a few frames
    fit = [
        "fit",
        *options[task],
        "--trainer.max_steps=1",
        "--trainer.limit_val_batches=0",
        "--run_dir=run",
    ]
    ringvox(*fit)
    assert len(+asked) > 20 and max(asked.values()) == 1
    asked.clear()
    ringvox(*fit)
    assert not +asked
