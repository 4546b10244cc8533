"""`ringvox show`: its scenes, its pictures and its page."""

import math
import shutil
from dataclasses import replace
from io import BytesIO
from pathlib import Path

import cv2
import numpy as np
import pytest
import torch
from helpers import SMALL_GRID, SMALL_OCCUPANCY
from matplotlib.figure import Figure
from PIL import Image
from scipy.spatial.distance import cdist, pdist

from ringvox.datasets import READERS
from ringvox.datasets.label_spaces import own_classes
from ringvox.datasets.nuscenes.classes import NUSCENES
from ringvox.datasets.semantickitti.classes import SEMANTICKITTI
from ringvox.inference.outputs import class_table, classes_beside
from ringvox.inference.show import RecordingScenes, first_recording
from ringvox.structures import NOISE, Occupancy
from ringvox.viz import page, picture
from ringvox.viz.camera import FACE_LIGHT, Camera, render
from ringvox.viz.scene import VERDICTS, labelled_scene

HOSTILE = "<img src=x onerror=alert(1)></script><b>$\\bad{$"


def colours_in(file):
    return {colour[:3] for _, colour in Image.open(file).getcolors(2**24)}


def test_the_error_panel_has_the_voxels_that_the_metric_scores():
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


def test_error_colours_are_far_from_every_class_s():
    def lab(colours):
        return cv2.cvtColor(np.array(colours, "f4")[:, None] / 255, cv2.COLOR_RGB2Lab)[:, 0]

    spaces = [*(each.label_space for each in READERS.values()), own_classes([*map(str, range(20))])]
    classes, verdicts = lab([c for s in spaces for c in s.colours]), lab([c for _, c in VERDICTS])
    assert cdist(verdicts, classes).min() > 25 and pdist(verdicts).min() > 40


def test_a_voxel_is_a_cube_with_three_shades_that_hides_what_is_behind_it():
    camera = Camera((0, 0, 0), math.pi / 4, math.atan(0.5**0.5), 1.0, 1e-3)  # along a diagonal
    xyz, colours = np.array([[0, 0, 0], [1, 1, -1.0]]), np.array([[200, 0, 0], [0, 200, 0]])
    image = render(xyz, colours, 1.0, camera, (200, 200))
    assert not (image[..., 1] > image[..., 0]).any()
    for light in FACE_LIGHT:  # each face's area is then 1 / sqrt(3), and a metre is 100 pixels
        assert (image == [round(200 * light), 0, 0]).all(2).sum() == pytest.approx(5774, rel=0.08)


def test_from_above_the_heading_is_up_and_the_scale_is_true(monkeypatch):
    corners = torch.tensor([[-20.0, -20, 0], [20, 20, 0]]).repeat(99, 1)
    xyz = torch.cat([corners, torch.tensor([[10.0, 0, 0], [10, 10, 0]])])
    space = replace(NUSCENES, names=(*NUSCENES.names[:16], HOSTILE))
    scene = labelled_scene(
        HOSTILE, xyz, torch.tensor([1] * 198 + [4, 16]), None, space, math.pi / 2
    )
    figures = []
    monkeypatch.setattr(Figure, "savefig", lambda figure, *_, **__: figures.append(figure))
    picture.write(scene, BytesIO(), "above")
    (axes,) = figures[0].axes
    image = axes.images[0].get_array()
    near, far = (np.argwhere((image == space.colours[n]).all(2)).mean(0) for n in (4, 16))
    assert [text.get_text() for text in axes.texts] == ["10 m", "ahead"] and near[1] > 360
    np.testing.assert_allclose(far - near, [np.ptp(axes.lines[0].get_xdata()), 0], atol=1.5)
    figures[0].draw_without_rendering()  # which would fail on a name that is read as mathematics


def test_files_in_millimetres_are_drawn_in_metres(
    ringvox, checkpoint, occupancy_checkpoint, scan, seen
):
    np.save("a.npy", np.column_stack([scan.xyz * 1000, scan.reflectivity]))
    for number, model in enumerate((checkpoint, occupancy_checkpoint)):
        ringvox(
            "label", model, "a.npy", "--units=mm", "--forward=x", "--sweeps=0", f"--out={number}"
        )
        with first_recording(Path(str(number)), None) as recording:
            (panel,) = next(RecordingScenes(recording).frames())[1].panels
        assert cdist(panel.xyz[::9], scan.xyz).min(1).max() < 0.18


def test_show_draws_files_and_frames(ringvox, checkpoint, occupancy_checkpoint, kitti_root):
    pytest.importorskip("pypcd4")
    scan = kitti_root / "sequences/08/velodyne/000000.bin"
    raw_ids = np.fromfile(kitti_root / "sequences/08/labels/000000.label", "<u4") & 0xFFFF
    np.save("own.npy", np.column_stack([np.fromfile(scan, "<f4").reshape(-1, 4), raw_ids]))
    ringvox("label", checkpoint, scan, "own.npy", "--out=points")
    ringvox("label", occupancy_checkpoint, scan, "--sweeps=0", "--out=voxels")
    shutil.copytree(kitti_root / "sequences/08/labels", "run/sequences/08/predictions")
    road, wrong = SEMANTICKITTI.colours[9], VERDICTS[1][1]
    for args, panels, shown, absent in [
        ([scan], 1, (68, 1, 84), road),
        (["points/000000.bin.pcd"], 1, road, wrong),
        (["points/000000.bin.pcd", "--colour=confidence"], 1, (62, 73, 137), road),
        (["points/own.npy.pcd", "--truth=column_4"], 3, wrong, VERDICTS[2][1]),
        (["voxels/000000.bin.pcd.npy"], 1, NUSCENES.colours[15], road),
        (["semantickitti", kitti_root, "run", "--frame=08/000001"], 3, road, wrong),
        (["semantickitti-completion", kitti_root], 1, road, wrong),
    ]:
        ringvox("show", *args, "--out=a.png")
        colours = colours_in("a.png")
        assert shown in colours and absent not in colours
        assert Image.open("a.png").width // 720 == panels
    with pytest.raises(SystemExit, match=r"\.pdf or \.html"):
        ringvox("show", scan, "--out=a.svg")


@pytest.mark.skipif(not shutil.which("chromium"), reason="chromium is not installed")
def test_the_page_plays_rotates_and_zooms_offline_and_names_stay_text(
    ringvox, occupancy_checkpoint, scan, seen
):
    playwright = pytest.importorskip("playwright.sync_api")
    from drive_files import generated, save_drive

    space = replace(
        SEMANTICKITTI, names=tuple(HOSTILE if n == "road" else n for n in SEMANTICKITTI.names)
    )
    with Path("a.html").open("wb") as file:
        page.write(
            [(0, labelled_scene(HOSTILE, scan.xyz, scan.labels.roll(9), scan.labels, space))], file
        )
    save_drive("a.bag", generated().scans[:3], [0, 0.1, 0.2])
    ringvox("label", occupancy_checkpoint, "a.bag", "--sweeps=0", "--out=a.mcap")
    ringvox("show", "a.mcap", "--out=drive.html")
    with playwright.sync_playwright() as driver:
        flags = ["--use-angle=swiftshader", "--enable-unsafe-swiftshader"]
        browser = driver.chromium.launch(executable_path=shutil.which("chromium"), args=flags)
        tab, events = browser.new_context(offline=True).new_page(), []
        for event in ("request", "dialog", "pageerror"):
            tab.on(event, events.append)

        def pixels(colour):
            tab.evaluate(
                "new Promise(done => requestAnimationFrame(() => requestAnimationFrame(done)))"
            )
            image = np.array(Image.open(BytesIO(tab.locator("main").screenshot())))[..., :3]
            return np.argwhere(np.abs(image - np.array(colour)).max(2) <= 1)

        tab.goto(Path("a.html").absolute().as_uri())
        tab.wait_for_selector("h1:not(:empty)")
        assert tab.title() == tab.locator("h1").text_content() == HOSTILE
        road = space.colours[9]
        start = pixels(road)
        assert len(start) > 100 and tab.locator("#play").is_hidden()
        tab.mouse.move(150, 400)
        tab.mouse.down()
        tab.mouse.move(350, 400, steps=2)
        tab.mouse.up()
        rotated = pixels(road)
        assert not np.array_equal(rotated, start)
        tab.mouse.wheel(0, 400)
        tab.wait_for_timeout(100)
        assert pixels(road)[:, 0].std() < 0.9 * rotated[:, 0].std()
        tab.get_by_label(HOSTILE).uncheck()
        assert not len(pixels(road))

        tab.goto(Path("drive.html").absolute().as_uri())
        tab.get_by_text("1 of 3").wait_for()
        first = [pixels(np.array(NUSCENES.colours[1]) * light) for light in FACE_LIGHT]
        assert min(map(len, first)) > 100
        tab.get_by_text("Play").click()
        tab.get_by_text("3 of 3, at 0.2 s").wait_for()
        assert not np.array_equal(pixels(NUSCENES.colours[1]), first[2])
        assert not len(pixels((0, 0, 0))) > 150
        tab.get_by_text("From above").click()
        assert len(pixels((0, 0, 0))) > 300  # the scale and the arrow
        assert [getattr(event, "url", event)[-10:] for event in events[1:]] == ["drive.html"]


@pytest.mark.parametrize("separator", [",", ";", "\t", ", "])
def test_a_class_table_that_a_spreadsheet_saved_is_read(separator):
    text = class_table(SEMANTICKITTI).decode().replace("id,name", "ID,Name")
    text = text.replace(",", separator) + separator * 3 + "\n"
    Path("classes.csv").write_text(text, "utf-8-sig", newline="\r\n")
    read = classes_beside(Path("scan.pcd"))
    assert (read.names, read.colours, read.raw_ids) == (
        SEMANTICKITTI.names,
        SEMANTICKITTI.colours,
        SEMANTICKITTI.raw_ids,
    )
