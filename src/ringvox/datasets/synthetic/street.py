from ringvox.datasets.street import BOX, Street

__all__ = ["BOX", "Street"]
