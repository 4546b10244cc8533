from ringvox.transforms import warp_images

__all__ = ["warp_images"]
