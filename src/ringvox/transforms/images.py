"""Warping camera images."""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from ringvox.geometry import TO_PIXEL_CORNERS
from ringvox.structures import Cameras


def warp_images(cameras: Cameras, warps: Tensor) -> Cameras:
    """Move the pixels by (K, 3, 3) affine maps. The intrinsics follow, so lifting undoes it."""
    import cv2

    cv2.setNumThreads(torch.get_num_threads())  # which is 1 in a loader's worker
    # OpenCV's pixel i has its centre at i.
    maps = (np.linalg.inv(TO_PIXEL_CORNERS) @ warps.numpy() @ TO_PIXEL_CORNERS)[:, :2]
    given = cameras.images.movedim(1, -1).contiguous()
    warped = torch.zeros_like(given)
    for image, matrix, result in zip(given.numpy(), maps, warped.numpy(), strict=True):
        cv2.warpAffine(image, matrix, image.shape[1::-1], result)
    images = warped.movedim(-1, 1)
    return replace(cameras, images=images, intrinsics=warps @ cameras.intrinsics)
