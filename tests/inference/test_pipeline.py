"""The threads of `label` and `predict`, which must give what one thread gives."""

import copy
import threading
from pathlib import Path

import numpy as np
import pytest
import torch

pytest.importorskip("kiss_icp")
from drive_files import generated, save_drive, save_folder

import ringvox as package
from ringvox.datasets import SemanticKittiReader
from ringvox.errors import WriteError
from ringvox.inference.live import DriveLabeller
from ringvox.inference.outputs.folder import FolderOutput
from ringvox.inference.workers import Workers
from ringvox.pipeline import Worker, ahead


@pytest.fixture
def threads():
    """A function that sets torch's number of threads until the test ends."""
    yield torch.set_num_threads
    torch.set_num_threads(1)


def contents(folder):
    files = (path for path in Path(folder).rglob("*") if path.is_file() and path.suffix != ".json")
    return {path.relative_to(folder): path.read_bytes() for path in files}


@pytest.mark.parametrize(("source", "out"), [("scans", "copies"), ("sqlite", "drive.mcap")])
def test_two_threads_write_and_say_what_one_does(source, out, predictor, threads, capsys):
    drive = generated()
    save_drive("sqlite", drive.scans, drive.times)
    save_folder("scans", drive.scans)
    Path("scans/000002.bin").write_bytes(b"cut off")
    results = []
    for count in (1, 2):
        threads(count)
        Path(str(count)).mkdir()
        result = package.label(predictor, source, f"{count}/{out}", map=f"{count}/map.ply")
        results.append((result.labelled, result.failed, capsys.readouterr(), contents(str(count))))
        assert torch.get_num_threads() == count
    assert results[0] == results[1]
    assert results[0][0] == {"scans": 5, "sqlite": 6}[source]


def test_separate_files_are_shared_among_the_models_too(predictor, threads):
    for name, scan in zip("abcd", generated().scans, strict=False):
        save_folder("scans", [scan], f"{name}.bin")
    Path("scans/b.bin").write_bytes(b"cut off")
    expected = package.label(predictor, "scans", "one")
    used = set()
    hook = predictor.network.register_forward_hook(lambda *_: used.add(threading.get_ident()))
    threads(2)
    with hook:
        result = package.label(predictor, "scans", "two")
    assert (result.labelled, result.failed, len(used)) == (3, expected.failed, 2)
    assert contents("two") == contents("one")


@pytest.mark.usefixtures("seen")
def test_label_reads_only_a_few_scans_ahead_and_stops_its_threads(predictor, threads, monkeypatch):
    save_folder("scans", generated().scans * 4)
    taken, leads = [], []
    take = DriveLabeller.take

    def write(_output, scan, _result):
        leads.append(len(taken) - scan.number)
        if scan.number == 11:
            raise KeyboardInterrupt

    monkeypatch.setattr(DriveLabeller, "take", lambda *args: taken.append(1) or take(*args))
    monkeypatch.setattr(FolderOutput, "write", write)
    threads(2)
    with pytest.raises(KeyboardInterrupt):
        package.label(predictor, "scans", "out", poses="none")
    assert len(leads) == 12 and 1 < max(leads) <= 5
    assert not [each for each in threading.enumerate() if each.name.startswith("ringvox")]


def test_spare_gpus_share_a_long_job_and_a_full_one_is_left_out(predictor):
    def copy_on(device):
        if device == "cuda:1":
            raise torch.OutOfMemoryError("out of memory\nand advice")
        twin = copy.copy(predictor)
        twin.device = device
        return twin

    first = copy_on("cuda")
    first.copy_on = copy_on
    with Workers(first, ["cuda:1", "cuda:2", "cuda:3"]) as workers:
        assert workers.expect(40) == []
        assert workers.expect(40) == [
            "cuda:1 is not used: out of memory",
            "cuda:2 shares the scans.",
        ]
        used = [workers.submit(lambda model: model.device).result() for _ in range(4)]
    assert used == ["cuda", "cuda:2"] * 2


def test_jobs_begun_before_a_fault_are_still_yielded():
    def jobs(worker):
        yield from (worker.submit(np.square, number) for number in range(3))
        raise OSError

    done = []
    with Worker() as worker, pytest.raises(OSError):
        for job in ahead(jobs(worker), 5):
            done.append(job.result())
    assert done == [0, 1, 4]


def test_predict_writes_the_same_files_from_its_thread_and_reports_a_failed_write(
    ringvox, checkpoint, kitti_root, monkeypatch
):
    def predict(folder):
        places = f"--ckpt_path={checkpoint}", f"--data.root={kitti_root}", f"--run_dir={folder}"
        ringvox("predict", *places)
        return contents(f"{folder}/predictions")

    def fail(*_):
        raise WriteError("The disk is full.")

    expected = predict("plain")
    monkeypatch.setattr("ringvox.training.run.reporting.has_spare_cores", lambda: True)
    assert predict("threaded") == expected and len(expected) > 1
    monkeypatch.setattr(SemanticKittiReader, "write_prediction", fail)
    with pytest.raises(SystemExit, match="disk is full"):
        predict("failed")
