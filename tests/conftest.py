"""Settings and fixtures that all tests share."""

import os

os.environ |= {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false", "OMP_NUM_THREADS": "1"}

import torch

os.environ["TRITON_INTERPRET"] = "0" if torch.cuda.is_available() else "1"  # read on its import

import gc
import shutil
from contextlib import contextmanager
from pathlib import Path
from unittest.mock import patch

import pytest
from hypothesis import settings

from ringvox import devices
from ringvox.cli import main
from ringvox.datasets.nuscenes import sample as nuscenes
from ringvox.datasets.semantickitti import sample as semantickitti
from ringvox.sparse import use_backend
from ringvox.training.run import reporting
from ringvox.training.run.tracking import Tracker

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=25, database=None)
settings.load_profile("seeded")


def pytest_configure(config):
    # In pyproject.toml, this would import Lightning, and with it Triton, before the setting above.
    ignored = "ignore::lightning.fabric.utilities.warnings.PossibleUserWarning"
    config.addinivalue_line("filterwarnings", ignored)


def pytest_collection_finish():
    # Spare the garbage collector from rescanning torch's and Lightning's long-lived objects.
    gc.freeze()
    gc.set_threshold(20_000)


@pytest.fixture(autouse=True, scope="session")
def _temporary_cache(tmp_path_factory):
    """Keep the tests out of the user's own cache folder."""
    os.environ["XDG_CACHE_HOME"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(autouse=True, scope="session")
def with_pictures():
    """A context manager that lets a run draw its charts and pictures.

    They take half of a short run's time, so they are switched off everywhere else.
    """

    @contextmanager
    def drawing(charts=reporting.write_charts, scene=Tracker.log_scene):
        with (
            patch.object(reporting, "write_charts", charts),
            patch.object(Tracker, "log_scene", scene),
        ):
            yield

    with drawing(lambda *_: {}, lambda *_: None):
        yield drawing


@pytest.fixture(autouse=True)
def _seeded():
    """Start each test with the same random seed and sparse back end."""
    torch.manual_seed(0)
    use_backend("auto")


@pytest.fixture(params=["cpu", "cuda" if torch.cuda.is_available() else "cpu-as-gpu"])
def device(request, monkeypatch):
    """Run a test on the CPU and on the GPU. If there is no GPU, the CPU runs the GPU's code."""
    torch.backends.cudnn.allow_tf32 = False
    if request.param == "cpu-as-gpu":
        monkeypatch.setattr(devices, "HOST_DEVICES", set())
    return request.param.removesuffix("-as-gpu")


@pytest.fixture(scope="session")
def kitti_root(tmp_path_factory):
    """A small generated SemanticKITTI root, whose path has a space in it. Do not change it."""
    folder = tmp_path_factory.mktemp("velodyne data")
    semantickitti.write(folder, columns=64)
    return folder / "semantickitti"


@pytest.fixture(scope="session")
def nuscenes_root(tmp_path_factory):
    """A small generated nuScenes root, with occupancy labels beside it. Do not change it."""
    folder = tmp_path_factory.mktemp("generated")
    nuscenes.write(folder, columns=64)
    return folder / "nuscenes"


@pytest.fixture
def kitti_copy(kitti_root, tmp_path):
    """A copy of `kitti_root` that the test may damage."""
    return shutil.copytree(kitti_root, tmp_path / "semantickitti")


@pytest.fixture
def nuscenes_copy(nuscenes_root, tmp_path):
    """A copy of `nuscenes_root` and its occupancy labels that the test may damage."""
    return shutil.copytree(nuscenes_root.parent, tmp_path / "copy") / "nuscenes"


@pytest.fixture(scope="session")
def real_data():
    """The folder of real frames that RINGVOX_REAL_DATA names. Without one, the test is skipped."""
    folder = os.environ.get("RINGVOX_REAL_DATA")
    if not folder:
        pytest.skip("RINGVOX_REAL_DATA does not name a folder of real frames")
    return Path(folder).absolute()


@pytest.fixture(scope="session")
def ringvox():
    """A function that runs the real command line in this process."""
    return lambda *args: main([str(arg) for arg in args])


@pytest.fixture
def limit_devkit_to(monkeypatch):
    """A function that makes nuscenes-devkit's evaluator expect only the scenes of one root."""
    from nuscenes.eval.lidarseg import utils

    def limit(devkit):
        present = {scene["name"] for scene in devkit.scene}
        splits = {name: present & set(full) for name, full in utils.create_splits_scenes().items()}
        monkeypatch.setattr(utils, "create_splits_scenes", lambda verbose: splits)
        return devkit

    return limit
