import json
import multiprocessing
import os
import sys
from dataclasses import fields

import numpy as np
import pytest

from ringvox.datasets.nuscenes import drive as nuscenes_drive
from ringvox.datasets.nuscenes.drive import NuScenesIndex, load_index, official_scenes
from ringvox.errors import DataError

VERSION = "v1.0-mini"


@pytest.fixture
def builds(tmp_path, monkeypatch):
    """A function that counts how often any process has built the index, in a new cache."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    open_tables, log = nuscenes_drive._index_arrays, tmp_path / "builds"
    log.touch()

    def counted(*args):
        with log.open("a") as file:
            file.write(".")
        return open_tables(*args)

    monkeypatch.setattr(nuscenes_drive, "_index_arrays", counted)
    return lambda: len(log.read_text())


def reopen(root):
    nuscenes_drive._load_index.cache_clear()
    return load_index(root, VERSION)


def test_the_cached_index_equals_the_built_one_and_the_root_is_unchanged(nuscenes_copy, builds):
    before = set(nuscenes_copy.rglob("*"))
    built, cached = reopen(nuscenes_copy), reopen(nuscenes_copy)
    for field in fields(NuScenesIndex):
        np.testing.assert_array_equal(getattr(cached, field.name), getattr(built, field.name))
    assert builds() == 1 and set(nuscenes_copy.rglob("*")) == before


def test_editing_a_table_renews_the_index_even_at_the_same_size_and_mtime(nuscenes_copy, builds):
    table = nuscenes_copy / VERSION / "sample_data.json"
    old, state = load_index(nuscenes_copy, VERSION), table.stat()
    table.write_text(table.read_text().replace("sweeps/", "sweepz/"))
    os.utime(table, ns=(state.st_atime_ns, state.st_mtime_ns))
    assert old.filenames[0].startswith(b"sweeps/")
    assert load_index(nuscenes_copy, VERSION).filenames[0].startswith(b"sweepz/")


def test_a_damaged_or_unwritable_cache_only_costs_time(
    nuscenes_copy, builds, tmp_path, monkeypatch
):
    expected = reopen(nuscenes_copy).key_frames
    (cache,) = tmp_path.glob("cache/**/*.npz")
    cache.write_bytes(cache.read_bytes()[:999])
    assert reopen(nuscenes_copy).key_frames == expected
    monkeypatch.setenv("XDG_CACHE_HOME", str(cache))  # a file, so no folder can be made
    assert reopen(nuscenes_copy).key_frames == expected and builds() == 3


def test_ranks_that_start_together_build_the_index_once(nuscenes_copy, builds):
    fork = multiprocessing.get_context("fork")
    ranks = [fork.Process(target=reopen, args=[nuscenes_copy], daemon=True) for _ in range(4)]
    for rank in ranks:
        rank.start()
    for rank in ranks:
        rank.join(timeout=120)
    assert [rank.exitcode for rank in ranks] == [0] * 4 and builds() == 1


def test_tables_without_cameras_still_open(nuscenes_copy):
    table = nuscenes_copy / VERSION / "sample_data.json"
    table.write_text(json.dumps([r for r in json.loads(table.read_text()) if not r["width"]]))
    assert (load_index(nuscenes_copy, VERSION).image_rows == -1).all()


def test_the_splits_equal_the_devkit_s_and_only_trainval_imports_the_devkit(monkeypatch):
    official = pytest.importorskip("nuscenes.utils.splits").create_splits_scenes()
    assert (official_scenes("v1.0-trainval") | official_scenes(VERSION)).items() <= official.items()
    monkeypatch.setitem(sys.modules, "nuscenes.utils.splits", None)
    assert len(official_scenes(VERSION)) == 2
    with pytest.raises(DataError, match="pip install --no-deps nuscenes-devkit"):
        official_scenes("v1.0-trainval")
