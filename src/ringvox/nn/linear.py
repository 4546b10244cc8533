from ringvox.nn.sparse_layers import MLP, Linear

__all__ = ["MLP", "Linear"]
