"""RAPiD-Seg (Li, Shum and Breckon, ECCV 2024). `network.py` puts the parts together."""
