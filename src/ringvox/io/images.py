"""Reading and resizing camera images."""

from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from ringvox.errors import DataError
from ringvox.io.files import require_file


def require_image(path: Path) -> None:
    require_file(
        path,
        "Unpack the camera download into the root, or leave that camera out of --data.cameras.",
    )


def read_image(
    path: Path, calibrated: tuple[int, int], size: tuple[int, int]
) -> tuple[NDArray[np.uint8], NDArray[np.float64]]:
    """Read an image, and resize it to `size` (H, W) after cropping the top, where the sky is.

    `calibrated` is the (height, width) that the file must have. Returns (3, H, W) RGB, and the
    (3, 3) transform from the file's pixel coordinates to those of the result.
    """
    height, width = calibrated
    top = max(height - size[0] * width / size[1], 0)
    require_image(path)
    try:
        with Image.open(path) as image:
            if image.size != (width, height):
                raise DataError(
                    f"{path} is {image.width} x {image.height}, but its calibration is for "
                    f"{width} x {height}. Use the original; --data.image_size scales it."
                )
            pixels = image if image.mode == "RGB" else image.convert("RGB")
            if (height - top, width) == size:  # cropping is enough
                array = np.asarray(pixels)[int(top) :]
            else:
                box = (0, top, width, height)
                array = np.asarray(pixels.resize(size[::-1], Image.Resampling.BILINEAR, box))
    except OSError:
        raise DataError(f"The image {path} is damaged. Unpack or download it again.") from None
    scale_x, scale_y = size[1] / width, size[0] / (height - top)
    resized_from_file = np.array([[scale_x, 0, 0], [0, scale_y, -top * scale_y], [0, 0, 1]])
    return array.transpose(2, 0, 1), resized_from_file
