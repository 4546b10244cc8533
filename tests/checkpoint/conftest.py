import pytest
from published_files import save


@pytest.fixture(autouse=True)
def _away_from_the_checkout(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def imported(ringvox):
    """A function that imports a tiny network of a toolbox, and returns the checkpoint's path."""

    def convert(layout):
        ringvox("import", save(layout, f"{layout}.pth"), "--out", f"{layout}.ckpt")
        return f"{layout}.ckpt"

    return convert
