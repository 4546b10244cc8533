"""Camera images."""

from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from ringvox.errors import DataError
from ringvox.io.binary import require_file


def require_image(path: Path) -> None:
    require_file(
        path,
        "Unpack the camera download into the root, or leave that camera out of --data.cameras.",
    )


def read_image(
    path: Path, calibrated: tuple[int, int], size: tuple[int, int]
) -> tuple[NDArray[np.uint8], NDArray[np.float64]]:
    """(3, H, W) RGB, scaled to the width and cut at the top, where the sky is; and the (3, 3) map
    from the file's pixels to these. Both sizes are (height, width)."""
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
            if (height - top, width) == size:  # only cut
                array = np.asarray(pixels)[int(top) :]
            else:
                box = (0, top, width, height)
                array = np.asarray(pixels.resize(size[::-1], Image.Resampling.BILINEAR, box))
    except OSError:
        raise DataError(f"The image {path} is damaged. Unpack or download it again.") from None
    across, down = size[1] / width, size[0] / (height - top)
    resized_from_file = np.array([[across, 0, 0], [0, down, -top * down], [0, 0, 1]])
    return array.transpose(2, 0, 1), resized_from_file
