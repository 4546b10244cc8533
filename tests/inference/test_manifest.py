"""`label` never replaces a good output, and running it again finishes an interrupted job."""

import json
from pathlib import Path

import pytest

pytest.importorskip("kiss_icp")
from drive_files import generated, read_poses, save_folder

from ringvox.inference.predictor import Predictor
from ringvox.io.files import file_digest
from ringvox.io.manifest import MANIFEST

pytestmark = pytest.mark.usefixtures("seen")


@pytest.fixture(autouse=True)
def _drive(_away_from_the_checkout):
    save_folder("in", generated().scans)


def outputs():
    """Read every file outside the input folder, by path."""
    return {p: p.read_bytes() for p in Path().rglob("*") if p.is_file() and "in" not in p.parts}


def test_the_manifest_lists_the_inputs_checkpoint_mount_and_hashes(label, predictor):
    label("in")
    job, *files = map(json.loads, Path("out", MANIFEST).read_text().strip().splitlines())
    assert (job["inputs"], job["checkpoint"]) == (["../in"], predictor.digest)
    assert job["mount"]["forward"] == "x" and len(files) == 7
    assert all(file_digest(Path("out", each["file"])) == each["sha256"] for each in files)


def test_the_same_command_finishes_a_killed_run(label, seen):
    label("in")
    whole = outputs()
    Path("out/poses.txt").unlink()
    Path("out/000005.bin.pcd").rename("out/.000005.bin.pcd.123.part")
    with Path("out", MANIFEST).open("a") as file:
        file.write('\n{"file": "0000')
    label("in")
    assert len(seen) == 7 and outputs().keys() == whole.keys()
    assert all(outputs()[path] == whole[path] for path in whole if path.name != MANIFEST)
    label("in")
    assert len(seen) == 7


@pytest.mark.parametrize("out", [["--out=out"], ["--out=a.mcap"], ["--out=new", "--map=m.ply"]])
def test_a_run_that_fails_replaces_nothing(out, ringvox, checkpoint):
    ringvox("label", checkpoint, "in", *out)
    before = {path: content for path, content in outputs().items() if "new" not in path.parts}
    for number in range(3, 6):
        Path(f"in/00000{number}.bin").write_bytes(b"cut")
    with pytest.raises(SystemExit, match="kept"):
        ringvox("label", checkpoint, "in", *(o.replace("new", "newer") for o in out), "--overwrite")
    assert before.items() <= outputs().items() and not list(Path().rglob("*.part"))


def test_poses_that_the_user_edited_survive_overwrite(label, capsys):
    label("in")
    text = Path("out/poses.txt").read_text().replace("0.0", "0.1", 1)
    Path("out/poses.txt").write_text(text)
    label("in", "--overwrite", "--height=2")
    assert Path("out/poses.txt").read_text() == text and "keeps" in capsys.readouterr().out


def test_an_output_folder_never_mixes_drives_or_models(label, monkeypatch):
    label("in")
    before = outputs()
    save_folder("in/other", generated(seed=1).scans[:3])
    with pytest.raises(SystemExit, match="another drive"):
        label("in/other", "--overwrite")
    monkeypatch.setattr(Predictor, "digest", "another")
    with pytest.raises(SystemExit, match="another model's"):
        label("in/000000.bin", "--overwrite")
    assert outputs() == before
    save_folder("in/other", generated(seed=1).scans)
    label("in/other", "--overwrite")
    assert read_poses()[-1, 0, 3] == pytest.approx(generated(seed=1).relative[-1, 0, 3], abs=0.2)


def test_a_map_says_how_many_scans_it_lacks(label, capsys):
    generated(1, seed=2).scans[0].astype("<f4").tofile("in/000003.bin")
    label("in", "--map=m.ply")
    assert "lacks 1 of the 6 scans" in capsys.readouterr().out and not Path("m.2.ply").exists()


def test_another_model_may_not_overwrite_only_some_of_a_folder_s_drives(label, monkeypatch):
    save_folder("other", generated(seed=1).scans[:2])
    label("in", "other")
    monkeypatch.setattr(Predictor, "digest", "another")
    with pytest.raises(SystemExit, match="another model's"):
        label("in", "--overwrite")


def test_a_mended_scan_completes_the_map_and_earlier_outputs_are_not_relabelled(
    ringvox, checkpoint, capsys
):
    command = "label", checkpoint, "in", "--out=in", "--map=m.ply"
    Path("in/000005.bin").write_bytes(b"cut")
    with pytest.raises(SystemExit, match="1 of the 6"):
        ringvox(*command)
    save_folder("in", generated().scans[5:], "000005.bin")
    ringvox("label", checkpoint, "in", "--out=in/again", "--map=m.ply")
    assert "lacks" not in capsys.readouterr().out.splitlines()[-2]
    assert len(list(Path("in/again").glob("*.pcd"))) == 6
