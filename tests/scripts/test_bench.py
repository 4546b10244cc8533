"""The benchmarks run and check their runners. Nothing here looks at a time."""

import runpy
from pathlib import Path

import pytest

from ringvox.errors import RingvoxError
from ringvox.sparse import numba_backend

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


def test_each_part_is_put_beside_its_plain_form(bench, capsys):
    bench("maps", "descriptor", "scoring", "twins")
    printed = capsys.readouterr().out
    assert "| losses | training step |" in printed
    assert all(
        f"ringvox | {peer} |" in printed for peer in ("27 searchsorted", "cKDTree", "bincount")
    )


def test_a_wrong_kernel_is_not_timed(bench, monkeypatch):
    correlate = numba_backend._correlate
    monkeypatch.setattr(numba_backend, "_correlate", lambda *args: 1.01 * correlate(*args))
    with pytest.raises(RingvoxError, match="disagrees"):
        bench("layers")
