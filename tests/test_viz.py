import torch

from ringvox.datasets.label_spaces import NUSCENES
from ringvox.structures import Scan
from ringvox.viz import top_view


def test_a_pixel_shows_the_highest_point_with_x_right_and_y_up():
    xyz = torch.tensor([[10.1, 20.1, 2.0], [10.1, 20.1, -1.0], [900.0, 0, 0]])
    scan = Scan.from_sensor(xyz, torch.zeros(3), torch.zeros(3).long())
    image = top_view(scan, torch.tensor([16, 11, 4]), NUSCENES)
    assert tuple(image[511 - 356, 306]) == NUSCENES.colours[16]
    assert (image != 255).any(2).sum() == 1
