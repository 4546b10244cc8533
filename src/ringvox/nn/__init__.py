"""Layers and pooling operations that both RAPiD-Seg and PVP use."""
