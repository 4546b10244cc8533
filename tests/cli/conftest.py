import pytest


@pytest.fixture(autouse=True)
def _away_from_the_checkout(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="session")
def options(kitti_root, nuscenes_root):
    """For each task, `fit` options that learn a little in seconds."""
    common = ["--trainer.log_every_n_steps=1", "--data.epoch_size=8", "--data.batch_size=2"]
    return {
        "seg": ["-c", "seg/sample", f"--data.root={kitti_root}", "--trainer.max_steps=10", *common],
        "occ": [
            *(
                "-c",
                "occ/sample",
                f"--data.root={nuscenes_root}",
                "--trainer.max_steps=30",
                *common,
            ),
            "--model.network.polar_shape=[64, 64, 40]",
            "--data.epoch_size=60",
            "--model.network.trained_blocks=0.03",
            "--model.network.trained_voxels=2048",
            "--model.network.split_threshold=0.6",
        ],
        "joint": [
            *("-c", "joint/sample", f"--data.root={kitti_root}", "--trainer.max_steps=24", *common),
            "--model.network.occ.polar_shape=[64, 64, 32]",
            "--data.epoch_size=24",
            "--model.network.occ.trained_blocks=0.05",
            "--model.network.occ.trained_voxels=2048",
            "--model.network.occ.split_threshold=0.9",
            "--model.network.occ.occupied_threshold=0.2",
        ],
    }


@pytest.fixture(scope="session")
def trained(ringvox, options, tmp_path_factory, with_pictures):
    """The directory of a finished run of a task."""
    runs = {}

    def run_of(task):
        if task not in runs:
            runs[task] = tmp_path_factory.mktemp(task)
            with with_pictures():
                ringvox("fit", *options[task], "--run_dir", runs[task])
        return runs[task]

    return run_of
