import shutil
from dataclasses import replace
from io import BytesIO
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import SMALL_GRID, SMALL_OCCUPANCY
from PIL import Image

from ringvox.datasets.nuscenes.classes import NUSCENES
from ringvox.datasets.semantickitti.classes import SEMANTICKITTI
from ringvox.inference.sidecars import class_table, classes_beside
from ringvox.structures import NOISE, Occupancy
from ringvox.viz import page, picture
from ringvox.viz.scene import labelled_scene

EYE = "document.getElementById('scene').layout.scene3.camera.eye"  # of the last panel
HOSTILE = "<img src=x onerror=alert(1)></script><b>$\\bad{$"


def colours_in(file):
    return {colour[:3] for _, colour in Image.open(file).getcolors(2**24)}


def test_errors_are_what_the_metric_scores():
    voxels = torch.tensor([[n, 0, 0] for n in range(5)])
    truth = Occupancy(SMALL_GRID, voxels[:4], torch.tensor([4, 4, 4, NOISE]))
    prediction = Occupancy(SMALL_GRID, voxels[[0, 1, 3, 4]], torch.tensor([4, 5, 4, 4]))
    scene = labelled_scene("", torch.zeros(0, 3), prediction, truth, SMALL_OCCUPANCY)
    errors = scene.panels[2]
    assert [scene.legend[e][0] for e in errors.entries] == [
        "right",
        "wrong class",
        "missed",
        "spurious",
    ]
    np.testing.assert_allclose(errors.xyz, SMALL_GRID.centres(voxels[[0, 1, 2, 4]]))


def test_the_nearer_point_hides_the_farther_and_names_are_text():
    toward_eye = torch.tensor(picture._VIEW[2]).float()
    spread = torch.rand(200, 3) * 20
    xyz, labels = torch.cat([spread + toward_eye, spread]), torch.tensor([16] * 200 + [4] * 200)
    space = replace(NUSCENES, names=(*NUSCENES.names[:16], HOSTILE))
    picture.write(labelled_scene(HOSTILE, xyz, labels, None, space), png := BytesIO())
    panel = np.array(Image.open(png))[60:540, :, :3]
    assert (panel == NUSCENES.colours[16]).all(2).sum() > 100 * (panel == NUSCENES.colours[4]).all(
        2
    ).sum()


def test_show_draws_files_and_frames(ringvox, checkpoint, occupancy_checkpoint, kitti_root):
    pytest.importorskip("pypcd4")
    scan = kitti_root / "sequences/08/velodyne/000000.bin"
    raw_ids = np.fromfile(kitti_root / "sequences/08/labels/000000.label", "<u4") & 0xFFFF
    np.save("own.npy", np.column_stack([np.fromfile(scan, "<f4").reshape(-1, 4), raw_ids]))
    ringvox("label", checkpoint, scan, "own.npy", "--out=points")
    ringvox("label", occupancy_checkpoint, scan, "--sweeps=0", "--out=voxels")
    shutil.copytree(kitti_root / "sequences/08/labels", "run/sequences/08/predictions")
    road, wrong = SEMANTICKITTI.colours[9], (213, 50, 30)
    for args, panels, shown, absent in [
        ([scan], 1, (68, 1, 84), road),
        (["points/000000.bin.pcd"], 1, road, wrong),
        (["points/own.npy.pcd", "--truth=column_4"], 3, wrong, (0, 114, 178)),
        (["voxels/000000.bin.pcd.npy"], 1, NUSCENES.colours[15], road),
        (["semantickitti", kitti_root, "run", "--frame=08/000001"], 3, road, wrong),
        (["semantickitti-completion", kitti_root], 1, road, wrong),
    ]:
        ringvox("show", *args, "--out=a.png")
        assert shown in colours_in("a.png") and absent not in colours_in("a.png")
        assert Image.open("a.png").width // 720 == panels
    with pytest.raises(SystemExit, match=r"\.png or \.html"):
        ringvox("show", scan, "--out=a.pdf")


@pytest.mark.skipif(not shutil.which("chromium"), reason="chromium is not installed")
def test_the_page_turns_and_zooms_offline_and_names_stay_text(scan):
    playwright = pytest.importorskip("playwright.sync_api")
    space = replace(
        SEMANTICKITTI, names=tuple(HOSTILE if n == "road" else n for n in SEMANTICKITTI.names)
    )
    with Path("a.html").open("wb") as file:
        page.write(labelled_scene(HOSTILE, scan.xyz, scan.labels.roll(9), scan.labels, space), file)
    with playwright.sync_playwright() as driver:
        flags = ["--use-angle=swiftshader", "--enable-unsafe-swiftshader"]
        browser = driver.chromium.launch(executable_path=shutil.which("chromium"), args=flags)
        tab, events = browser.new_context(offline=True).new_page(), []
        for event in ("request", "dialog", "pageerror"):
            tab.on(event, events.append)
        tab.goto(Path("a.html").absolute().as_uri())
        tab.wait_for_selector(".legendtext")
        assert HOSTILE in tab.locator(".legendtext").all_text_contents()
        assert tab.title() == tab.locator(".gtitle").text_content() == HOSTILE
        panels = np.array(Image.open(BytesIO(tab.screenshot())))[:, :1000, :3]
        assert (panels == SEMANTICKITTI.colours[9]).all(2).sum() > 100

        def eye():
            return np.array([*tab.evaluate(EYE).values()])

        start = eye()
        tab.mouse.move(150, 400)
        tab.mouse.down()
        tab.mouse.move(230, 400, steps=3)
        tab.mouse.up()
        tab.wait_for_function(f"Math.abs({EYE}.x - {start[0]}) > 0.05")
        turned = eye()
        for _ in range(3):
            tab.mouse.wheel(0, 300)
            tab.wait_for_timeout(300)
        assert np.linalg.norm(eye()) > 1.05 * np.linalg.norm(turned)
        assert [getattr(event, "url", event) for event in events] == [tab.url]


@pytest.mark.parametrize("separator", [",", ";", "\t", ", "])
def test_a_class_table_that_a_spreadsheet_saved(separator):
    text = class_table(SEMANTICKITTI).decode().replace("id,name", "ID,Name")
    text = text.replace(",", separator) + separator * 3 + "\n"
    Path("classes.csv").write_text(text, "utf-8-sig", newline="\r\n")
    read = classes_beside(Path("scan.pcd"))
    assert (read.names, read.colours, read.raw_ids) == (
        SEMANTICKITTI.names,
        SEMANTICKITTI.colours,
        SEMANTICKITTI.raw_ids,
    )
